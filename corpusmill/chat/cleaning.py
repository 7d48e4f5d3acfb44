"""Prepare chats for a template: decide which answers are targets, and which chats are unusable.

Every chat goes through `choose_targets`, so that works on Arrow tables, which is fast but less plain to read.
The rarer steps (a default system prompt, the sides of a preference pair) take one `Chat` at a time.
"""

import json
import re
from collections import Counter
from typing import cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from corpusmill.chat.chat import (
    RENDERED_START,
    Chat,
    UnusableChat,
    answer_indices,
    has_role,
    seen_in_chat,
    split_system,
    turn_offsets,
)
from corpusmill.chat.layouts import read_chat
from corpusmill.core.arrays import Flags, Ids, as_text_array, to_arrow, to_booleans, to_flags, to_numpy
from corpusmill.core.documents import CHAT, TURNS, Turn

# These read a document that is a chat already rendered, in ChatML or `tags`.
_OPENING = re.compile(r"\s*(?:<s>|<bos>|<\|(?:bos|endoftext|begin_of_text|startoftext)\|>)?\s*")
_CLOSING = re.compile(r"\s*(?:</s>|<eos>|<\|(?:eos|endoftext|end_of_text)\|>)?\s*")
_ANY_HEADER = r"<\|(?!(?:im_)?end\|)[\w -]+\|>"
# A header, whose group is the role, and the marker that ends a turn.
_FORMATS = (
    (re.compile(r"<\|im_start\|> ?(\w+) ?\r?\n"), "<|im_end|>"),
    (re.compile(r"<\|(system|developer|user|assistant|tool)\|>", re.IGNORECASE), "<|end|>"),
)
_NOT_SPEECH = r"(?s)" + "|".join(
    [*(f"<{tag}>.*?</{tag}>" for tag in ("think", "tools", "tool_call", "tool_response")), "```.*?```"]
)


def chats_in(documents: pa.Table) -> tuple[pa.Table, dict[int, str]]:
    """Return the documents' `turns` and `chat`, and why some have no turns. Rendered chats are parsed."""
    turns, reasons = documents["turns"], {}
    if turns.null_count:
        is_text = to_flags(turns.is_null())
        reasons = dict.fromkeys(np.flatnonzero(is_text).tolist(), "not_a_chat")
        parsed = {}
        for row in np.flatnonzero(is_text & to_flags(pc.match_substring(documents["text"], "<|"))).tolist():
            try:
                parsed[row] = parse_rendered(documents["text"][row].as_py())
                del reasons[row]
            except UnusableChat as unusable:
                reasons[row] = unusable.reason
        if parsed:
            turns = pa.array([parsed.get(row, own) for row, own in enumerate(turns.to_pylist())], TURNS)
    cells = documents[CHAT] if CHAT in documents.column_names else pa.nulls(len(documents))
    return pa.Table.from_arrays([turns, cells.cast(pa.large_string())], ["turns", CHAT]), reasons


def parse_rendered(text: str) -> list[Turn]:
    """Parse `<|user|>Hi<|end|><|assistant|>Hello<|end|>` into two turns, or raise `UnusableChat`."""
    for header, end in _FORMATS:
        opening, *parts = header.split(text)
        if not parts or not _OPENING.fullmatch(opening):
            continue
        messages = []
        for role, body in zip(parts[::2], parts[1::2], strict=True):
            # The turn ends at the last end marker, so that an answer may mention one.
            content, found, closing = body.rpartition(end)
            if not found or not _CLOSING.fullmatch(closing):
                raise UnusableChat("unclosed_turn")
            # A turn under a header that isn't known must not become part of the answer before it.
            if re.search(rf"{re.escape(end)}\s*{_ANY_HEADER}", content):
                raise UnusableChat("unknown_role")
            messages.append({"role": role, "content": content})
        chat = read_chat(messages)
        return chat.turns if chat else []
    raise UnusableChat("not_a_chat")


def spoken_texts(documents: pa.Table) -> pa.Array:
    """Return each document's text, and for a chat only what its user and its assistant say to each other."""
    texts = as_text_array(documents["text"])
    is_chat = to_flags(documents["turns"].is_valid()) | to_flags(
        pc.match_substring_regex(texts, RENDERED_START)
    )
    if not is_chat.any():
        return texts
    chats = chats_in(documents.filter(to_booleans(is_chat)))[0]["turns"].to_pylist()
    said = [
        [turn["content"] for turn in turns or () if turn["role"] in ("user", "assistant")] for turns in chats
    ]
    spoken = pc.replace_substring_regex(as_text_array(["\n".join(parts) for parts in said]), _NOT_SPEECH, " ")
    has_words = to_flags(pc.match_substring_regex(spoken, r"\S"))  # without any, the whole text decides
    is_chat[is_chat] = has_words
    return pc.replace_with_mask(texts, to_booleans(is_chat), spoken.filter(to_booleans(has_words)))


def rows_marked_bad(chats: pa.Table) -> list[int]:
    """Find the rows whose label is false, which a source keeps for a KTO set alone."""
    found = pc.indices_nonzero(pc.match_substring_regex(chats[CHAT].combine_chunks(), '"label": ?false'))
    return [row for row in found.to_pylist() if json.loads(chats[CHAT][row].as_py()).get("label") is False]


def choose_targets(chats: pa.Table) -> tuple[pa.Table, dict[int, str], Counter[str]]:
    """Keep as targets only the answers that have text and a prompt with text.

    Return the chats, why some of them have nothing left to train on, and counts for the metrics.
    """
    lists = chats["turns"].combine_chunks()
    turns, offsets = lists.flatten(), turn_offsets(lists)
    owners = np.repeat(np.arange(len(lists)), np.diff(offsets))
    contents = turns.field("content")
    is_empty = to_flags(pc.utf8_is_space(contents)) | (to_numpy(pc.binary_length(contents)) == 0)
    is_user, is_assistant = has_role(turns, "user"), has_role(turns, "assistant")
    is_answer = to_flags(turns.field("train")) & ~is_empty

    def latest(found: Flags) -> Ids:
        """Give each turn the index of the latest such turn in its chat, or else the index before the chat."""
        anywhere = np.maximum.accumulate(np.where(found, np.arange(len(turns)), -1))
        return np.asarray(np.maximum(anywhere, offsets[owners] - 1))

    def chats_without(found: Flags) -> list[int]:
        return list(np.flatnonzero(np.bincount(owners[found], minlength=len(lists)) == 0).tolist())

    # An answer to an empty question would teach the model to speak unasked. So answers are no targets from
    # an empty question up to the next prompt, which is a real question or a tool's result. An empty
    # question does no harm if a prompt is still waiting for its answer.
    latest_prompt = latest((is_user & ~is_empty) | has_role(turns, "tool"))
    is_empty_prompt = is_user & is_empty & (latest_prompt <= latest(is_assistant))
    is_target = is_answer & (latest(is_empty_prompt) <= latest_prompt)

    follows_question = seen_in_chat(is_user & ~is_empty, offsets)
    reasons = dict.fromkeys(chats_without(is_target & follows_question), "no_prompt")
    reasons |= dict.fromkeys(chats_without(is_answer), "no_answer")
    stays = ~np.isin(owners, list(reasons))
    counts = Counter(
        empty_turns=int((stays & is_empty & (is_user | is_assistant)).sum()),
        answers_without_prompt=int((stays & is_answer & ~is_target).sum()),
    )
    return with_targets(chats, is_target), reasons, counts


def with_targets(chats: pa.Table, is_target: Flags) -> pa.Table:
    """Replace `train`, given one boolean for each turn of all the chats."""
    lists = chats["turns"].combine_chunks()
    turns = lists.flatten()
    fields = [turns.field("role"), turns.field("content"), to_booleans(is_target)]
    changed = pa.StructArray.from_arrays(fields, fields=list(TURNS.value_type))
    offsets = to_arrow(turn_offsets(lists).astype(np.int32))
    return chats.set_column(0, "turns", pa.ListArray.from_arrays(offsets, changed, TURNS))


def with_default_system(chat: Chat, prompt: str) -> Chat:
    """Give a chat this system prompt, unless it has one. The definitions of tools don't count as one."""
    first = (chat.get("messages") or chat["turns"])[0]
    has_own = first["role"] == "system" and str(first["content"]).strip()
    if has_own or chat.get("template_args", {}).get("custom_instructions"):
        return chat
    system, rest = split_system(chat["turns"])
    tools = system["content"].strip() if system else ""
    changed = chat.copy()
    content = f"{prompt}\n\n{tools}" if tools else prompt
    changed["turns"] = [{"role": "system", "content": content, "train": False}, *rest]
    if "messages" in chat:
        changed["messages"] = [{"role": "system", "content": prompt}, *split_system(chat["messages"])[1]]
    return changed


def through_answer(chat: Chat, count: int) -> Chat:
    """Cut a chat off after its first `count` assistant turns."""
    cut = chat.copy()
    cut["turns"] = chat["turns"][: answer_indices(chat["turns"])[count - 1] + 1]
    if "messages" in chat:
        cut["messages"] = chat["messages"][: answer_indices(chat["messages"])[count - 1] + 1]
    return cut


def preference_pair(chat: Chat) -> list[Chat]:
    """Return the two examples of a DPO pair: the chat with its chosen answer, and with its rejected one."""
    if "rejected" not in chat or "label" in chat:
        raise UnusableChat("no_rejected_answer")
    sides = [_side(chat, chat.get("chosen", chat)), _side(chat, chat["rejected"])]
    chosen, rejected = ([(turn["role"], turn["content"]) for turn in side["turns"]] for side in sides)
    if chosen == rejected:
        raise UnusableChat("equal_answers")
    shortest = min(len(chosen), len(rejected))
    shared = next((index for index in range(shortest) if chosen[index] != rejected[index]), shortest)
    if shared == shortest:  # one has only more turns than the other
        raise UnusableChat("no_answer")
    # Where the two part, the assistant must speak, and what the user says must all come before.
    later_roles = [[role for role, _ in turns[shared:]] for turns in (chosen, rejected)]
    if any(roles[0] != "assistant" or "user" in roles for roles in later_roles):
        raise UnusableChat("different_prompts")
    return [_judged(side, roles.count("assistant")) for side, roles in zip(sides, later_roles, strict=True)]


def labelled_examples(chat: Chat) -> list[Chat]:
    """Return the examples for a KTO set, each with its `label`: one chat, or the two of a pair."""
    if "label" in chat:
        side = _side(chat, chat if chat["label"] else chat["rejected"])
        return [_judged(side, chat.get("completion", 1)) | {"label": chat["label"]}]
    if "rejected" not in chat:
        raise UnusableChat("no_label")
    chosen, rejected = preference_pair(chat)
    return [chosen | {"label": True}, rejected | {"label": False}]


def _side(chat: Chat, side: Chat) -> Chat:
    """Make a whole chat of one side, with the tools and arguments that both sides share."""
    shared = {key: chat.get(key) for key in ("tools", "template_args") if key in chat}
    own = {key: side.get(key) for key in ("turns", "messages", "unstructured", "tagged") if key in side}
    return cast(Chat, shared | own)


def _judged(side: Chat, count: int) -> Chat:
    """Make the last `count` assistant turns the only targets, and drop whatever follows them."""
    answers = answer_indices(side["turns"])
    if not answers or any(not side["turns"][index]["content"].strip() for index in answers[-count:]):
        raise UnusableChat("no_answer")
    if not side["turns"][answers[-1]]["train"]:  # its own mark says that it is not to be learned
        raise UnusableChat("no_answer")
    side, first = through_answer(side, len(answers)), answers[-count]
    side["turns"] = [
        turn | {"train": index >= first and turn["role"] == "assistant"}
        for index, turn in enumerate(side["turns"])
    ]
    return side
