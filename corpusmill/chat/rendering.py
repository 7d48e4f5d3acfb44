"""Render chats as text in which only the template can write a marker, such as `<|im_end|>`.

Each marker gets a secret alias. The template writes aliases, and the chat is encoded in one call. So the ids
are the tokenizer's own, with whatever it does around a marker (a dummy prefix, stripped spaces), while a
marker that is typed in a turn is ordinary text. The cost is a second copy of the tokenizer, which knows the
aliases. No output depends on the secret.

The built-in templates, `chatml` and `tags`, exist twice: in Arrow for training, and in Jinja, which is saved
beside our own tokenizer for inference. Running the Jinja for both would keep one copy, but Arrow renders a
whole table at a time. The tests hold the two to the same ids.
"""

import hashlib
import re
import secrets
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from corpusmill.chat.chat import ROLES, turn_offsets
from corpusmill.chat.forms import Form
from corpusmill.core.arrays import (
    Flags,
    Ids,
    as_text_array,
    text_buffers,
    texts_from,
    to_arrow,
    to_flags,
    to_numpy,
)
from corpusmill.core.documents import Turn
from corpusmill.core.errors import CorpusmillError
from corpusmill.settings.base import OUR_TEMPLATE_START, REQUIRED_MARKERS
from corpusmill.tokens.sentence_piece import model_with_aliases
from corpusmill.tokens.tokenizer import Tokenizer

# A template is tried on this chat first. The answer has characters that a careless template would escape.
TRIAL_TURNS: list[Turn] = [
    {"role": "user", "content": "What is 2 + 2?", "train": False},
    {"role": "assistant", "content": 'It\'s "4", & <b>so</b> on.', "train": True},
]

# What comes before a turn's text (`ROLE` stands for its role), the marker that ends it, and what follows.
_TURN_FORMATS = {
    "chatml": ("<|im_start|>ROLE\n", "<|im_end|>", "\n"),
    "tags": ("<|ROLE|>", "<|end|>", ""),
}
_SECRET = secrets.token_hex(16).encode()
# Some tokenizers add their turn markers without calling them special.
_LOOKS_LIKE_MARKER = re.compile(r"<[|｜].+[|｜]>|<(start|end)_of_\w+>")
_USUAL_MARKER = re.compile(r"<\|\w+\|>", re.ASCII)

_JINJA = r"""
{%- macro add_call(out, call) -%}
    {%- set function = call.get('function') or call -%}
    {%- set arguments = function.get('arguments') or {} -%}
    {%- set arguments = arguments if arguments is string else arguments | tojson -%}
    {%- set gap = '\n' if out.text and not out.text.endswith('\n') else '' -%}
    {%- set body = '{"name": ' + function['name'] | tojson + ', "arguments": ' + arguments + '}' -%}
    {%- set out.text = out.text + gap + '<tool_call>\n' + body + '\n</tool_call>' -%}
{%- endmacro -%}
{%- set aliases = {'developer': 'system', 'function': 'tool'} -%}
{%- set has_system = messages and messages[0]['role'] | lower in ('system', 'developer') -%}
{%- for message in ([{'role': 'system'}] if tools and not has_system else []) + messages | list -%}
    {%- set role = aliases.get(message['role'] | lower, message['role'] | lower) -%}
    {%- if role not in roles -%}
        {{- raise_exception('This tokenizer has no markers for the role ' + role) -}}
    {%- endif -%}
    {%- set out = namespace(text='') -%}
    {%- set content = message.get('content') -%}
    {%- set thought = message.get('reasoning_content') or message.get('reasoning') -%}
    {%- set thought = thought or message.get('thinking') -%}
    {%- if role == 'assistant' and thought -%}
        {%- set out.text = '<think>\n' + thought + '\n</think>\n\n' -%}
    {%- endif -%}
    {%- set content = content | tojson if content is number else content -%}
    {%- if role == 'tool' and content is not none and content is not string -%}
        {%- set parts = [content] if content is mapping else content -%}
        {%- set typed = parts | select('mapping') | selectattr('type', 'defined') | list -%}
        {%- set content = parts if parts and typed == parts else content | tojson -%}
    {%- endif -%}
    {%- for part in ([{'text': content}] if content is string else content or []) -%}
        {%- set value = part.get('text') or part.get('value') or part.get('thinking') or '' -%}
        {%- if part.get('type') in ('reasoning', 'thinking') -%}
            {%- set out.text = out.text + '<think>\n' + value + '\n</think>\n\n' -%}
        {%- elif part.get('type', 'text') in ('text', 'input_text', 'output_text') -%}
            {%- set out.text = out.text + value -%}
        {%- else -%}
            {{- raise_exception('This template takes text and reasoning parts, not ' + part['type']) -}}
        {%- endif -%}
    {%- endfor -%}
    {%- set calls = message.get('tool_calls') or message.get('function_call') or [] -%}
    {%- for call in ([calls] if calls is mapping else calls) -%}
        {{- add_call(out, call) -}}
    {%- endfor -%}
    {%- if loop.first and tools -%}
        {%- set gap = '\n\n' if out.text else '' -%}
        {%- set lines = tools | map('tojson') | join('\n') -%}
        {%- set out.text = out.text + gap + '<tools>\n' + lines + '\n</tools>' -%}
    {%- endif -%}
    {%- set weights = ['weight', 'loss_weight', 'train', 'training'] | select('in', message) -%}
    {%- set weight = namespace(value=none) -%}
    {%- for key in weights if weight.value is none -%}
        {%- set weight.value = message[key] -%}
    {%- endfor -%}
    {%- set weighted = weight.value != 0 and message.get('masked') is not true -%}
    {{- header.replace('ROLE', role) -}}
    {%- if role == 'assistant' and weighted and (out.text or content is not none) -%}
        {%- generation -%}{{- out.text + end -}}{%- endgeneration -%}
    {%- else -%}
        {{- out.text + end -}}
    {%- endif -%}
    {{- between -}}
{%- endfor -%}
{%- if add_generation_prompt -%}
    {{- header.replace('ROLE', 'assistant') -}}
{%- endif -%}
"""


@dataclass(frozen=True)
class Markers:
    """A tokenizer's markers and their aliases."""

    tokenizer: Tokenizer  # the copy that matches the aliases
    original: Tokenizer  # without its definition, which workers don't need
    aliases: dict[str, str]
    ids: dict[str, int]
    is_marker: Flags  # by id
    widths: Ids  # by id: the bytes of text that a token stands for
    typed_pattern: str  # finds text that spells a marker, of this tokenizer or of the usual form
    key: str  # of the settings that name the tokenizer, for errors

    def require(self, names: Iterable[str], template: str) -> None:
        """Stop unless the tokenizer has these markers."""
        if missing := [name for name in names if name not in self.ids]:
            raise CorpusmillError(
                f"params.yaml: {self.key}.template is {template}, but {self.tokenizer.path} "
                f"lacks the markers {', '.join(missing)}. Add them to its special tokens "
                "(tokenizer.special_tokens, if this project trains it), or choose another template."
            )


@dataclass(frozen=True)
class Rendered:
    """Chats as text, with aliases for markers, and the place of each answer, so that no mask needs a search.

    Places are counted in markers, since each marker becomes exactly one token.
    """

    texts: pa.Array
    rows: Ids  # for each text, its index among the chats given
    marker_counts: Ids  # for each text
    answer_starts: Ids  # for each answer, how many markers of all texts come before it
    answer_ends: Ids  # for each answer, the index of its end marker among those
    answer_headers: Ids  # for each answer, an index into `headers`
    headers: list[str]  # what precedes an answer, from the last marker on
    forms: Ids  # for each text, the `Form` in which the template took its chat
    failures: dict[int, str] = field(default_factory=dict)  # why each other chat has no text
    notes: dict[int, set[str]] = field(default_factory=dict)  # by chat: what the template left out


class Template(Protocol):
    """A built-in template, or the published one of a tokenizer."""

    def render(self, chats: pa.Table) -> Rendered:
        """Render a table with `turns` and `chat`."""


@dataclass(frozen=True)
class BuiltInTemplate:
    """`chatml` or `tags`, which Arrow renders for a whole table at once."""

    name: str
    markers: Markers

    def __post_init__(self) -> None:
        self.markers.require(REQUIRED_MARKERS[self.name], self.name)

    def render(self, chats: pa.Table) -> Rendered:
        """Put each turn between its header and the end marker."""
        lists = chats["turns"].combine_chunks()
        turns, first_turns = lists.flatten(), turn_offsets(lists).astype(np.int64)
        roles = pc.dictionary_encode(turns.field("role"))
        headers = as_text_array([self._header(role) for role in roles.dictionary.to_pylist()])
        _, end, between = _TURN_FORMATS[self.name]
        ending, nothing = as_text_array([self.markers.aliases[end] + between, ""])
        texts = pc.binary_join_element_wise(
            headers.take(roles.indices), turns.field("content"), ending, nothing
        )
        data, offsets = text_buffers(texts)
        answers = np.flatnonzero(to_flags(turns.field("train")))
        # Each turn has two markers: one in its header, and its end.
        return Rendered(
            texts=texts_from(data, offsets[first_turns]),
            rows=np.arange(len(chats)),
            marker_counts=2 * np.diff(first_turns),
            answer_starts=2 * answers + 1,
            answer_ends=2 * answers + 1,
            answer_headers=to_numpy(roles.indices.take(to_arrow(answers))),
            headers=headers.to_pylist(),
            forms=np.full(len(chats), Form.ARGUMENTS_AS_STORED | Form.ARGS_IN_SYSTEM, np.uint16),
        )

    def _header(self, role: str) -> str:
        marker, close, rest = _TURN_FORMATS[self.name][0].replace("ROLE", role).partition("|>")
        self.markers.require([marker + close], self.name)
        return self.markers.aliases[marker + close] + rest


def chat_template_for(special_tokens: list[str]) -> str | None:
    """Return the Jinja template for a tokenizer with these special tokens, or None if it lacks markers."""
    if (name := format_for(special_tokens)) is None:
        return None
    roles = [role for role in ROLES if name == "chatml" or f"<|{role}|>" in special_tokens]
    return f"{OUR_TEMPLATE_START}{(*_TURN_FORMATS[name], roles)!r} -%}}{_JINJA}"


def format_for(special_tokens: list[str]) -> str | None:
    """Name the first built-in template whose markers are all among the special tokens."""
    return next((name for name in _TURN_FORMATS if set(REQUIRED_MARKERS[name]) <= set(special_tokens)), None)


def alias_markers(tokenizer: Tokenizer, key: str) -> Markers:
    """Find a tokenizer's markers, and give each an alias."""
    definition, found = _with_aliases(tokenizer)
    ids = {name: token for name, (_, token) in found.items()}
    is_marker = np.zeros(tokenizer.vocab_size, np.bool_)
    is_marker[list(ids.values())] = True
    vocabulary = tokenizer.vocabulary()
    # Thousands of numbered markers become one pattern.
    unusual = {re.sub(r"\d+", r"\\d+", re.escape(name)) for name in ids if not _USUAL_MARKER.fullmatch(name)}
    return Markers(
        tokenizer=replace(tokenizer, definition=definition, sha256=hashlib.sha256(definition).hexdigest()),
        original=replace(tokenizer, definition=b""),
        aliases={name: alias for name, (alias, _) in found.items()},
        ids=ids,
        is_marker=is_marker,
        widths=np.array([len(vocabulary.piece(token)) for token in range(tokenizer.vocab_size)], np.int64),
        typed_pattern="|".join([_USUAL_MARKER.pattern, *sorted(unusual)]),
        key=key,
    )


def _with_aliases(tokenizer: Tokenizer) -> tuple[bytes, dict[str, tuple[str, int]]]:
    """Return the definition with its markers renamed, and each marker's alias and id."""
    if tokenizer.kind == "huggingface":
        from corpusmill.bpe.tokenizer_json import json_with_aliases

        return json_with_aliases(tokenizer.definition, _SECRET, _LOOKS_LIKE_MARKER.fullmatch)
    if tokenizer.kind == "sentencepiece":
        return model_with_aliases(tokenizer.definition, _SECRET)
    return tokenizer.definition, {}


def templates_of(tokenizer: Tokenizer) -> dict[str, str]:
    """Return a tokenizer's Jinja templates: `default`, and `tool_use` if it has one for chats with tools."""
    found = tokenizer.config.get("chat_template")
    named: dict[Any, Any] = {"default": found}
    if isinstance(found, list):
        named = {entry.get("name"): entry.get("template") for entry in found if isinstance(entry, dict)}
    if (file := Path(tokenizer.path, "additional_chat_templates", "tool_use.jinja")).is_file():
        named["tool_use"] = file.read_text("utf-8-sig", "replace")
    return {name: named[name] for name in ("default", "tool_use") if isinstance(named.get(name), str)}
