"""Tool definitions in OpenAI's form, and calls and results taken out of the tags that Hermes writes."""

import re
from typing import Any

from corpusmill.core.turns import Message
from corpusmill.sources.chat_values import UnusableChat, as_json, as_list, from_string
from corpusmill.sources.messages import standard_call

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
