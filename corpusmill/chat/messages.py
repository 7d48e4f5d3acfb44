"""Read one message in any provider's layout, with its tool calls, results and tools' definitions.

Each message is read into two forms. In a plain turn, calls and reasoning are text, as chat.py spells
them. A published template gets OpenAI's form instead, and writes them in its own way. Keeping both lets one
snapshot serve any template, at the cost of storing such messages twice.
"""

import ast
import re
import warnings
from typing import Any, NamedTuple

from corpusmill.chat.chat import (
    ROLES,
    Message,
    UnusableChat,
    as_json,
    as_list,
    first_filled,
    from_string,
    lowered,
    with_call,
    with_reasoning,
)
from corpusmill.chat.marks import has_weight
from corpusmill.core.documents import Turn

MEDIA_FIELDS = ("image", "images", "audio", "audios", "video", "videos")
_PASSED_ON = ("name", "tool_call_id", "tool_plan")  # fields that templates read
_CALL_FIELDS = ("tool_calls", "function_call", "function_calls", "tool_call", "toolcalls", "functioncall")
_REASONING_FIELDS = (
    *("reasoning_content", "reasoning", "thinking", "reasoning_details", "reasoning_text"),
    *("reasoningcontent", "thinking_content", "thinking_blocks", "think", "thought", "thoughts"),
)
_TURN_FIELDS = ("role", "from", "content", "value", "text", "parts")
_READ_FIELDS = {*_TURN_FIELDS, *_PASSED_ON, *_CALL_FIELDS, *_REASONING_FIELDS}
# The name of a field that holds a call or reasoning, and of one that only tells of them.
_HOLDS_MORE = re.compile(r"call|tool_?use|reasoning|think|thought|rationale|scratchpad|^(cot|analysis)$")
_ONLY_TELLS = re.compile(r"(ids?|signatures?|effort|mode|level|type|tokens|time|status|format)$")
_ARGUMENT_FIELDS = ("arguments", "input", "args", "parameters")

_CALL_ROLES = ("function_call", "tool_call")
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "ai", *_CALL_ROLES), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython", "tool_response", "environment"), "tool"),
}

_BLOCKS = {
    tag: re.compile(rf"<{tag}>((?:(?!<{tag}>).)*?)</{tag}>", re.DOTALL)
    for tag in ("tools", "tool_call", "tool_response")
}
_BLOCK_GAP = "\0"  # stands where a block was taken out of a system prompt
_SENTENCE_END = re.compile(r"(?<=[.!?])(?=\s)|(?<=\0)(?=\n)")

_Part = tuple[str, Any]  # text, reasoning, call or result, and its value


class ParsedMessage(NamedTuple):
    """One message as a plain turn, and in OpenAI's form if that says more."""

    turn: Turn
    structured: Message | None = None  # None where the turn's role and text are all there is

    @property
    def message(self) -> Message:
        """The message in OpenAI's form."""
        return self.structured or {"role": self.turn["role"], "content": self.turn["content"]}


def plain_turns(messages: Any) -> list[Turn]:
    """Read a list in which each message is just a usual role and a text, quickly. Else return none."""
    if not isinstance(messages, list):
        return []
    turns: list[Turn] = []
    for message in messages:
        if not isinstance(message, dict) or len(message) != 2:
            return []
        role, text = message.get("role"), message.get("content")
        if role not in ROLES or not isinstance(text, str):
            return []
        turns.append({"role": role, "content": text, "train": role == "assistant" and bool(text.strip())})
    return turns


def read_messages(messages: list[Any]) -> list[ParsedMessage]:
    """Read a list of messages. Those in Harmony's channel `analysis` are the next answer's reasoning."""
    parsed: list[ParsedMessage] = []
    thoughts: list[Message] = []
    for message in messages:
        if not thoughts and (turns := plain_turns([message])):
            parsed.append(ParsedMessage(turns[0]))
            continue
        if not isinstance(message := from_string(message), dict):
            raise UnusableChat("malformed_turn")
        message = lowered(message)
        if _ROLES.get(role_name(message)) != "assistant":
            parsed += _unanswered(thoughts)
        elif message.get("channel") == "analysis" and not _recipient(message):
            thoughts.append(message)
            continue
        elif thoughts:
            message = _with_thoughts(message, thoughts)
        parsed += _read_message(message)
        thoughts = []
    return parsed + _unanswered(thoughts)


def _with_thoughts(answer: Message, thoughts: list[Message]) -> Message:
    texts = [*(text_of(thought.get("content")) for thought in thoughts), _reasoning_of(answer)]
    marks = {} if all(map(has_weight, thoughts)) else {"train": False}
    return answer | marks | {"reasoning_content": "\n\n".join(filter(None, texts))}


def _unanswered(thoughts: list[Message]) -> list[ParsedMessage]:
    """Keep reasoning that led to no answer as context."""
    return _read_message(_with_thoughts({"role": "assistant", "train": False}, thoughts)) if thoughts else []


def _read_message(message: Message) -> list[ParsedMessage]:
    """Read one message. The results of tools that a user's message carries become turns of their own."""
    name = role_name(message)
    if name not in _ROLES:
        raise UnusableChat("unknown_role" if name else "malformed_turn")
    if first_filled(message, MEDIA_FIELDS) is not None:
        raise UnusableChat("non_text_content")
    content = next((message[key] for key in ("content", "value", "text") if key in message), None)
    content = content if content or "parts" not in message else message["parts"]
    fields = {key: message[key] for key in _PASSED_ON if isinstance(message.get(key), str) and message[key]}
    if _ROLES[name] == "assistant":
        return [_read_answer(message, content, fields)]
    if _ROLES[name] == "tool" and _is_data(content):
        return [_read_result(fields | {"content": content})]
    parts = _read_parts(content)
    results = [value for kind, value in parts if kind == "result"]
    others = [part for part in parts if part[0] != "result"]
    parsed = [_read_result(fields | result if _ROLES[name] == "tool" else result) for result in results]
    return parsed if results and not others else [*parsed, _from_parts(_ROLES[name], others, fields)]


def role_name(message: dict[str, Any]) -> str:
    """Return a message's role in lower case, or an empty string if it has none."""
    name = message.get("role") or message.get("from")
    return name.strip().lower() if isinstance(name, str) else ""


def text_of(content: Any) -> str:
    """Return the text of a content in any layout, such as that of a `system` field."""
    if isinstance(content, dict) and "parts" in content:
        content = content["parts"]
    return _as_text(_read_parts(content))


def _read_answer(message: dict[str, Any], content: Any, fields: Message) -> ParsedMessage:
    if any(_is_unread(name, message[name]) for name in message.keys() - _READ_FIELDS):
        raise UnusableChat("unread_call_or_reasoning")
    calls = first_filled(message, _CALL_FIELDS)
    if role_name(message) in _CALL_ROLES:
        content, calls = None, calls or content
    elif not calls and (tool := _recipient(message)):
        written = text_of(content)
        arguments = given if isinstance(given := from_string(written), dict) else {"input": written}
        content, calls = None, {"name": tool, "arguments": arguments}
    thought = [("reasoning", reasoning)] if (reasoning := _reasoning_of(message)) else []
    parsed = _from_parts("assistant", [*thought, *_read_parts(content), *_read_calls(calls)], fields)
    # Training on an empty answer would teach the model to say nothing.
    parsed.turn["train"] = bool(parsed.turn["content"].strip()) and has_weight(message)
    return parsed


def _recipient(answer: Message) -> str:
    """Return the tool to which an answer is addressed, as Harmony and ChatGPT write a call."""
    name = str(answer.get("recipient", ""))
    is_tool = name.startswith("functions.") or ("channel" in answer and name not in ("all", "user"))
    return name.removeprefix("functions.") if is_tool else ""


def _reasoning_of(answer: Message) -> str:
    """Return the reasoning, which providers give as text or as blocks. An encrypted block has no text."""
    for name in filter(answer.__contains__, _REASONING_FIELDS):
        texts = []
        for block in as_list(answer[name]):
            if isinstance(block, dict):
                text = first_filled(block, ("text", "thinking", "content", "value", "summary"))
                if text is None and "type" not in block and any(block.values()):
                    raise UnusableChat("unread_call_or_reasoning")
                texts.append(_reasoning_of({name: text}))
            elif isinstance(block, str):
                texts.append(block)
        if (reasoning := "\n\n".join(filter(None, texts))).strip():
            return reasoning
    return ""


def _is_unread(name: str, value: Any) -> bool:
    """Tell whether a field that no reader takes holds a call or reasoning, by its name or by its shape."""
    if not isinstance(value, str | list | dict) or not value or value in ("[]", "{}"):
        return False
    if _HOLDS_MORE.search(name) and not _ONLY_TELLS.search(name):
        return True
    return any(
        ("name" in inner and not inner.keys().isdisjoint(_ARGUMENT_FIELDS))
        or any(_is_unread(key, item) for key, item in lowered(inner).items())
        for inner in as_list(value)
        if isinstance(inner, dict)
    )


def _from_parts(role: str, parts: list[_Part], fields: Message) -> ParsedMessage:
    """Make both forms of a message from its texts, reasoning and calls."""
    turn: Turn = {"role": role, "content": _as_text(parts), "train": False}
    texts = [value for kind, value in parts if kind == "text"]
    is_all_text = len(parts) == len(texts)
    if is_all_text and len(texts) <= 1 and not fields:
        return ParsedMessage(turn)
    if role != "assistant" and not is_all_text:  # templates take reasoning and calls from no other role
        return ParsedMessage(turn, ParsedMessage(turn).message | fields)
    # Several texts stay apart, since templates differ in how they join them.
    content = [{"type": "text", "text": text} for text in texts] if len(texts) > 1 else "".join(texts)
    message: Message = {"role": role, "content": content}
    if reasoning := "\n\n".join(value for kind, value in parts if kind == "reasoning"):
        message["reasoning_content"] = reasoning
    if calls := [_standard_call(value) for kind, value in parts if kind == "call"]:
        message["tool_calls"] = calls
        if not texts:
            del message["content"]
    return ParsedMessage(turn, message | fields)


def _as_text(parts: list[_Part]) -> str:
    text = ""
    for kind, value in parts:
        if kind == "result":
            raise UnusableChat("malformed_turn")
        if kind == "call":
            text = with_call(text, _standard_call(value)["function"])
        elif kind == "reasoning":
            text = with_reasoning(text, value)
        else:
            text += value
    return text


def _read_result(fields: Message) -> ParsedMessage:
    content = fields.pop("content", None)
    if not _is_data(content):
        return _from_parts("tool", _read_parts(content), fields)
    turn: Turn = {"role": "tool", "content": as_json(content), "train": False}
    return ParsedMessage(turn, {"role": "tool", "content": content} | fields)


def _is_data(reply: Any) -> bool:
    """Tell whether a tool's reply is its own JSON, rather than text or content parts."""
    if not isinstance(reply, dict | list):
        return False
    return reply == [] or not all(
        isinstance(part, dict) and ("type" in part or _gemini_field(lowered(part), "response") is not None)
        for part in as_list(reply)
    )


def _read_parts(content: Any) -> list[_Part]:
    if content is None:
        return []
    if isinstance(content, str | int | float):
        return [("text", content if isinstance(content, str) else as_json(content))]
    return [read for part in as_list(content) for read in _read_part(part)]


def _read_part(part: Any) -> list[_Part]:
    fields = lowered(part) if isinstance(part, dict) else {"text": part}
    kind = "reasoning" if fields.get("thought") is True else fields.get("type", "text")
    value = next((fields[key] for key in ("text", "value", "content", "thinking") if key in fields), None)
    if kind in ("tool_call", "tool_use"):
        return _read_calls(value or fields)
    if call := _gemini_field(fields, "call"):
        return _read_calls(call)
    if kind == "tool_result":
        return [("result", lowered({"content": value, "tool_call_id": fields.get("tool_use_id")}))]
    if isinstance(reply := _gemini_field(fields, "response"), dict):
        named = {"name": reply.get("name"), "tool_call_id": reply.get("id")}
        return [("result", lowered({"content": as_json(reply.get("response")), **named}))]
    if kind in ("reasoning", "thinking") and isinstance(value, str):
        return [("reasoning", value)]
    if kind in ("text", "input_text", "output_text") and isinstance(value, str):
        return [("text", value)]
    raise UnusableChat("non_text_content")


def _gemini_field(fields: dict[str, Any], what: str) -> Any:
    """Return a part's `functionCall` or `functionResponse`, in either spelling."""
    return fields.get(f"function{what}", fields.get(f"function_{what}"))


def _read_calls(calls: Any) -> list[_Part]:
    if calls is None:
        return []
    calls = from_string(calls)
    return [("call", call) for call in (_python_calls(calls) if isinstance(calls, str) else as_list(calls))]


def _python_calls(text: str) -> list[Message]:
    """Parse calls such as `search(city="Oslo")`, one on each line or in a list. Nothing is run."""
    calls = []
    try:
        with warnings.catch_warnings(action="ignore"):  # Python warns of odd escapes in the user's text
            lines: list[Any] = ast.parse(text.strip()).body
        for call in (call for line in lines for call in getattr(line.value, "elts", [line.value])):
            arguments = {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords}
            if call.args or None in arguments:
                raise ValueError("an argument has no name")
            calls.append({"name": ast.unparse(call.func), "arguments": from_string(as_json(arguments))})
    except (SyntaxError, ValueError, TypeError, AttributeError, MemoryError):
        raise UnusableChat("malformed_tool_call") from None
    return calls


def _standard_call(call: Any) -> Message:
    """Put a call into OpenAI's form. Arguments that came as a string stay one."""
    function = call.get("function") or call if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise UnusableChat("malformed_tool_call")
    arguments: Any = next((function[key] for key in _ARGUMENT_FIELDS if function.get(key)), {})
    if function is not call:  # a template may print it whole, so its keys keep their order
        return {key: value for key, value in call.items() if value is not None} | {
            "function": function | {"arguments": arguments}
        }
    identity = {"id": call["id"]} if call.get("id") else {}
    return identity | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def standard_tools(tools: list[Any], *, wrap: bool = True) -> list[Any]:
    """Put Anthropic's, Gemini's and, with `wrap`, bare definitions of tools into OpenAI's form."""
    standard: list[Any] = []
    for tool in map(from_string, tools):
        if not isinstance(tool, dict):
            standard.append(tool)
        elif declared := tool.get("functionDeclarations") or tool.get("function_declarations"):
            standard += standard_tools(as_list(declared))
        elif "name" in tool and "function" not in tool and (wrap or "input_schema" in tool):
            renamed = {"parameters" if key == "input_schema" else key: value for key, value in tool.items()}
            renamed.pop("type", None)
            standard.append({"type": "function", "function": renamed})
        else:
            standard.append(tool)
    return standard


def listed_tools(system: str) -> list[Any]:
    """Parse the definitions between `<tools>` tags: one list, or one on each line."""
    for block in _BLOCKS["tools"].findall(system):
        for texts in (block.strip().split("\n"), [block.strip()]):
            tools = [tool for text in texts for tool in as_list(from_string(text))]
            if tools and all(isinstance(tool, dict) for tool in tools):
                return tools
    return []


def without_tags(messages: list[Message]) -> list[Message]:
    """Turn the `<tool_call>` and `<tool_response>` tags of a Hermes chat into OpenAI's fields."""
    plain: list[Message] = []
    for message in messages:
        role, text = message["role"], message.get("content")
        if not isinstance(text, str):
            plain.append(message)
        elif role == "system":
            if rest := _without_format(text):
                plain.append(message | {"content": rest})
        elif role == "assistant" and "<tool_call>" in text:
            calls = [_standard_call(_tagged_value(call)) for call in _BLOCKS["tool_call"].findall(text)]
            if "<tool_call>" in (rest := _BLOCKS["tool_call"].sub("", text).strip()):
                raise UnusableChat("malformed_tool_call")
            plain.append(message | {"content": rest, "tool_calls": calls + message.get("tool_calls", [])})
        elif role != "assistant" and "<tool_response>" in text:
            plain += [_tagged_result(result) for result in _BLOCKS["tool_response"].findall(text)]
            if rest := _BLOCKS["tool_response"].sub("", text).strip():
                plain.append(message | {"content": rest})
        else:
            plain.append(message)
    return plain


def _without_format(system: str) -> str:
    """Remove each sentence that shows the tags, since another template has a format of its own."""
    for block in _BLOCKS.values():
        system = block.sub(_BLOCK_GAP, system)
    return "".join(sentence for sentence in _SENTENCE_END.split(system) if _BLOCK_GAP not in sentence).strip()


def _tagged_value(text: str) -> Any:
    """Parse a tag's body. Some files have a backslash and an n where its line breaks should be."""
    return from_string(text.strip().removeprefix("\\n").removesuffix("\\n"))


def _tagged_result(text: str) -> Message:
    result = _tagged_value(text)
    if not isinstance(result, dict) or result.keys() != {"name", "content"}:
        return {"role": "tool", "content": text.strip()}
    content = result["content"] if isinstance(result["content"], str) else as_json(result["content"])
    return {"role": "tool", "content": content, "name": result["name"]}
