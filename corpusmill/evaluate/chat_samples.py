"""Draw the chats that `compare --model` tunes on and scores, from sources and from chat sets.

Chats are drawn in the order of a hash of their prompts. So candidates draw what they share alike, and the
chats that have one prompt are all scored or all trained on.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pyarrow as pa

from corpusmill.chat.chat import prompts_of
from corpusmill.chat.cleaning import chats_in
from corpusmill.chat.encoder import ChatEncoder
from corpusmill.chat.masks import make_examples
from corpusmill.core.arrays import Ids, Ragged, as_text_array, text_buffers, text_hashes, to_arrow
from corpusmill.core.documents import CHAT
from corpusmill.core.errors import CorpusmillError
from corpusmill.core.snapshots import Snapshot, in_memory, open_source
from corpusmill.evaluate.inputs import SCORED_SHARE, open_target
from corpusmill.matching.held_out import HeldOut, is_dropped
from corpusmill.matching.ngrams import Hashes
from corpusmill.matching.passages import joined_turns
from corpusmill.settings.artifacts import ChatSetSettings
from corpusmill.settings.params import Output, Params
from corpusmill.sft import store

Loss = Literal["assistant", "last_turn", "all"]

MOST_CHAT_TOKENS = 1024  # A longer chat is cut.
_BYTES_A_TOKEN = 16  # Far more than any text has, since some of the drawn chats will be dropped.


@dataclass(frozen=True)
class Examples:
    """Chats as the model's ids, in drawing order."""

    tokens: Ragged
    mask: Ragged  # 1 on a target
    rows: Ids  # of the table that they were made of

    def __len__(self) -> int:
        return len(self.tokens)

    @classmethod
    def concatenate(cls, parts: Sequence["Examples"]) -> "Examples":
        tokens, masks, rows = zip(*((each.tokens, each.mask, each.rows) for each in parts), strict=True)
        return cls(Ragged.concatenate(tokens), Ragged.concatenate(masks), np.concatenate(rows))

    def take(self, places: Ids) -> "Examples":
        return Examples(self.tokens.take(places), self.mask.take(places), self.rows[places])

    def head(self, tokens: int) -> "Examples":
        """Take the first chats that have at most this many tokens together."""
        return self.take(np.flatnonzero(self.tokens.offsets[1:] <= tokens))


@dataclass(frozen=True)
class Drawn:
    """The first chats of a source or a chat set, as tables of documents in drawing order."""

    train: pa.Table
    validation: pa.Table | None  # a set's split, or a source's held-out chats
    loss: Loss = "assistant"

    def to_score(self, count: int, share: float = SCORED_SHARE) -> pa.Table:
        """Return up to `count` chats: those for validation, and then at most a share of the others."""
        spared = self.train.slice(0, int(share * len(self.train)))
        return once_each([spared] if self.validation is None else [self.validation, spared]).slice(0, count)


def draw_chats(params: Params, name: str, scored: HeldOut, tokens: int) -> Drawn:
    """Draw chats enough for `tokens` tokens, without those that the project is scored on."""
    if chat_set := params.chat_set(name):
        return _of_chat_set(name, chat_set, tokens)
    held = scored.snapshots.get(name)
    train = _first(_chats_of(scored.keep_out(open_source(name))), tokens)
    if train is None:
        raise CorpusmillError(
            f"{name} has no chats to tune a model on. Name a source of chats, or a chat set."
        )
    return Drawn(train, _first(_chats_of(held), tokens) if held else None)


def draw_target(params: Params, name: str, scored: HeldOut, trained_on: set[str], count: int) -> pa.Table:
    """Draw up to `count` chats of a named target: a set's validation split, or what `open_target` gives."""
    tokens = count * MOST_CHAT_TOKENS
    if chat_set := params.chat_set(name):
        return _of_chat_set(name, chat_set, tokens).to_score(count, share=0)
    target = open_target(params, name, trained_on, scored)
    if (chats := _first(_chats_of(target.snapshot), tokens)) is None:
        raise CorpusmillError(f"{name} has no chats to score. Name a source of chats, or a chat set.")
    return once_each([chats]).slice(0, min(count, int(target.share * len(target.snapshot))))


def once_each(tables: Sequence[pa.Table]) -> pa.Table:
    """Join tables, and keep the first chat that has each text."""
    table = pa.concat_tables(tables)
    return table.take(to_arrow(np.sort(np.unique(text_hashes(table["text"]), return_index=True)[1])))


def apart_from(scored: Mapping[str, pa.Table], chats: pa.Table) -> pa.Table:
    """Leave out the chats that have a scored chat's prompt, or are near copies of one."""
    held = HeldOut({name: _as_snapshot(table) for name, table in scored.items()})
    has_prompt = np.isin(prompt_hashes(chats), np.concatenate(list(map(prompt_hashes, scored.values()))))
    return chats.take(to_arrow(np.flatnonzero(~has_prompt & ~is_dropped(held.screen.of_documents(chats)))))


def prompt_hashes(chats: pa.Table) -> Hashes:
    return text_hashes(prompts_of(chats["turns"]))


def encode(
    chats: pa.Table, encoder: ChatEncoder, context: int, loss: Loss = "assistant"
) -> tuple[Examples, Counter[str]]:
    """Make the ids and masks that a chat set would, and count the chats that it would drop, by reason."""
    settings = ChatSetSettings.model_construct(
        block_size=min(context, MOST_CHAT_TOKENS) - 1, too_long="truncate", loss=loss
    )
    tokens, masks, rows = [], [], list[Ids]([np.zeros(0, np.int64)])
    dropped = Counter[str]()
    for piece in _as_snapshot(chats).pieces:
        for made in make_examples(piece, encoder=encoder, settings=settings):
            tokens.append(made.tokens)
            masks.append(Ragged(made.mask, made.tokens.offsets))
            rows.append(piece.first + made.document_rows)
            dropped += made.tally.dropped
    return Examples(Ragged.concatenate(tokens), Ragged.concatenate(masks), np.concatenate(rows)), dropped


def _as_snapshot(chats: pa.Table) -> Snapshot:
    return in_memory("chats", [chats] if len(chats) else [])


def _of_chat_set(name: str, chat_set: Output, tokens: int) -> Drawn:
    """Draw from the stored chats, each as often as a split has it, so that the set's weights hold."""
    manifest = store.read_manifest(chat_set.path)
    if (kind := manifest.get("kind", "sft")) != "sft":
        raise CorpusmillError(
            f"{name} is a {kind} set, and `compare` tunes on good answers alone. Name one of its sources, "
            "which is judged by the chosen answers."
        )

    def chats_of(split: str) -> Iterator[pa.Table]:
        first = 0
        for part in store.stored_chats(chat_set.path):
            numbers = store.open_split(chat_set.path, split).chat_numbers()
            yield part.take(to_arrow(numbers[(numbers >= first) & (numbers < first + len(part))] - first))
            first += len(part)

    train, validation = (_first(chats_of(split), tokens) for split in store.SPLITS)
    assert train is not None, "a chat set always has an example to train on"
    return Drawn(train, validation, manifest["loss"])


def _chats_of(source: Snapshot) -> Iterator[pa.Table]:
    for piece in source.pieces:
        chats, _ = chats_in(piece.read(["text", "turns", CHAT]))
        yield chats.filter(chats["turns"].is_valid())


def _first(parts: Iterable[pa.Table], tokens: int) -> pa.Table | None:
    """Keep the chats that are drawn first, as documents. It holds only those and one part at a time."""
    kept: pa.Table | None = None
    for part in filter(len, parts):
        turns = part["turns"].combine_chunks()
        origins = {"file": as_text_array([""] * len(part)), "line": to_arrow(np.zeros(len(part), np.int64))}
        documents = pa.table({"text": joined_turns(turns), **origins, "turns": turns, CHAT: part[CHAT]})
        both = documents if kept is None else pa.concat_tables([kept, documents])
        order = np.lexsort((text_hashes(both["text"]), prompt_hashes(both)))
        sizes = np.minimum(np.diff(text_buffers(both["text"])[1]), MOST_CHAT_TOKENS * _BYTES_A_TOKEN)[order]
        kept = both.take(to_arrow(order[np.cumsum(sizes) - sizes < tokens * _BYTES_A_TOKEN]))
    return kept
