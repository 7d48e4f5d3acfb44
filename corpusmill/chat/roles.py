"""Write chats with their roles among other documents, with no mask: for shards, and the mixes that they read.

A mix counts with the same writer as its shards, so that its shares and its budget hold there. The templates
are imported only where there is a chat to write.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from corpusmill.chat.chat import is_only_chat, with_role_names
from corpusmill.core.arrays import Ids, Ragged, to_arrow, to_flags
from corpusmill.core.documents import Tally
from corpusmill.core.errors import CorpusmillError, warn
from corpusmill.core.snapshots import Snapshot
from corpusmill.tokens.tokenizer import Tokenizer

if TYPE_CHECKING:
    from corpusmill.chat.encoder import ChatEncoder

_LEFT_OUT = ("reasoning_left_out", "text_beside_call_left_out", "tools_left_out")


@dataclass(frozen=True)
class ChatWriter:
    """The step from documents to ids, where some of them are chats."""

    template: str  # plain, chatml, tags or tokenizer
    tokenizer: Tokenizer
    encoder: "ChatEncoder | None" = None  # for all but `plain`
    # A template that the user names is given all that can be read as a chat, and drops what it can't write.
    is_named: bool = False

    @property
    def holds_gil(self) -> bool:
        """Whether encoding runs in Python, and so needs processes instead of threads."""
        return self.encoder is not None and self.encoder.holds_gil

    def encode(self, table: pa.Table, tally: Tally) -> tuple[Ids, Ragged]:
        """Return the rows that are kept, and their ids."""
        if self.encoder is None:
            return np.arange(len(table)), self.tokenizer.encode(with_role_names(table)["text"])
        from corpusmill.chat.cleaning import chats_in, with_targets

        if self.is_named:
            chats, _ = chats_in(table)
            tried = np.flatnonzero(to_flags(chats["turns"].is_valid()))
            chats = chats.take(to_arrow(tried))
        else:
            tried = np.flatnonzero(is_only_chat(table))
            chats, _ = chats_in(table.take(to_arrow(tried)))
        # With no targets, no chat is lost just because its answers can't be found.
        no_targets = np.zeros(len(chats["turns"].combine_chunks().flatten()), np.bool_)
        encoded = self.encoder.encode(with_targets(chats, no_targets))
        rendered, written = encoded.rendered, tried[encoded.rendered.rows]
        tally.noted.update(note for notes in rendered.notes.values() for note in notes)
        if self.is_named:
            tally.dropped.update(rendered.failures.values())
        else:
            tally.note("chats_written_plain", len(rendered.failures))
        others = np.delete(np.arange(len(table)), tried if self.is_named else written)
        plain = self.tokenizer.encode(with_role_names(table.take(to_arrow(others)))["text"])
        rows = np.concatenate([written, others])
        return np.sort(rows), Ragged.concatenate([encoded.tokens, plain]).take(np.argsort(rows))

    def lengths(self, table: pa.Table) -> Ids:
        """Count each document's ids. One that is dropped has none."""
        lengths = np.zeros(len(table), np.int64)
        rows, tokens = self.encode(table, Tally())
        lengths[rows] = tokens.lengths
        return lengths


def chat_writer(
    template: str | None, tokenizer: Tokenizer, sources: Sequence[Snapshot], key: str
) -> ChatWriter | None:
    """Return the writer for the setting `template` at `key`, or None if the texts go as they are."""
    with_chats = [source for source in sources if source.has_chats]
    if template is None or (template in ("auto", "plain") and not with_chats):
        return None
    if template != "plain":
        from corpusmill.chat.encoder import encoder_for, own_template

        if template != "auto":
            encoder = encoder_for(template, tokenizer, key, sources)
            return ChatWriter(template, tokenizer, encoder, is_named=True)
        if own := own_template(tokenizer):
            with suppress(CorpusmillError):  # the template is one that we refuse, and nobody asked for it
                return ChatWriter(own, tokenizer, encoder_for(own, tokenizer, key, with_chats))
    return ChatWriter("plain", tokenizer)


def warn_of_template_losses(subject: str, tally: Tally, remedy: str) -> None:
    """Name, in one warning, the chats that a template dropped and those that it wrote only in part."""
    dropped = {reason: count for reason, count in tally.dropped.items() if reason.startswith("template_")}
    losses = dropped | {note: tally.noted[note] for note in _LEFT_OUT}
    if counts := ", ".join(f"{count} {reason}" for reason, count in sorted(losses.items()) if count):
        warn(f"{subject}: the chat template can't write some chats, or parts of them ({counts}). {remedy}")
