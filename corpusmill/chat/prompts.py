"""Take a prompt and its answers out of the chat template that they have been through already.

Left as they are, the markers would become text inside a second template.
"""

import re
from collections.abc import Iterable
from typing import Any

from corpusmill.chat.chat import Message, UnusableChat

# ChatML, Zephyr and Phi, Llama 3, Gemma, DeepSeek, Llama 2 and Mistral. The group that matches is the role.
_HEADER = re.compile(
    r"<\|im_start\|> ?(\w+)(?:<\|im_sep\|>| ?\r?\n|\Z)|<\|(system|user|assistant|tool)\|>\n?"
    r"|<\|start_header_id\|>(\w+)<\|end_header_id\|>\n{0,2}|<start_of_turn>(\w+)\n?|<｜(User|Assistant)｜>"
    r"|\[(/?INST)\] ?"
)
_BOS = r"<s>|<bos>|<\|(?:begin_of_text|startoftext|endoftext)\|>|<｜begin▁of▁sentence｜>"
_START = re.compile(rf"\s*(?:(?:{_BOS})\s*)*(?={_HEADER.pattern})")
_END = re.compile(
    r"<\|(?:im_end|end|eot_id|eom_id|endoftext|end_of_text)\|>|</s>|<eos>|<end_of_turn>|<｜end▁of▁sentence｜>|<s>"
)
_SYSTEM = re.compile(r"\s*<<SYS>>(.*?)<</SYS>>\s*", re.DOTALL)
_ROLES = {"INST": "user", "/INST": "assistant", "model": "assistant"}


def without_template(row: dict[str, Any], prompts: Iterable[str], answers: Iterable[str]) -> dict[str, Any]:
    """Rewrite a row's rendered prompt and answers as messages. Return any other row as it is."""
    if not any(map(_is_rendered, row.values())):
        return row
    texts = {name: row[name] for name in answers if isinstance(row.get(name), str)}
    field = next((name for name in prompts if _is_rendered(row.get(name))), None)
    if field is None:  # Each side of a pair may still be a whole chat.
        sides = [name for name in ("chosen", "rejected") if _is_rendered(texts.get(name))]
        return row | {name: _messages(texts[name]) for name in sides} if sides else row
    if not texts:
        return row
    asked = _messages(row[field])
    # The prompt's last header asks for the answer, whose first words may follow it.
    is_open = asked[-1]["role"] == "assistant" and _without_end(row[field]) == row[field]
    start = asked.pop()["content"] if is_open else ""
    if not asked:
        raise UnusableChat("no_prompt")
    if field == "instruction" and isinstance(context := row.get("input"), str) and context.strip():
        raise UnusableChat("rendered_prompt")  # Its place in the prompt is not known.
    answered = {
        name: _messages(text if _is_rendered(text) else f"<|assistant|>\n{start}{text}")
        for name, text in texts.items()
    }
    return {name: value for name, value in row.items() if name != field} | answered | {"prompt": asked}


def refuse_rendered_turn(text: str) -> None:
    """Refuse a turn that holds a whole prompt: it opens with a header, and ends with the assistant's."""
    if _is_rendered(text) and len(messages := _messages(text)) > 1:
        last = messages[-1]
        if last["role"] == "assistant" and last["content"].strip() in ("", "<think>"):
            raise UnusableChat("rendered_prompt")


def _is_rendered(value: object) -> bool:
    return isinstance(value, str) and value.lstrip().startswith(("<", "[")) and bool(_START.match(value))


def _messages(text: str) -> list[Message]:
    headers = list(_HEADER.finditer(text))
    messages = []
    for header, end in zip(headers, [*(each.start() for each in headers[1:]), len(text)], strict=True):
        role, body = header[header.lastindex or 0], _without_end(text[header.end() : end])
        if system := _SYSTEM.match(body):
            messages.append({"role": "system", "content": system[1].strip()})
            body = body[system.end() :]
        content = body.strip() if role.endswith("INST") else body
        messages.append({"role": _ROLES.get(role, role.lower()), "content": content})
    return messages


def _without_end(text: str) -> str:
    """Remove the markers that close a turn, and the white space after each."""
    end = len(text)
    for marker in reversed(list(_END.finditer(text))):
        if text[marker.end() : end].strip():
            break
        end = marker.start()
    return text[:end]
