"""Encode chats to ids, and find the place of each answer among the ids.

A chat is encoded whole, as it will be at inference. Encoding it turn by turn would give the places for free,
but other ids wherever a token spans two parts. So the places are recovered afterwards: by counting markers,
and then the bytes of each answer's header.
"""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from corpusmill.chat.chat import table_of
from corpusmill.chat.cleaning import chats_in, choose_targets
from corpusmill.chat.forms import TOOL_USE_AS_TEXT, Form
from corpusmill.chat.rendering import (
    TRIAL_TURNS,
    BuiltInTemplate,
    Markers,
    Rendered,
    Template,
    alias_markers,
    chat_template_for,
    format_for,
    templates_of,
)
from corpusmill.core.arrays import Ids, Ragged, offsets_of, to_arrow, to_flags
from corpusmill.core.documents import CHAT
from corpusmill.core.errors import CorpusmillError, warn
from corpusmill.core.snapshots import Snapshot
from corpusmill.settings.artifacts import SFTSettings, WrittenAs
from corpusmill.settings.base import OUR_TEMPLATE_START
from corpusmill.tokens.tokenizer import Tokenizer, load_tokenizer, on_fast_engine

_SAMPLE_CHATS = 32  # of each source
_SAMPLE_CHARACTERS = 2000  # of each chat
_LOADED_AS_SAVED = (None, "PreTrainedTokenizerFast", "TokenizersBackend")  # classes in `transformers`


@dataclass(frozen=True)
class EncodedChats:
    """The ids of some chats, and the places of their answers."""

    rendered: Rendered
    tokens: Ragged  # a row for each of `rendered.rows`
    starts: Ids  # of each answer, in `tokens.ids`
    stops: Ids  # just past its end marker
    owners: Ids  # its row of `tokens`


@dataclass(frozen=True)
class ChatEncoder:
    """A template with its tokenizer."""

    template: Template
    markers: Markers
    name: str = "tokenizer"  # the template's, as a setting would write it

    @property
    def holds_gil(self) -> bool:
        """Whether encoding runs in Python, and so needs processes instead of threads."""
        return not isinstance(self.template, BuiltInTemplate)

    def encode(self, chats: pa.Table) -> EncodedChats:
        """Render and encode a table with `turns` and `chat`."""
        rendered = self.template.render(chats)
        tokens = self.markers.tokenizer.encode(rendered.texts)
        starts, stops = _answer_spans(tokens, rendered, self.markers)
        owners = np.searchsorted(tokens.offsets, stops - 1, "right") - 1
        return EncodedChats(rendered, tokens, starts, stops, owners)


def chat_encoder(settings: SFTSettings, snapshots: Iterable[Snapshot]) -> ChatEncoder:
    """Make the encoder of a chat set. `auto` takes the tokenizer's own template, and else ChatML."""
    tokenizer, snapshots = load_tokenizer(Path(settings.tokenizer), fast=False), list(snapshots)
    name: str = settings.template
    if name == "auto":
        name = "tokenizer" if settings.template_args else own_template(tokenizer) or "chatml"
    args, calls, reasoning = sorted_keys(settings.template_args), settings.calls, settings.reasoning
    encoder = encoder_for(name, tokenizer, settings.key, snapshots, args, calls=calls, reasoning=reasoning)
    _warn_if_auto_tokenizer_differs(tokenizer, snapshots)
    return encoder


def encoder_for(
    name: str,
    tokenizer: Tokenizer,
    key: str,
    snapshots: Iterable[Snapshot],
    args: Mapping[str, Any] | None = None,
    *,
    calls: WrittenAs = "template",
    reasoning: WrittenAs = "template",
) -> ChatEncoder:
    """Make the encoder for a template, and check it on a sample of the snapshots."""
    as_text = TOOL_USE_AS_TEXT if calls == "as_text" else Form(0)
    if reasoning == "as_text":
        as_text |= Form.REASONING_AS_TEXT
    markers = alias_markers(replace(tokenizer, fast=False), key)
    template = template_named(name, markers, args or {}, as_text)
    sample = _sample_of(snapshots)
    encoder = ChatEncoder(template, _on_fast_engine(markers, template.render(sample)), name)
    if name == "tokenizer":
        from corpusmill.chat.published import compare_with_transformers

        encoded = encoder.encode(sample)
        compare_with_transformers(markers, template, sample, encoded.rendered, encoded.tokens)
    return encoder


def own_template(tokenizer: Tokenizer) -> str | None:
    """Name the template that a tokenizer comes with, or else a built-in one that it has the markers for."""
    sources, names = templates_of(tokenizer), list(tokenizer.markers)
    is_published = bool(sources) and not sources.get("default", "").startswith(OUR_TEMPLATE_START)
    return "tokenizer" if is_published else format_for(names)


def sorted_keys(args: Mapping[str, Any]) -> dict[str, Any]:
    """Sort keys at every depth. DVC can't see their order, so it must not reach the ids."""
    return dict(json.loads(json.dumps(args, sort_keys=True)))


def template_named(name: str, markers: Markers, args: Mapping[str, Any], as_text: Form) -> Template:
    """Return `chatml`, `tags` or the tokenizer's own template. Jinja is imported only for a foreign one."""
    sources, names = templates_of(markers.tokenizer), list(markers.ids)
    # The template that we save with our own tokenizer writes what the built-in one does, only slower.
    ours = format_for(names) if sources == {"default": chat_template_for(names)} else None
    if name == "tokenizer" and (args or not ours):
        from corpusmill.chat.published import published_template

        return published_template(markers, args, as_text)
    template = BuiltInTemplate(ours if ours and name == "tokenizer" else name, markers)
    if sources and not (template.name == ours if ours else _agrees_with_published(template)):
        warn(
            f"{markers.key}.template is {name}, but the chat template of {markers.tokenizer.path} writes "
            "other text, so inference with it would differ from training. To use that one, "
            f"remove {markers.key}.template."
        )
    return template


def _agrees_with_published(template: BuiltInTemplate) -> bool:
    from corpusmill.chat.published import published_template

    try:
        published = published_template(template.markers, {})
    except CorpusmillError:
        return False
    trial = table_of([{"turns": TRIAL_TURNS}])
    return bool(published.render(trial).texts == template.render(trial).texts)


def _sample_of(snapshots: Iterable[Snapshot]) -> pa.Table:
    """Take chats from all over each source's first piece, and as many that have tools, calls or the like."""
    tables = []
    for snapshot in snapshots:
        documents = snapshot.pieces[0].read(["text", "turns", CHAT])
        groups = np.arange(len(documents)), np.flatnonzero(to_flags(documents[CHAT].is_valid()))
        rows = np.union1d(*(group[:: 1 + len(group) // _SAMPLE_CHATS] for group in groups))
        chats, _ = chats_in(documents.take(to_arrow(rows)))
        tables.append(choose_targets(chats.filter(chats["turns"].is_valid()))[0])
    return pa.concat_tables(tables)


def _on_fast_engine(markers: Markers, sample: Rendered) -> Markers:
    """Move to the fast engine, if it agrees with the reference on rendered chats."""
    if markers.tokenizer.kind != "huggingface":
        return markers
    # Tokenizers differ most in what they do to white space beside a marker.
    beside = [f"a{gap}{alias}{gap}b" for alias in markers.aliases.values() for gap in ("", " ", " \n")]
    return replace(markers, tokenizer=on_fast_engine(markers.tokenizer, sample.texts.to_pylist() + beside))


def _warn_if_auto_tokenizer_differs(tokenizer: Tokenizer, snapshots: Iterable[Snapshot]) -> None:
    """Compare with the model's own class in `transformers`, which may ignore a part of tokenizer.json."""
    if tokenizer.kind != "huggingface" or tokenizer.config.get("tokenizer_class") in _LOADED_AS_SAVED:
        return
    try:
        from transformers import AutoTokenizer
    except ModuleNotFoundError:  # the built-in templates must work without it, and this is only advice
        return
    texts = [text[:_SAMPLE_CHARACTERS] for snapshot in snapshots for text in snapshot.sample(_SAMPLE_CHATS)]
    texts = [text for text in texts if not any(marker in text for marker in tokenizer.markers)]
    texts.append(" Steps:\n\n1. Add  1234 \n")  # the classes differ most on digits and white space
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


def _answer_spans(tokens: Ragged, rendered: Rendered, markers: Markers) -> tuple[Ids, Ids]:
    """Find where each answer starts and stops in `tokens.ids`, its end marker included."""
    positions = np.flatnonzero(markers.is_marker[tokens.ids])
    if not np.array_equal(np.searchsorted(positions, tokens.offsets), offsets_of(rendered.marker_counts)):
        raise CorpusmillError(
            f"{markers.tokenizer.path} does not encode each marker of the template as one token, so the "
            f"answers can't be masked safely. Choose another {markers.key}.tokenizer or template."
        )
    ends = positions[rendered.answer_ends]
    after_marker = np.concatenate([[0], positions + 1])[rendered.answer_starts]
    chat_start = tokens.offsets[np.searchsorted(tokens.offsets, ends, side="right") - 1]
    # Step through all headers at once. The first target is the first token that reaches past its header.
    starts = np.maximum(after_marker, chat_start)
    bytes_left = _header_widths(rendered.headers, markers)[rendered.answer_headers]
    moving = np.arange(len(starts))
    while len(moving):
        bytes_left[moving] -= markers.widths[tokens.ids[starts[moving]]]
        moving = moving[(bytes_left[moving] >= 0) & (starts[moving] < ends[moving])]
        starts[moving] += 1
    return starts, ends + 1


def _header_widths(headers: list[str], markers: Markers) -> Ids:
    """Count each header's bytes after its marker, as the tokenizer sees them: normalized, with any prefix."""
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
