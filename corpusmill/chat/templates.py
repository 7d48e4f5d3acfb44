"""Render chats with the built-in templates, so that only a template can write a marker."""

import hashlib
import re
import secrets
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from corpusmill.chat.chat import ROLES, turn_offsets
from corpusmill.chat.forms import Form
from corpusmill.core.arrays import Ids, as_text_array, text_buffers, texts_from, to_arrow, to_numpy
from corpusmill.core.errors import CorpusmillError
from corpusmill.settings.base import REQUIRED_MARKERS
from corpusmill.tokens.tokenizer import Tokenizer

# MERGED The Jinja chat template saved beside our own tokenizer, so that inference sees what training saw.
#
# It writes tools and reasoning as `chat/layouts.py` and `chat/messages.py` do: change them together.

# What comes before a turn's text (`ROLE` stands for its role), the marker that ends it, and what follows.
TURN_FORMATS = {
    "chatml": ("<|im_start|>ROLE\n", "<|im_end|>", "\n"),
    "tags": ("<|ROLE|>", "<|end|>", ""),
}

_BODY = r"""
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


def format_for(special_tokens: list[str]) -> str | None:
    """`chatml` if its markers are among the special tokens, else `tags` if those are, else None."""
    return next((name for name in TURN_FORMATS if set(REQUIRED_MARKERS[name]) <= set(special_tokens)), None)


def chat_template_for(special_tokens: list[str]) -> str | None:
    if (name := format_for(special_tokens)) is None:
        return None
    roles = [role for role in ROLES if name == "chatml" or f"<|{role}|>" in special_tokens]
    return f"{{%- set header, end, between, roles = {(*TURN_FORMATS[name], roles)!r} -%}}{_BODY}"


# MERGED A tokenizer for whole rendered chats, in which only the template can write a marker.
#
# Each marker gets a secret alias. The template writes aliases, and the chat is encoded in one call. So
# the ids are the tokenizer's own, with whatever it does around a marker (a dummy prefix, stripped spaces),
# while a marker typed in a turn is ordinary text. No output depends on the secret.

SECRET = secrets.token_hex(16)

# Some tokenizers add their turn markers without calling them special.
_LOOKS_LIKE_MARKER = re.compile(r"<[|｜].+[|｜]>|<(start|end)_of_\w+>")
_USUAL_FORM = re.compile(r"<\|\w+\|>", re.ASCII)


@dataclass(frozen=True)
class Markers:
    tokenizer: Tokenizer  # the variant that matches the aliases
    original: Tokenizer  # without its definition, which workers don't need
    aliases: dict[str, str]
    ids: dict[str, int]
    is_marker: NDArray[np.bool_]  # by id
    widths: NDArray[np.int64]  # by id: the bytes of text that a token stands for
    typed: str  # a pattern for text that spells a marker, of this tokenizer or of the usual form
    setting: str  # the dotted key of the section that names the tokenizer, for errors

    def require(self, names: Iterable[str], template: str) -> None:
        if missing := [name for name in names if name not in self.ids]:
            raise CorpusmillError(
                f"params.yaml: {self.setting}.template is {template}, but {self.tokenizer.path} "
                f"lacks the markers {', '.join(missing)}. Add them to its special tokens "
                "(tokenizer.special_tokens, if this project trains it), or choose another template."
            )


def alias_markers(tokenizer: Tokenizer, setting: str) -> Markers:
    definition, found = _with_aliases(tokenizer)
    variant = replace(tokenizer, definition=definition, sha256=hashlib.sha256(definition).hexdigest())
    ids = {name: token for name, (_, token) in found.items()}
    is_marker = np.zeros(tokenizer.vocab_size, np.bool_)
    is_marker[list(ids.values())] = True
    vocabulary = tokenizer.vocabulary()
    widths = np.array([len(vocabulary.piece(token)) for token in range(tokenizer.vocab_size)], np.int64)
    aliases = {name: alias for name, (alias, _) in found.items()}
    return Markers(
        variant,
        replace(tokenizer, definition=b""),
        aliases,
        ids,
        is_marker,
        widths,
        _typed_pattern(ids),
        setting,
    )


def _typed_pattern(names: Iterable[str]) -> str:
    # Thousands of numbered markers become one pattern.
    others = {re.sub(r"\d+", r"\\d+", re.escape(name)) for name in names if not _USUAL_FORM.fullmatch(name)}
    return "|".join([_USUAL_FORM.pattern, *sorted(others)])


def _with_aliases(tokenizer: Tokenizer) -> tuple[bytes, dict[str, tuple[str, int]]]:
    if tokenizer.kind == "huggingface":
        from corpusmill.bpe import tokenizer_json as huggingface

        return huggingface.json_with_aliases(
            tokenizer.definition, SECRET.encode(), _LOOKS_LIKE_MARKER.fullmatch
        )
    if tokenizer.kind == "sentencepiece":
        from corpusmill.tokens import sentence_piece

        return sentence_piece.model_with_aliases(tokenizer.definition, SECRET.encode())
    return tokenizer.definition, {}


# MERGED Turns to text. A template also says where each answer lies, so that no mask comes from a search.


@dataclass(frozen=True)
class Rendered:
    """Chats as text, with aliases for markers. An answer runs from the end of its header to a marker."""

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
    @property
    def holds_gil(self) -> bool: ...

    def render(self, chats: pa.Table) -> Rendered:
        """Render a table with `turns` and `chat`."""


@dataclass(frozen=True)
class FixedTemplate:
    """`chatml` or `tags`, for a whole batch at once."""

    name: str
    markers: Markers
    holds_gil = False

    def __post_init__(self) -> None:
        self.markers.require(REQUIRED_MARKERS[self.name], self.name)

    def render(self, chats: pa.Table) -> Rendered:
        lists = chats["turns"].combine_chunks()
        turns, first_turns = lists.flatten(), turn_offsets(lists).astype(np.int64)
        roles = pc.dictionary_encode(turns.field("role"))
        headers = as_text_array([self.header(role) for role in roles.dictionary.to_pylist()])
        ending, nothing = as_text_array([self.ending, ""])
        texts = pc.binary_join_element_wise(
            headers.take(roles.indices), turns.field("content"), ending, nothing
        )
        data, offsets = text_buffers(texts)
        answers = np.flatnonzero(to_numpy(turns.field("train").cast(pa.uint8())))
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

    @property
    def ending(self) -> str:
        _, end, between = TURN_FORMATS[self.name]
        return self.markers.aliases[end] + between

    def header(self, role: str) -> str:
        marker, close, rest = TURN_FORMATS[self.name][0].replace("ROLE", role).partition("|>")
        self.markers.require([marker + close], self.name)
        return self.markers.aliases[marker + close] + rest
