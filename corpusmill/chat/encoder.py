"""Encode chats to ids, with the place of each answer among them."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from corpusmill.chat import cleaning, jinja
from corpusmill.chat.answers import Dialect, Memory, Unwritable
from corpusmill.chat.forms import Form, conversation_of, in_form
from corpusmill.chat.jinja import apply_reference, reference_for, templates_of, token_variables
from corpusmill.chat.published import OwnTemplate
from corpusmill.chat.templates import (
    SECRET,
    FixedTemplate,
    Markers,
    Rendered,
    Template,
    alias_markers,
    chat_template_for,
    format_for,
)
from corpusmill.core.arrays import Ids, Ragged, offsets_of, to_arrow
from corpusmill.core.documents import Tally, Turn
from corpusmill.core.errors import CorpusmillError, first_line, warn
from corpusmill.core.snapshots import Snapshot
from corpusmill.settings.artifacts import SFTSettings, ShardSettings
from corpusmill.tokens.tokenizer import Tokenizer, load_tokenizer, on_fast_engine

# MERGED Comparisons made before encoding: with the reference engine, and with what inference will use.

_SAMPLE_CHATS = 32  # of each source
_SAMPLE_CHARACTERS = 2000  # of each chat
_LOADED_AS_SAVED = (None, "PreTrainedTokenizerFast", "TokenizersBackend")


def sample_of(snapshots: Iterable[Snapshot]) -> pa.Table:
    """Chats spread over each source's first piece, and as many of those with tools, reasoning or the like."""
    tables = []
    for snapshot in snapshots:
        documents = snapshot.pieces[0].read(["text", "turns", "chat"])
        structured = np.flatnonzero(documents["chat"].is_valid().to_pylist())
        rows = np.union1d(
            *(some[:: 1 + len(some) // _SAMPLE_CHATS] for some in (np.arange(len(documents)), structured))
        )
        chats, _ = cleaning.chats_in(documents.take(to_arrow(rows)))
        tables.append(cleaning.with_true_targets(chats.filter(chats["turns"].is_valid()))[0])
    return pa.concat_tables(tables)


def on_checked_engine(markers: Markers, sample: Rendered) -> Markers:
    """Move to the fast engine, if it agrees with the reference on rendered chats."""
    if markers.tokenizer.kind != "huggingface":
        return markers
    # Tokenizers differ most in what they do to white space beside a marker.
    beside = [f"a{gap}{alias}{gap}b" for alias in markers.aliases.values() for gap in ("", " ", " \n")]
    return replace(markers, tokenizer=on_fast_engine(markers.tokenizer, sample.texts.to_pylist() + beside))


def compare_with_transformers(
    tokenizer: Tokenizer,
    markers: Markers,
    template: Template,
    chats: pa.Table,
    rendered: Rendered,
    ids: Ragged,
) -> None:
    """Stop unless `apply_chat_template` gives the sample the same text, and the same ids.

    It takes a typed marker for a marker, so for such a chat only the text is compared.
    """
    records = cleaning.records_of(chats.take(to_arrow(rendered.rows)))
    each = zip(records, rendered.forms.tolist(), rendered.texts.to_pylist(), ids.to_lists(), strict=True)
    reference = reference_for(tokenizer)
    for record, form, text, ours in each:
        chat = conversation_of(record["turns"], {}, {})
        if isinstance(template, OwnTemplate):
            chat = in_form(record["turns"], record, template.args, Form(form))
        compares_ids = tokenizer.kind == "huggingface" and not any(name in text for name in markers.aliases)
        for name, alias in markers.aliases.items():
            text = text.replace(alias, name)
        try:
            same = apply_reference(reference, chat, tokenize=compares_ids) == (ours if compares_ids else text)
            problem = f"gives other {'ids' if compares_ids else 'text'}"
        except Exception as error:  # a template can raise anything
            same, problem = False, f"fails ({first_line(error)})"
        if not same:
            raise CorpusmillError(
                f"params.yaml: {markers.setting}.template is tokenizer, but with {tokenizer.path}, "
                f"apply_chat_template {problem} for the chat that ends "
                f"{record['turns'][-1]['content'][-60:]!r}. The data would not be what the model is "
                "served. Check that the folder's tokenizer.json and tokenizer_config.json agree, or "
                "choose chatml or tags."
            )


def warn_if_auto_tokenizer_differs(tokenizer: Tokenizer, snapshots: Iterable[Snapshot]) -> None:
    """A model's own class in `transformers` rebuilds the tokenizer, and may ignore part of tokenizer.json."""
    if tokenizer.kind != "huggingface" or tokenizer.config.get("tokenizer_class") in _LOADED_AS_SAVED:
        return
    from transformers import AutoTokenizer

    texts = [text[:_SAMPLE_CHARACTERS] for snapshot in snapshots for text in snapshot.sample(_SAMPLE_CHATS)]
    texts = [text for text in texts if not any(marker in text for marker in tokenizer.markers)]
    texts.append(" Steps:\n\n1. Add  1234 \n")
    try:
        auto = AutoTokenizer.from_pretrained(Path(tokenizer.path).resolve(), trust_remote_code=False)
        theirs = auto(texts, add_special_tokens=False, verbose=False)["input_ids"]
    except Exception:  # it needs the model's own code, so there is nothing to compare with
        return
    if theirs != tokenizer.encode(texts).to_lists():
        warn(
            f"{tokenizer.path}: AutoTokenizer splits some text differently from the tokenizer.json there, "
            "which this data follows. At inference, load it with PreTrainedTokenizerFast.from_pretrained."
        )


# MERGED Chats to ids, with the place of each answer among them.

_PLAIN_CHAT: list[Turn] = [
    {"role": "user", "content": "What is 2 + 2?", "train": False},
    {"role": "assistant", "content": 'It\'s "4", & <b>so</b> on.', "train": True},
]


@dataclass(frozen=True)
class Encoded:
    rendered: Rendered
    tokens: Ragged  # a row for each of `rendered.rows`
    starts: Ids  # of each answer, in `tokens.ids`
    stops: Ids  # just past its end marker
    owners: Ids  # its row of `tokens`


@dataclass(frozen=True)
class ChatEncoder:
    template: Template
    markers: Markers

    @property
    def holds_gil(self) -> bool:
        return self.template.holds_gil

    def encode(self, chats: pa.Table) -> Encoded:
        rendered = self.template.render(chats)
        tokens = self.markers.tokenizer.encode(rendered.texts)
        starts, stops = _answer_spans(tokens, rendered, self.markers)
        return Encoded(
            rendered, tokens, starts, stops, np.searchsorted(tokens.offsets, stops - 1, "right") - 1
        )

    def documents(self, table: pa.Table, tally: Tally) -> tuple[Ids, Ragged]:
        """The rows that stay, and their ids: a chat with its roles, and any other document as plain text."""
        chats, _ = cleaning.chats_in(table)
        is_chat = np.array(chats["turns"].is_valid().to_pylist(), np.bool_)
        chat_rows, plain_rows = np.flatnonzero(is_chat), np.flatnonzero(~is_chat)
        chats = chats.take(to_arrow(chat_rows))
        turns = pc.sum(pc.list_value_length(chats["turns"])).as_py() or 0
        encoded = self.encode(cleaning.with_targets(chats, np.zeros(turns, np.bool_)))
        for reason in encoded.rendered.failures.values():
            tally.drop(reason)
        rows = np.concatenate([chat_rows[encoded.rendered.rows], plain_rows])
        plain = self.markers.tokenizer.encode(table["text"].take(to_arrow(plain_rows)))
        return np.sort(rows), Ragged.concatenate([encoded.tokens, plain]).take(np.argsort(rows))


def chat_encoder(settings: SFTSettings | ShardSettings, snapshots: Iterable[Snapshot]) -> ChatEncoder:
    """Make the encoder that the settings ask for, on the fastest engine that is right for a sample."""
    tokenizer_path, template_name, setting = Path(settings.tokenizer), str(settings.template), settings.key
    template_args = sorted_keys(getattr(settings, "template_args", {}))
    tokenizer, snapshots = load_tokenizer(tokenizer_path, fast=False), list(snapshots)
    markers = alias_markers(tokenizer, setting)
    template = template_named(template_name, markers, dict(template_args or {}))
    sample = sample_of(snapshots)
    encoder = ChatEncoder(template, on_checked_engine(markers, template.render(sample)))
    if template_name == "tokenizer":
        encoded = encoder.encode(sample)
        compare_with_transformers(tokenizer, markers, template, sample, encoded.rendered, encoded.tokens)
    warn_if_auto_tokenizer_differs(tokenizer, snapshots)
    return encoder


def template_named(name: str, markers: Markers, args: dict[str, Any]) -> Template:
    tokenizer, setting = markers.tokenizer, markers.setting
    if name != "tokenizer":
        fixed = FixedTemplate(name, markers)
        if templates_of(tokenizer) and not _agrees_with_own_template(fixed):
            warn(
                f"{setting}.template is {name}, but the chat template of {tokenizer.path} writes other text, "
                "so inference with it would differ from training. To use that one, "
                f"set {setting}.template: tokenizer."
            )
        return fixed
    if not args and (ours := _ours(markers)):  # it writes the turns as they are, and this is faster
        return FixedTemplate(ours, markers)
    own = _own_template(markers, args)
    read = {
        variable for dialect in own.dialects.values() for variable in jinja.variables_read(dialect.template)
    }
    if unread := sorted(args.keys() - read):
        warn(
            f"{setting}.template_args: the chat template of {tokenizer.path} never reads {', '.join(unread)}."
        )
    return own


def _own_template(markers: Markers, args: dict[str, Any]) -> OwnTemplate:
    """The tokenizer's template, if a plain chat shows that it can be masked."""
    tokenizer = markers.tokenizer
    asked = f"params.yaml: {markers.setting}.template is tokenizer, but"
    if "default" not in (templates := templates_of(tokenizer)):
        raise CorpusmillError(
            f"{asked} {tokenizer.path} has no chat template. Name a folder with one (in chat_template.jinja "
            "or tokenizer_config.json), or choose chatml or tags."
        )
    variables, names = token_variables(tokenizer), tuple(markers.aliases)
    dialects = {name: Dialect(text, variables, names, SECRET[:16]) for name, text in templates.items()}
    # In JSON, a marker may be spelled with escapes.
    escaped = {
        re.escape(json.dumps(name, ensure_ascii=False)[1:-1]) for name in names if {'"', "\\"} & set(name)
    }
    typed = "|".join([markers.typed, r"\\u[0-9a-fA-F]{4}", r"<\\+/", *sorted(escaped)])
    template = OwnTemplate(dialects, args, markers.aliases, typed, SECRET[16:])
    try:
        template.write(_PLAIN_CHAT, {}, Memory(), may_spell=False)
    except Unwritable as problem:
        raise CorpusmillError(
            f"{asked} the chat template of {tokenizer.path} can't be masked safely: {problem.explanation}. "
            "Mend the template, or choose chatml or tags."
        ) from None
    return template


def _ours(markers: Markers) -> str | None:
    """`chatml` or `tags`, if the tokenizer's template is the one that we save with our own."""
    names = list(markers.ids)
    return (
        format_for(names)
        if templates_of(markers.tokenizer) == {"default": chat_template_for(names)}
        else None
    )


def _agrees_with_own_template(fixed: FixedTemplate) -> bool:
    if ours := _ours(fixed.markers):
        return ours == fixed.name
    try:
        own = _own_template(fixed.markers, {}).write(_PLAIN_CHAT, {}, Memory(), may_spell=False)
    except CorpusmillError:
        return False
    return own.text == "".join(
        fixed.header(turn["role"]) + turn["content"] + fixed.ending for turn in _PLAIN_CHAT
    )


def _answer_spans(tokens: Ragged, rendered: Rendered, markers: Markers) -> tuple[Ids, Ids]:
    """Where each answer starts and stops in `tokens.ids`, its end marker included."""
    positions = np.flatnonzero(markers.is_marker[tokens.ids])
    if not np.array_equal(np.searchsorted(positions, tokens.offsets), offsets_of(rendered.marker_counts)):
        raise CorpusmillError(
            f"{markers.tokenizer.path} does not encode each marker of the template as one token, so the "
            f"answers can't be masked safely. Choose another {markers.setting}.tokenizer or template."
        )
    ends = positions[rendered.answer_ends]
    after_marker = np.concatenate([[0], positions + 1])[rendered.answer_starts]
    chat_start = tokens.offsets[np.searchsorted(tokens.offsets, ends, side="right") - 1]
    # The first target is the first token that reaches past the header's text.
    starts = np.maximum(after_marker, chat_start)
    left = _header_widths(rendered.headers, markers)[rendered.answer_headers]
    moving = np.arange(len(starts))
    while len(moving):
        left[moving] -= markers.widths[tokens.ids[starts[moving]]]
        moving = moving[(left[moving] >= 0) & (starts[moving] < ends[moving])]
        starts[moving] += 1
    return starts, ends + 1


def _header_widths(headers: list[str], markers: Markers) -> Ids:
    """The width of each header after its marker, as the tokenizer sees it: normalized, with any prefix."""
    # SentencePiece may add or remove a space at the end of a text, so there a marker follows the header.
    closer = next(iter(markers.aliases.values())) if markers.tokenizer.kind == "sentencepiece" else ""
    tokens = markers.tokenizer.encode([header + closer for header in headers])
    reach = offsets_of(markers.widths[tokens.ids])
    after_markers = np.concatenate([[0], np.flatnonzero(markers.is_marker[tokens.ids]) + 1])
    stops = tokens.offsets[1:]
    if closer:
        stops = after_markers[np.searchsorted(after_markers, stops, side="right") - 1] - 1
    last = after_markers[np.searchsorted(after_markers, stops, side="right") - 1]
    widths: Ids = reach[stops] - reach[np.maximum(last, tokens.offsets[:-1])]
    return widths


def sorted_keys(args: Mapping[str, Any]) -> dict[str, Any]:
    """Sort keys at every depth. DVC can't see their order, so it must not reach the ids."""
    return dict(json.loads(json.dumps(args, sort_keys=True)))
