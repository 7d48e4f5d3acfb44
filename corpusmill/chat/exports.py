"""Rewrite a conversation of ChatGPT's or Claude's data export as OpenAI's messages.

Both keep a tree, in which each edit or new try starts a branch, and the chat is the branch that was kept.
Neither layout is published, so whatever is not known to be text ends the chat: the answers after it would
speak of something that the model can't see.
"""

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from corpusmill.chat.chat import Message, UnusableChat, as_json, as_list, from_string

EXPORT_LAYOUTS = ({"mapping"}, {"chat_messages"})

# ChatGPT's page draws a source, a link or a name in place of each of these.
_CHATGPT_MARK = re.compile("( ?)(?:\ue200([^\ue200\ue201]*)\ue201|【[^【】†]*†[^【】]*】)|[\ue203-\ue206]")
_CHATGPT_TEXTS = ("text", "multimodal_text", "code", "execution_output", "system_error")
_CHATGPT_UNSAID = ("reasoning_recap", "model_editable_context")  # "Thought for 4 seconds", and the memory.
# Claude's older answers have their reasoning and their artifacts between tags.
_CLAUDE_THOUGHT = re.compile(r"<antThinking>((?:(?!<antThinking>).)*?)</antThinking>\s*", re.DOTALL)
_CLAUDE_MARK = re.compile(
    r"<antArtifact\b[^<>]*>\n?|</antArtifact>"
    r"|```\s*This block is not supported on your current device[^`]*```"
)


def exported_messages(row: dict[str, Any], notes: Counter[str]) -> list[Message] | None:
    """Return the messages of an exported conversation up to its last answer, or None for another row."""
    if isinstance(nodes := from_string(row.get("mapping")), dict) and _all_have(nodes.values(), "message"):
        read = _chatgpt_messages(nodes, row.get("current_node"), notes)
    elif isinstance(said := from_string(row.get("chat_messages")), list) and _all_have(said, "sender"):
        read = _claude_messages(said, row.get("current_leaf_message_uuid"), notes)
    else:
        return None
    messages, reason = [], "no_answer"
    try:
        for message in read:
            messages.append(message)
    except _NotText:
        reason = "non_text_content"
    except (AttributeError, KeyError, TypeError):  # A field is missing, or is of another type.
        raise UnusableChat("malformed_turn") from None
    while messages and (messages[-1]["role"] != "assistant" or messages[-1].get("channel") == "analysis"):
        messages.pop()
        notes["turns_left_out"] += 1
    if not messages:
        raise UnusableChat(reason)
    if reason == "non_text_content":
        notes["chats_cut_at_attachment"] += 1
    return messages


class _NotText(Exception):
    """A picture, a recording or a file whose text the export lacks."""


def _all_have(entries: Any, key: str) -> bool:
    """Tell whether these are objects with this key. The root of a tree may lack it."""
    return all(isinstance(entry, dict) and (key in entry or "children" in entry) for entry in entries)


def _branch(nodes: dict[Any, Any], parent_field: str, leaf: Any) -> list[Any]:
    """Return the nodes from the root to `leaf`, or else to the last node that has no reply."""
    if leaf not in nodes:
        parents = {node.get(parent_field) for node in nodes.values()}
        leaf = next((name for name in reversed(nodes) if name not in parents), None)
    path: dict[Any, Any] = {}
    while leaf in nodes:
        if leaf in path:
            raise UnusableChat("malformed_turn")
        path[leaf] = nodes[leaf]
        leaf = nodes[leaf].get(parent_field)
    return list(reversed(path.values()))


def _chatgpt_messages(nodes: dict[str, Any], leaf: Any, notes: Counter[str]) -> Iterator[Message]:
    kept = [node["message"] for node in _branch(nodes, "parent", leaf) if node.get("message")]
    notes["other_branch"] += sum(bool(node.get("message")) for node in nodes.values()) - len(kept)
    was_called = False
    for message in kept:
        role, content, about = message["author"]["role"], message["content"], message.get("metadata") or {}
        kind, recipient = content.get("content_type", "text"), message.get("recipient") or "all"
        is_call = role == "assistant" and recipient != "all"
        is_hidden = about.get("is_visually_hidden_from_conversation") and not is_call and role != "tool"
        if about.get("is_user_system_message") or kind == "user_editable_context":
            own = about.get("user_context_message_data") or {}
            parts = (own.get("about_user_message"), own.get("about_model_message"))
            if instructions := "\n\n".join(filter(None, parts)) or content.get("user_instructions"):
                yield {"role": "system", "content": instructions}
        elif is_hidden or kind in _CHATGPT_UNSAID or (role == "tool" and not was_called):
            notes["turns_left_out"] += 1
        elif kind == "thoughts":
            thoughts = (thought.get("content") for thought in content["thoughts"])
            yield {"role": role, "channel": "analysis", "content": "\n\n".join(filter(None, thoughts))}
        elif about.get("attachments") or (role != "tool" and kind not in _CHATGPT_TEXTS):
            raise _NotText
        elif (text := _chatgpt_text(content, role)).strip() or is_call or role == "tool":
            was_called = is_call or role == "tool"
            ending = (about.get("finish_details") or {}).get("type")
            status = message.get("status") or "finished_successfully"
            is_whole = ending not in ("interrupted", "max_tokens") and status == "finished_successfully"
            marks = {"weight": message.get("weight"), "train": is_whole, "recipient": recipient}
            yield {"role": role, "content": text, "channel": message.get("channel") or "final", **marks}


def _chatgpt_text(content: dict[str, Any], role: str) -> str:
    """Join a message's parts. What was said aloud comes as a recording, and as a part with its words."""
    parts = content.get("parts") or [content.get("text") or content.get("result") or ""]
    texts = [part if isinstance(part, str) else part.get("text") for part in parts if part]
    kinds = [part.get("content_type", "") for part in parts if isinstance(part, dict)]
    if any("audio" not in kind for kind in kinds) or (kinds and not any(texts)):
        raise _NotText
    text = "\n".join(filter(None, texts))
    return text if role == "user" else _CHATGPT_MARK.sub(_shown_words, text)


def _shown_words(mark: re.Match[str]) -> str:
    """Return what a mark adds to its sentence: a name or a link's words, and nothing for a citation."""
    kind, *values = (mark[2] or "").split("\ue202")
    if not values or not kind.endswith(("entity", "url", "link_title")):
        return ""
    named = as_list(from_string(values[0]))  # An entity is its kind, its name and a description.
    return mark[1] + "".join(map(str, named[:2][-1:]))


def _claude_messages(said: list[Any], leaf: Any, notes: Counter[str]) -> Iterator[Message]:
    nodes = {message.get("uuid"): message for message in said}
    # Older exports name no parents, and have one branch.
    if any(parent and parent in nodes for parent in (each.get("parent_message_uuid") for each in said)):
        said = _branch(nodes, "parent_message_uuid", leaf)
        notes["other_branch"] += len(nodes) - len(said)
    for message in said:
        blocks = message.get("content") or [{"type": "text", "text": message.get("text") or ""}]
        if message["sender"] == "assistant":
            is_whole = message.get("stop_reason") not in ("user_canceled", "max_tokens", "error")
            yield from (each | {"train": is_whole} for each in _claude_answer(blocks))
            continue
        pasted = message.get("attachments") or []
        names = {each.get("file_name") for each in pasted}
        texts = [each.get("extracted_content") for each in pasted] + [block.get("text") for block in blocks]
        if None in texts or any(file.get("file_name") not in names for file in message.get("files") or []):
            raise _NotText
        yield {"role": message["sender"], "content": "\n\n".join(filter(None, texts))}


def _claude_answer(blocks: list[Any]) -> Iterator[Message]:
    """Split an answer at the results of its calls, which the export keeps in the same message."""
    parts: list[Message] = []
    for block in blocks:
        if (kind := block["type"]) == "tool_result":
            if parts:
                yield {"role": "assistant", "content": parts}
            yield {"role": "tool", "name": block.get("name"), "content": _claude_result(block.get("content"))}
            parts = []
        elif kind == "tool_use":
            parts.append({"type": kind, "name": block["name"], "input": block.get("input")})
        elif kind == "thinking":
            parts += [{"type": kind, "text": block["thinking"]}] if block.get("thinking") else []
        elif kind == "text":
            pieces = _CLAUDE_THOUGHT.split(_CLAUDE_MARK.sub("", block["text"]))
            parts += [{"type": "thinking" if at % 2 else kind, "text": p} for at, p in enumerate(pieces) if p]
        elif kind not in ("token_budget", "flag"):
            raise _NotText
    if parts:
        yield {"role": "assistant", "content": parts}


def _claude_result(content: Any) -> str:
    parts = as_list(content or [])
    if any(isinstance(part, dict) and part.get("type") == "image" for part in parts):
        raise _NotText
    return "\n\n".join(part if isinstance(part, str) else part.get("text") or as_json(part) for part in parts)
