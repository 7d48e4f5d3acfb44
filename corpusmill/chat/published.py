"""Render chats with a tokenizer's own template, exactly as `apply_chat_template` does or not at all.

Nothing here knows a template by name, so a new model needs no new code. In return nothing can be assumed:
a template may leave out a turn, repeat it or rewrite it. Each chat is therefore rendered as it is and again
with tags (see answers.py), and is dropped unless all of it was written and its answers can be found.
"""

import json
import re
import secrets
from bisect import bisect_right
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from corpusmill.chat.answers import (
    DAMAGED_TAG,
    AnswerFinder,
    TaggedChat,
    TemplateCache,
    render_tagged,
    tag_text,
)
from corpusmill.chat.chat import (
    SYSTEM_ARGS,
    Chat,
    Message,
    UnusableChat,
    answer_indices,
    as_json,
    chats_matching,
    chats_of,
)
from corpusmill.chat.forms import (
    AS_TEXT,
    Conversation,
    Form,
    conversation_of,
    forms_for,
    has_bare_tools,
    has_text_parts,
    in_form,
    with_text,
)
from corpusmill.chat.jinja import (
    JinjaTemplate,
    TemplateFailure,
    apply_reference,
    reference_for,
    token_variables,
)
from corpusmill.chat.rendering import TRIAL_TURNS, Markers, Rendered, Template, templates_of
from corpusmill.core.arrays import Ragged, as_text_array, to_arrow
from corpusmill.core.documents import CHAT
from corpusmill.core.errors import CorpusmillError, first_line, warn

# This goes inside each marker that is typed in a chat, until the template's own markers have been found.
_ESCAPE = secrets.token_hex(8)
# An answer's own reasoning and calls: the opening tag, the body and the closing tag of either.
_OWN_BLOCKS = re.compile(
    r"\A(\s*<think>)(.*?)(</think>)|(<tool_call>)((?:(?!<tool_call>).)*?)(</tool_call>)", re.DOTALL
)
_CONTENTS_SEARCHED = 8  # of a chat, for Python's notation. Searching for all would take quadratic time

_NO_CHANGE = Form(0)
_TRIAL_CALL = {"type": "function", "function": {"name": "read_clock", "arguments": {}}}
_TRIAL_TOOL = {
    "type": "function",
    "function": {
        "name": "read_clock",
        "description": "The time.",
        "parameters": {"type": "object", "properties": {}},
    },
}


class _RenderedChat(NamedTuple):
    """One chat's part of a `Rendered`."""

    text: str  # with aliases for markers
    marker_count: int
    answers: list[tuple[int, str, int]]  # the count of markers before each, its header, and its end marker
    notes: set[str]
    form: Form


@dataclass(frozen=True)
class PublishedTemplate:
    """The chat template that comes with a tokenizer."""

    templates: Mapping[str, JinjaTemplate]  # `default`, and perhaps `tool_use`
    args: Mapping[str, Any]
    aliases: Mapping[str, str]
    typed_pattern: str  # finds every chat that may spell a marker
    lacks: Form = _NO_CHANGE  # the changes that write as text all that it has no form for
    as_text: Form = _NO_CHANGE  # those of them that are asked for

    def render(self, chats: pa.Table) -> Rendered:
        """Render each chat of a table, or record why it can't be rendered."""
        cache, suspects = TemplateCache(), _matching_rows(chats, self.typed_pattern)
        done: dict[int, _RenderedChat] = {}
        failures = {}
        for row, chat in enumerate(chats_of(chats)):
            try:
                done[row] = self.render_chat(chat, cache, may_spell_marker=row in suspects)
            except UnusableChat as unusable:
                failures[row] = unusable.reason
            except RecursionError:
                failures[row] = "nested_too_deep"
        headers: dict[str, int] = {}
        answers, earlier_markers = [], 0
        for one in done.values():
            for start, header, end in one.answers:
                number = headers.setdefault(header, len(headers))
                answers.append((earlier_markers + start, number, earlier_markers + end))
            earlier_markers += one.marker_count
        starts, header_numbers, ends = np.array(answers, np.int64).reshape(-1, 3).T
        return Rendered(
            texts=as_text_array([one.text for one in done.values()]),
            rows=np.array(list(done), np.int64),
            marker_counts=np.array([one.marker_count for one in done.values()], np.int64),
            answer_starts=starts,
            answer_ends=ends,
            answer_headers=header_numbers,
            headers=list(headers),
            forms=np.array([one.form for one in done.values()], np.uint16),
            failures=failures,
            notes={row: one.notes for row, one in done.items() if one.notes},
        )

    def render_chat(
        self, chat: Chat, cache: TemplateCache, *, may_spell_marker: bool = False
    ) -> _RenderedChat:
        """Render a chat in the first form that the template writes whole."""
        if "unstructured" in chat:
            raise UnusableChat(chat["unstructured"])
        stored = conversation_of(chat, self.args)
        template = self.templates.get("tool_use" if stored.tools else "default") or self.templates["default"]
        unread = any(stored.args.get(name) and name not in template.variables_read for name in SYSTEM_ARGS)
        always = Form.ARGS_IN_SYSTEM if unread else _NO_CHANGE
        targets = [turn["train"] for turn in chat["turns"] if turn["role"] == "assistant"]
        forms: Iterable[Form] = forms_for(stored, self.as_text if "messages" in chat else _NO_CHANGE)
        # Beside a template's own form for calls, a row's tags would be a second one.
        if "tagged" in chat and self.lacks & Form.CALLS_AS_TEXT:
            tags = [Form.TAGS_AS_WRITTEN]
            forms = chain(tags, forms) if self.as_text & Form.CALLS_AS_TEXT else chain(forms, tags)
        problems: list[UnusableChat] = []
        for form in (each | always for each in forms):
            try:
                # Typed markers are escaped first, since the tags that `with_text` adds are meant as markers.
                given = in_form(chat, self.args, form & ~AS_TEXT)
                escaped = _escape_markers(template, given, self.args) if may_spell_marker else given
                rendered = self._render_form(template, cache, with_text(escaped, form), targets, form)
                if may_spell_marker and escaped != given:
                    _check_escapes(template, with_text(given, form), with_text(escaped, form))
                return rendered
            except UnusableChat as problem:
                problems.append(problem)
        # Prefer any other reason to `template_rejects_chat`, which may only mean that the form was wrong.
        raise next((one for one in problems if one.reason != "template_rejects_chat"), problems[0])

    def _render_form(
        self,
        template: JinjaTemplate,
        cache: TemplateCache,
        chat: Conversation,
        targets: list[bool],
        form: Form,
    ) -> _RenderedChat:
        """Render a chat in one form, check that nothing is missing, and find its answers."""
        text, tagged = _render_plain(template, chat), render_tagged(template, chat)
        notes = _check_tags(chat, tagged)
        if tagged.rendering.text != text or DAMAGED_TAG in tagged.rendering.places:
            raise TemplateFailure(
                "changes_turns", "what it writes around a turn depends on how the turn ends"
            )
        _check_structured_contents(template, chat, text)
        if chat.tools and not _has_tools(template, chat.tools, text):
            if not form & Form.WRAPPED_TOOLS and has_bare_tools(chat):
                raise TemplateFailure("omits_turn", "it leaves out the tools")
            notes.add("tools_left_out")
        finder = AnswerFinder(template, cache, chat, tagged)
        pieces, stops = finder.pieces.copy(), finder.marker_stops
        pieces[1::2] = [self.aliases[marker] for marker in pieces[1::2]]
        answers = []
        for index, is_target in zip(answer_indices(chat.messages), targets, strict=True):
            if not is_target:
                continue
            earliest, start, end_marker = finder.span(index)
            notes |= _check_answer(template, chat.messages[index], text[earliest : stops[end_marker]])
            before = bisect_right(stops, start)
            header = pieces[2 * before - 1] + text[stops[before - 1] : start] if before else text[:start]
            answers.append((before, header.replace(_ESCAPE, ""), end_marker))
        return _RenderedChat("".join(pieces).replace(_ESCAPE, ""), len(stops), answers, notes, form)


def published_template(
    markers: Markers, args: Mapping[str, Any], as_text: Form = _NO_CHANGE
) -> PublishedTemplate:
    """Load the tokenizer's own template, and stop unless a plain chat shows that it can be masked."""
    tokenizer = markers.tokenizer
    asked = f"params.yaml: {markers.key}.template is tokenizer, but"
    if "default" not in (sources := templates_of(tokenizer)):
        raise CorpusmillError(
            f"{asked} {tokenizer.path} has no chat template. Name a folder with one (in chat_template.jinja "
            "or tokenizer_config.json), or choose chatml or tags."
        )
    variables, names = token_variables(tokenizer), tuple(markers.aliases)
    templates = {name: JinjaTemplate(source, variables, names) for name, source in sources.items()}
    # In the JSON of a `chat` cell, a marker may be spelled with escapes.
    in_json = {re.escape(as_json(name)[1:-1]) for name in names if '"' in name or "\\" in name}
    typed_pattern = "|".join([markers.typed_pattern, r"\\u[0-9a-fA-F]{4}", r"<\\+/", *sorted(in_json)])
    published = PublishedTemplate(templates, args, markers.aliases, typed_pattern)
    try:
        published.render_chat({"turns": TRIAL_TURNS}, TemplateCache())
    except TemplateFailure as problem:
        raise CorpusmillError(
            f"{asked} the chat template of {tokenizer.path} can't be masked safely: {problem.explanation}. "
            "Mend the template, or choose chatml or tags."
        ) from None
    if unread := [name for name in args if all(name not in one.variables_read for one in templates.values())]:
        warn(
            f"{markers.key}.template_args: the chat template of {tokenizer.path} "
            f"never reads {', '.join(sorted(unread))}."
        )
    lacks = _missing_forms(published)
    return replace(published, lacks=lacks, as_text=lacks & as_text)


def _missing_forms(template: PublishedTemplate) -> Form:
    """Find what a template has no form for.

    That is decided once, and not for each chat, or a model would learn two ways to write the same thing.
    """

    def writes(word: str, *messages: Message, as_text: Form = _NO_CHANGE) -> bool:
        turns: Any = [{"role": message["role"], "train": True} for message in messages]
        chat: Chat = {"turns": turns, "messages": list(messages), "tools": [_TRIAL_TOOL]}
        try:
            return word in replace(template, as_text=as_text).render_chat(chat, TemplateCache()).text
        except UnusableChat:
            return False

    question, answer = {"role": "user", "content": "When?"}, {"role": "assistant", "content": "At noon."}
    call, thought = {"role": "assistant", "tool_calls": [_TRIAL_CALL]}, {"reasoning_content": "I wonder."}
    lacks = _NO_CHANGE if writes("read_clock", question, call) else Form.CALLS_AS_TEXT
    if not writes("12:00", question, call, {"role": "tool", "content": "12:00"}, answer, as_text=lacks):
        lacks |= Form.RESULTS_AS_TEXT
    if not writes("read_clock", question, answer):
        has_system = writes("read_clock", question, answer, as_text=Form.TOOLS_IN_SYSTEM)
        lacks |= Form.TOOLS_IN_SYSTEM if has_system else Form.TOOLS_IN_QUESTION
    if not any(writes("I wonder.", question, last | thought) for last in (answer, call)):
        lacks |= Form.REASONING_AS_TEXT
    return lacks


def compare_with_transformers(
    markers: Markers, template: Template, chats: pa.Table, rendered: Rendered, ids: Ragged
) -> None:
    """Stop unless `apply_chat_template` gives these chats the same ids.

    It takes a typed marker for a marker, so for a chat with one only the text is compared.
    """
    tokenizer, kept = markers.original, chats_of(chats.take(to_arrow(rendered.rows)))
    reference = reference_for(tokenizer)
    each = zip(kept, rendered.forms.tolist(), rendered.texts.to_pylist(), ids.to_lists(), strict=True)
    for chat, form, text, ours in each:
        if isinstance(template, PublishedTemplate):
            given = in_form(chat, template.args, Form(form))
        else:
            given = conversation_of({"turns": chat["turns"]}, {})
        compares_ids = tokenizer.kind == "huggingface" and not any(name in text for name in markers.aliases)
        for name, alias in markers.aliases.items():
            text = text.replace(alias, name)
        try:
            if apply_reference(reference, given, tokenize=compares_ids) == (ours if compares_ids else text):
                continue
            problem = f"gives other {'ids' if compares_ids else 'text'}"
        except Exception as error:  # a template can raise anything
            problem = f"fails ({first_line(error)})"
        raise CorpusmillError(
            f"params.yaml: {markers.key}.template is tokenizer, but with {tokenizer.path}, "
            f"apply_chat_template {problem} for the chat that ends {chat['turns'][-1]['content'][-60:]!r}. "
            "The data would not be what the model is served. Check that the folder's tokenizer.json and "
            "tokenizer_config.json agree, or choose chatml or tags."
        )


def _render_plain(template: JinjaTemplate, chat: Conversation) -> str:
    """Render without tags. As in `transformers`, the reasoning is given under both of its names."""
    given = [
        message | {"thinking": message["reasoning_content"]} if "reasoning_content" in message else message
        for message in chat.messages
    ]
    return template.render(chat, given)


def _matching_rows(chats: pa.Table, pattern: str) -> set[int]:
    in_turns = chats_matching(chats["turns"].combine_chunks(), pattern)
    in_cells = pc.indices_nonzero(pc.match_substring_regex(chats[CHAT].combine_chunks(), pattern))
    return {*in_turns.tolist(), *in_cells.to_pylist()}


def _escape_markers(template: JinjaTemplate, chat: Conversation, own_args: Mapping[str, Any]) -> Conversation:
    """Break up each marker that is typed in a chat, so that it won't be taken for one of the template's."""

    def escape(text: str) -> str:
        return template.marker_pattern.sub(lambda found: found[0][0] + _ESCAPE + found[0][1:], text)

    def escape_answer(text: str) -> str:
        """Leave the tags around the answer's own reasoning and calls, which are meant as markers."""
        pieces, position = [], 0
        for block in _OWN_BLOCKS.finditer(text):
            opening, body, closing = (group for group in block.groups() if group is not None)
            pieces += [escape(text[position : block.start()]), opening, escape(body), closing]
            position = block.end()
        return "".join(pieces) + escape(text[position:])

    messages = []
    for message in chat.messages:
        messages.append(_map_texts(message, escape))
        if has_text_parts(message):
            texts = [part["text"] for part in message["content"]]
            if escape("".join(texts)) != "".join(map(escape, texts)):
                raise TemplateFailure("changes_turns", "two parts of a turn spell a marker between them")
        elif message["role"] == "assistant" and isinstance(message.get("content"), str):
            messages[-1]["content"] = escape_answer(message["content"])
    # The settings' own arguments are no data: they may name markers, as `eos_token` does.
    args = {
        name: value if own_args.get(name) == value else _map_texts(value, escape)
        for name, value in chat.args.items()
    }
    return Conversation(messages, _map_texts(chat.tools, escape), args)


def _map_texts(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {change(key): _map_texts(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [_map_texts(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def _check_escapes(template: JinjaTemplate, chat: Conversation, escaped: Conversation) -> None:
    """Check that escaping changed nothing else in the rendering."""
    if _render_plain(template, chat) != _render_plain(template, escaped).replace(_ESCAPE, ""):
        raise TemplateFailure("changes_turns", "it acts on a marker that is typed in a turn")


def _check_tags(chat: Conversation, tagged: TaggedChat) -> set[str]:
    """Check that each text and call was written once. Return notes on what a template may leave out."""
    notes = set()
    missing = [tag for number, tag in enumerate(tagged.tags) if number not in tagged.rendering.places]
    if any(tag.kind == "call" for tag in missing):
        raise TemplateFailure("omits_call", "it leaves out a tool call")
    for tag in missing:
        message = chat.messages[tag.message]
        if tag.kind == "reasoning":
            notes.add("reasoning_left_out")
        elif "tool_calls" in message:
            notes.add("text_beside_call_left_out")
        else:
            raise TemplateFailure("omits_turn", f"it leaves out or rewrites the {message['role']}'s text")
    for tag in (tagged.tags[number] for number in tagged.rendering.repeated if number != DAMAGED_TAG):
        if tag.kind != "call" and (role := chat.messages[tag.message]["role"]) != "system":
            reason = "changes_answer" if role == "assistant" else "changes_turns"
            raise TemplateFailure(reason, f"it writes the {role}'s text more than once")
    return notes


def _check_structured_contents(template: JinjaTemplate, chat: Conversation, text: str) -> None:
    """Check that contents that are lists or objects were written, and not as Python prints them."""
    structured = [message for message in chat.messages if isinstance(message.get("content"), dict | list)]
    for message in structured[:_CONTENTS_SEARCHED]:
        if (printed := repr(message["content"])) != as_json(message["content"]) and printed in text:
            raise TemplateFailure("changes_turns", "it prints a list or an object in Python's notation")
    # A tool's data has no tag, so the chat is rendered once more with a tag in place of the data.
    if has_data := {id(message) for message in structured if not has_text_parts(message)}:
        stand_ins: dict[type, Any] = {dict: {"value": tag_text(0)}, list: [{"value": tag_text(0)}]}
        messages = [
            message | {"content": stand_ins[type(message["content"])]} if id(message) in has_data else message
            for message in chat.messages
        ]
        if _render_plain(template, chat._replace(messages=messages)).count(tag_text(0)) < len(has_data):
            raise TemplateFailure("omits_turn", "it leaves out a tool's data")


def _has_tools(template: JinjaTemplate, tools: list[Any], text: str) -> bool:
    functions = (tool.get("function", tool) for tool in tools if isinstance(tool, dict))
    names = (function.get("name") for function in functions if isinstance(function, dict))
    return "tools" in template.variables_read and all(name in text for name in names if isinstance(name, str))


def _check_answer(template: JinjaTemplate, message: Message, turn: str) -> set[str]:
    """Check that an answer's text and arguments are in its rendered turn. Return notes on what is not."""
    for call in message.get("tool_calls", ()):
        if not _has_arguments(turn, call["function"]["arguments"]):
            raise TemplateFailure("omits_call", "it leaves out or rewrites a call's arguments")
    content = message.get("content") or ""
    if isinstance(content, str) and content.strip() in turn:
        return set()
    # A template may cut the text at a keyword such as `</think>`, and keep only the last piece.
    texts = [content] if isinstance(content, str) else [part["text"] for part in content]
    pieces = [piece for text in texts for piece in template.between_keywords(text)]
    if pieces and pieces[-1] not in turn and "tool_calls" not in message:
        raise TemplateFailure("changes_answer", "it rewrites the assistant's text")
    return {"reasoning_left_out"} if any(piece not in turn for piece in pieces[:-1]) else set()


def _has_arguments(turn: str, arguments: str | dict[str, Any]) -> bool:
    """Look for each argument's name, plain or as JSON. A string of arguments must not be quoted again."""
    if isinstance(arguments, str):
        return arguments.strip() in turn
    return all(name in turn or as_json(name) in turn or json.dumps(name) in turn for name in arguments)
