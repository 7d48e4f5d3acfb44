"""A tokenizer's own Jinja chat template, masked without `{% generation %}` blocks, which few have.

Each sequence of roles is rendered once with stand-ins for its texts. That outline shows which marker
ends each answer. A real chat must then have the same markers, and each answer just before its own.
"""

import json
import re
from dataclasses import dataclass
from datetime import datetime
from functools import cache, cached_property
from typing import Any, NoReturn

import jinja2
import numpy as np
import pyarrow as pa
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Scope
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from corpusmill.core.arrays import as_text_array
from corpusmill.core.counts import Tally
from corpusmill.core.errors import CorpusmillError
from corpusmill.core.turns import Turn
from corpusmill.sft.markers import SECRET, Markers
from corpusmill.sft.templates import FixedTemplate, Rendered

_TODAY = datetime(2025, 1, 1)  # for templates that print the date: equal settings must give equal bytes
_PLAIN_CHAT: list[Turn] = [
    {"role": "user", "content": "What is 2 + 2?", "train": False},
    {"role": "assistant", "content": 'It\'s "4", & <b>so</b> on.', "train": True},
]


class _Unmaskable(Exception):
    def __init__(self, reason: str, explanation: str) -> None:
        super().__init__(explanation)
        self.reason = reason


@dataclass(frozen=True)
class _Answer:
    segment: int  # which stretch of text between markers holds it; also the index of its end marker
    trims_start: bool
    trims_end: bool
    padding: str  # white space that the template puts before the end marker


@dataclass(frozen=True)
class _Outline:
    markers: list[str]
    answers: dict[int, _Answer]  # by turn


@dataclass(frozen=True)
class JinjaTemplate:
    source: str
    variables: dict[str, str]  # bos_token and the like
    aliases: dict[str, str]
    secret: str
    holds_gil = True

    def render(self, chats: pa.Array, tally: Tally) -> Rendered:
        texts, rows, counts, ends, header_of_answer = [], [], [], [], []
        headers: dict[str, int] = {}
        markers_so_far = 0
        for row, turns in enumerate(chats.to_pylist()):
            try:
                text, count, answers = self.render_chat(turns)
            except _Unmaskable as problem:
                tally.drop(problem.reason)
                continue
            for end, header in answers:
                ends.append(markers_so_far + end)
                header_of_answer.append(headers.setdefault(header, len(headers)))
            texts.append(text)
            rows.append(row)
            counts.append(count)
            markers_so_far += count
        numbers = [np.array(values, np.int64) for values in (rows, counts, ends, header_of_answer)]
        return Rendered(as_text_array(texts), numbers[0], numbers[1], numbers[2], numbers[3], list(headers))

    def render_chat(self, turns: list[Turn]) -> tuple[str, int, list[tuple[int, str]]]:
        """The text, its number of markers, and each answer's end marker and header."""
        roles = tuple(turn["role"] for turn in turns)
        if roles not in self._outlines:
            self._outlines[roles] = self._outline(roles)
        outline = self._outlines[roles]
        # The secret breaks up each marker typed in a turn until the template's own have been found.
        guarded = [self._marker.sub(lambda m: m[0][0] + self.secret + m[0][1:], t["content"]) for t in turns]
        segments, markers = self._run(roles, guarded)
        if markers != outline.markers:
            raise _Unmaskable("template_changes_turns", "its markers depend on what the turns say")
        segments = [segment.replace(self.secret, "") for segment in segments]
        openers = ["", *(self.aliases[marker] for marker in markers)]
        answers = [
            (at.segment, openers[at.segment] + _header(segments[at.segment], turns[index]["content"], at))
            for index, at in outline.answers.items()
            if turns[index]["train"]
        ]
        text = "".join(opener + segment for opener, segment in zip(openers, segments, strict=True))
        return text, len(markers), answers

    def _outline(self, roles: tuple[str, ...]) -> _Outline:
        stand_ins = [f"{self.secret}-{index}-" for index in range(len(roles))]
        segments, markers = self._run(roles, [f"\t{stand_in}\t" for stand_in in stand_ins])
        answers = {}
        for index, (role, stand_in) in enumerate(zip(roles, stand_ins, strict=True)):
            holders = [number for number, segment in enumerate(segments) if stand_in in segment]
            if not holders:
                raise _Unmaskable("template_omits_turn", f"it leaves out or rewrites the {role}'s text")
            if role != "assistant":
                continue
            if len(holders) > 1 or segments[holders[0]].count(stand_in) > 1:
                raise _Unmaskable("template_changes_answer", "it writes an answer more than once")
            before, _, after = segments[holders[0]].partition(stand_in)
            if after.strip() or holders[0] == len(markers):
                raise _Unmaskable("template_has_no_end", "no special token ends the assistant's turn")
            trims = not before.endswith("\t"), not after.startswith("\t")
            answers[index] = _Answer(holders[0], *trims, after.removeprefix("\t"))
        return _Outline(markers, answers)

    def _run(self, roles: tuple[str, ...], contents: list[str]) -> tuple[list[str], list[str]]:
        """The stretches of text between markers, and the markers."""
        messages = [{"role": role, "content": text} for role, text in zip(roles, contents, strict=True)]
        try:
            text = _compiled(self.source).render(
                messages=messages, tools=None, documents=None, add_generation_prompt=False, **self.variables
            )
        except Exception as error:  # a template can raise anything
            raise _Unmaskable("template_rejects_chat", f"it fails with: {str(error)[:200]}") from None
        parts = self._marker.split(text)
        return parts[::2], parts[1::2]

    @cached_property
    def _marker(self) -> re.Pattern[str]:
        longest_first = sorted(self.aliases, key=len, reverse=True)
        return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    @cached_property
    def _outlines(self) -> dict[tuple[str, ...], _Outline]:
        return {}


def _header(segment: str, content: str, answer: _Answer) -> str:
    """What precedes the answer in its stretch of text."""
    written = content.lstrip() if answer.trims_start else content
    written = written.rstrip() if answer.trims_end else written
    for text in (written, written.lstrip("\n")):  # some trim line breaks alone
        if segment.endswith(text + answer.padding):
            return segment.removesuffix(text + answer.padding)
    raise _Unmaskable("template_changes_answer", "it rewrites the assistant's text")


def own_template(markers: Markers) -> JinjaTemplate:
    """The tokenizer's template, if a plain chat shows that it can be masked."""
    tokenizer = markers.tokenizer
    source = tokenizer.config.get("chat_template")
    if isinstance(source, list):  # several, by name
        source = next((entry.get("template") for entry in source if entry.get("name") == "default"), None)
    if not isinstance(source, str):
        raise CorpusmillError(
            f"params.yaml: sft.template is tokenizer, but {tokenizer.path} has no chat template. Name a "
            "folder with one (in chat_template.jinja or tokenizer_config.json), or choose chatml or tags."
        )
    names = {token: name for name, token in markers.ids.items()}
    variables = {f"{role}_token": names[token] for role, token in tokenizer.roles.items() if token in names}
    variables |= {k: v for k, v in tokenizer.config.items() if k.endswith("_token") and isinstance(v, str)}
    template = JinjaTemplate(source, variables, markers.aliases, SECRET)
    try:
        template.render_chat(_PLAIN_CHAT)
    except _Unmaskable as problem:
        raise CorpusmillError(
            f"params.yaml: sft.template is tokenizer, but the chat template of {tokenizer.path} can't be "
            f"masked safely: {problem}. Mend the template, or choose chatml or tags."
        ) from None
    return template


def agrees_with_own_template(fixed: FixedTemplate) -> bool:
    """False if the tokenizer has a template, and that writes a plain chat in another way."""
    if not fixed.markers.tokenizer.config.get("chat_template"):
        return True
    try:
        own, _, _ = own_template(fixed.markers).render_chat(_PLAIN_CHAT)
    except CorpusmillError:
        return False
    return own == "".join(fixed.header(turn["role"]) + turn["content"] + fixed.ending for turn in _PLAIN_CHAT)


class _GenerationBlocks(Extension):
    """Accept `{% generation %}`, and write its body."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> Scope:
        next(parser.stream)
        return Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


@cache
def _compiled(source: str) -> jinja2.Template:
    """In a sandbox with the options and helpers of `transformers`, which takes seconds to import."""
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationBlocks, loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals |= {"raise_exception": _raise, "strftime_now": _TODAY.strftime}
    return environment.from_string(source)
