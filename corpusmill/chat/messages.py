"""Read one message in any provider's layout, with its tool calls and results."""

import re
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
)
from corpusmill.core.documents import Turn

# MERGED One message, in any provider's layout, read twice over: as a plain turn, and in OpenAI's form.
#
# In a turn, calls and reasoning are text. `chat/templates.py` writes the same text at inference:
# change both together. A published template gets OpenAI's form, and writes them in its own way.

_WEIGHT_FIELDS = ("weight", "loss_weight", "train", "training")
MEDIA_FIELDS = ("image", "images", "audio", "audios", "video", "videos")
_PASSED_ON = ("name", "tool_call_id", "tool_plan")  # fields that templates read

_CALL_ROLES = ("function_call", "tool_call")
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "ai", *_CALL_ROLES), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython", "tool_response"), "tool"),
}

_Part = tuple[str, Any]  # text, reasoning, call or result, and its value


class Said(NamedTuple):
    turn: Turn
    structured: Message | None = None  # None where the turn's role and text are all there is

    @property
    def message(self) -> Message:
        return self.structured or {"role": self.turn["role"], "content": self.turn["content"]}


def plain_turns(messages: Any) -> list[Turn]:
    """The turns of most chats, quickly: none, unless each message is just a usual role and a text."""
    turns: list[Turn] = []
    for message in messages if isinstance(messages, list) else ():
        if not isinstance(message, dict) or len(message) != 2:
            return []
        role, text = message.get("role"), message.get("content")
        if role not in ROLES or not isinstance(text, str):
            return []
        turns.append({"role": role, "content": text, "train": role == "assistant" and bool(text.strip())})
    return turns


def read_message(message: Any) -> list[Said]:
    """Mostly one turn. The results of tools that a user's message carries become turns of their own."""
    if turns := plain_turns([message]):
        return [Said(turns[0])]
    if not isinstance(message := from_string(message), dict):
        raise UnusableChat("malformed_turn")
    message = lowered(message)
    name = role_name(message)
    if name not in _ROLES:
        raise UnusableChat("unknown_role" if name else "malformed_turn")
    if first_filled(message, MEDIA_FIELDS) is not None:
        raise UnusableChat("non_text_content")
    content = next((message[key] for key in ("content", "value", "text") if key in message), None)
    content = content if content or "parts" not in message else message["parts"]
    fields = {key: message[key] for key in _PASSED_ON if isinstance(message.get(key), str) and message[key]}
    if _ROLES[name] == "assistant":
        return [_answer(message, content, fields)]
    if _ROLES[name] == "tool" and _is_data(content):
        return [_result(fields | {"content": content})]
    parts = _parts(content)
    results = [value for kind, value in parts if kind == "result"]
    others = [part for part in parts if part[0] != "result"]
    said = [_result(fields | result if _ROLES[name] == "tool" else result) for result in results]
    return said if results and not others else [*said, _said(_ROLES[name], others, fields)]


def role_name(message: dict[str, Any]) -> str:
    name = message.get("role") or message.get("from")
    return name.strip().lower() if isinstance(name, str) else ""


def text_of(content: Any) -> str:
    if isinstance(content, dict) and "parts" in content:
        content = content["parts"]
    return _flat(_parts(content))


def _answer(message: dict[str, Any], content: Any, fields: Message) -> Said:
    calls = first_filled(message, ("tool_calls", "function_call"))
    if role_name(message) in _CALL_ROLES:
        content, calls = None, calls or content
    reasoning = first_filled(message, ("reasoning_content", "reasoning", "thinking"))
    thought = [("reasoning", text_of(reasoning))] if reasoning else []
    said = _said("assistant", [*thought, *_parts(content), *_calls(calls)], fields)
    # Training on an empty answer would teach the model to say nothing.
    said.turn["train"] = bool(said.turn["content"].strip()) and _has_weight(message)
    return said


def _said(role: str, parts: list[_Part], fields: Message) -> Said:
    turn: Turn = {"role": role, "content": _flat(parts), "train": False}
    texts = [value for kind, value in parts if kind == "text"]
    if len(parts) == len(texts) <= 1 and not fields:
        return Said(turn)
    message: Message = {"role": role, "content": turn["content"]}
    if len(texts) > 1:  # templates differ in how they join them
        message["content"] = [{"type": "text", "text": text} for text in texts]
    if role != "assistant":
        return Said(turn, (message if len(parts) == len(texts) else Said(turn).message) | fields)
    if len(texts) <= 1:
        message["content"] = "".join(texts)
    if reasoning := "\n\n".join(value for kind, value in parts if kind == "reasoning"):
        message["reasoning_content"] = reasoning
    if calls := [standard_call(value) for kind, value in parts if kind == "call"]:
        message["tool_calls"] = calls
        if not texts:
            del message["content"]
    return Said(turn, message | fields)


def _result(fields: Message) -> Said:
    content = fields.pop("content", None)
    if not _is_data(content):
        return _said("tool", _parts(content), fields)
    turn: Turn = {"role": "tool", "content": as_json(content), "train": False}
    return Said(turn, {"role": "tool", "content": content} | fields)


def _is_data(reply: Any) -> bool:
    """Whether a tool's reply is its own JSON, rather than text or content parts."""
    if not isinstance(reply, dict | list):
        return False
    return reply == [] or not all(
        isinstance(part, dict) and ("type" in part or _gemini(lowered(part), "response") is not None)
        for part in as_list(reply)
    )


def _has_weight(message: dict[str, Any]) -> bool:
    weight = next((message[key] for key in _WEIGHT_FIELDS if key in message), 1)
    if weight not in (0, 1):  # a mask has no other values
        raise UnusableChat("unsupported_weight")
    return bool(weight) and message.get("masked") is not True


def _parts(content: Any) -> list[_Part]:
    if content is None:
        return []
    if isinstance(content, str | int | float):
        return [("text", content if isinstance(content, str) else as_json(content))]
    return [read for part in as_list(content) for read in _part(part)]


def _part(part: Any) -> list[_Part]:
    fields = lowered(part) if isinstance(part, dict) else {"text": part}
    kind = "reasoning" if fields.get("thought") is True else fields.get("type", "text")
    value = next((fields[key] for key in ("text", "value", "content", "thinking") if key in fields), None)
    if kind in ("tool_call", "tool_use"):
        return _calls(value or fields)
    if call := _gemini(fields, "call"):
        return _calls(call)
    if kind == "tool_result":
        return [("result", lowered({"content": value, "tool_call_id": fields.get("tool_use_id")}))]
    if isinstance(reply := _gemini(fields, "response"), dict):
        named = {"name": reply.get("name"), "tool_call_id": reply.get("id")}
        return [("result", lowered({"content": as_json(reply.get("response")), **named}))]
    if kind in ("reasoning", "thinking") and isinstance(value, str):
        return [("reasoning", value)]
    if kind in ("text", "input_text", "output_text") and isinstance(value, str):
        return [("text", value)]
    raise UnusableChat("non_text_content")


def _gemini(fields: dict[str, Any], what: str) -> Any:
    return fields.get(f"function{what}", fields.get(f"function_{what}"))


def _calls(calls: Any) -> list[_Part]:
    return [] if calls is None else [("call", call) for call in as_list(from_string(calls))]


def standard_call(call: Any) -> Message:
    """In OpenAI's form. Arguments that came as a string stay one."""
    function = call.get("function") or call if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise UnusableChat("malformed_tool_call")
    arguments: Any = next(
        (function[key] for key in ("arguments", "input", "args", "parameters") if function.get(key)), {}
    )
    if function is not call:  # a template may print it whole, so its keys keep their order
        return {key: value for key, value in call.items() if value is not None} | {
            "function": function | {"arguments": arguments}
        }
    identity = {"id": call["id"]} if call.get("id") else {}
    return identity | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _flat(parts: list[_Part]) -> str:
    texts: list[str] = []
    for kind, value in parts:
        if kind == "result":
            raise UnusableChat("malformed_turn")
        if kind == "call":
            gap = "\n" if texts and not texts[-1].endswith("\n") else ""
            texts.append(gap + _call_text(standard_call(value)["function"]))
        elif kind == "reasoning":
            texts.append(f"<think>\n{value}\n</think>\n\n")
        elif value:
            texts.append(value)
    return "".join(texts)


def _call_text(function: Message) -> str:
    # Arguments that came as a string stay as they are, because a Jinja template can't parse them.
    arguments = function["arguments"]
    arguments = arguments if isinstance(arguments, str) else as_json(arguments)
    return f'<tool_call>\n{{"name": {as_json(function["name"])}, "arguments": {arguments}}}\n</tool_call>'


# MERGED Tool definitions in OpenAI's form, and calls and results taken out of the tags that Hermes writes.

# Arguments of a template that hold what other templates need in the system prompt.
SYSTEM_ARGS = ("custom_instructions", "xml_tools", "python_tools")

_SCHEMA_TYPES = {
    **{"str": "string", "int": "integer", "float": "number", "bool": "boolean", "dict": "object"},
    **dict.fromkeys(("list", "tuple", "set"), "array"),
    **{name: name for name in ("string", "integer", "number", "boolean", "object", "array")},
}
_BLOCKS = {
    tag: re.compile(rf"<{tag}>((?:(?!<{tag}>).)*?)</{tag}>", re.DOTALL)
    for tag in ("tools", "tool_call", "tool_response")
}
_SENTENCE_END = re.compile(r"(?<=[.!?])(?=\s)|(?<=\0)(?=\n)")


def tools_text(tools: list[Any]) -> str:
    """The definitions as text, for a template that takes no `tools`."""
    return "\n".join(["<tools>", *(t if isinstance(t, str) else as_json(t) for t in tools), "</tools>"])


def system_text(prompt: str, template_args: dict[str, Any]) -> str:
    """The system prompt, followed by those of `SYSTEM_ARGS` that are given."""
    instructions = template_args.get("custom_instructions")
    tools = [tool for name in SYSTEM_ARGS[1:] for tool in as_list(template_args.get(name) or [])]
    parts = [prompt, str(instructions or ""), tools_text(tools) if tools else ""]
    return "\n\n".join(part for part in parts if part)


def standard_tools(tools: list[Any], *, wrap: bool = True) -> list[Any]:
    """Anthropic's, Gemini's and bare definitions, as `{type: function, function: {name, parameters}}`."""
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


def with_schema(tool: Any) -> Any:
    """xLAM gives each parameter a Python type, such as `List[int], optional`. Make it JSON Schema."""
    parameters = tool.get("parameters") if isinstance(tool, dict) else None
    if not isinstance(parameters, dict) or not all(isinstance(one, dict) for one in parameters.values()):
        return tool
    properties, required = {}, []
    for name, parameter in parameters.items():
        words = re.findall(r"\w+", str(parameter.get("type", "")).lower())
        types = [_SCHEMA_TYPES[word] for word in words if word in _SCHEMA_TYPES] or ["string"]
        items = {"items": {"type": types[1]}} if types[0] == "array" and len(types) > 1 else {}
        properties[name] = parameter | {"type": types[0]} | items
        if "optional" not in words and "default" not in parameter:
            required.append(name)
    return tool | {"parameters": {"type": "object", "properties": properties, "required": required}}


def listed_tools(system: str) -> list[Any]:
    """The definitions between `<tools>` tags: one list, or one on each line."""
    for block in _BLOCKS["tools"].findall(system):
        for texts in (block.strip().split("\n"), [block.strip()]):
            tools = [tool for text in texts for tool in as_list(from_string(text))]
            if tools and all(isinstance(tool, dict) for tool in tools):
                return tools
    return []


def without_tags(messages: list[Message]) -> list[Message]:
    """A Hermes chat, with its calls and results as fields, and no word of their tags in the system prompt."""
    plain: list[Message] = []
    for message in messages:
        role, text = message["role"], message.get("content")
        if not isinstance(text, str):
            plain.append(message)
        elif role == "system":
            plain += [message | {"content": rest}] if (rest := _without_format(text)) else []
        elif role == "assistant" and "<tool_call>" in text:
            calls = [standard_call(_tagged_value(call)) for call in _BLOCKS["tool_call"].findall(text)]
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
    for block in _BLOCKS.values():
        system = block.sub("\0", system)
    return "".join(sentence for sentence in _SENTENCE_END.split(system) if "\0" not in sentence).strip()


def _tagged_value(text: str) -> Any:
    """Some files have a backslash and an n where the line breaks around the value should be."""
    return from_string(text.strip().removeprefix("\\n").removesuffix("\\n"))


def _tagged_result(text: str) -> Message:
    result = _tagged_value(text)
    if not isinstance(result, dict) or result.keys() != {"name", "content"}:
        return {"role": "tool", "content": text.strip()}
    content = result["content"] if isinstance(result["content"], str) else as_json(result["content"])
    return {"role": "tool", "content": content, "name": result["name"]}
