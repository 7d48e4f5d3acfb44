"""Documents that are already rendered chats, in ChatML or `tags`, back to turns."""

import re

from corpusmill.core.turns import Turn
from corpusmill.sources.chats import parse_chat
from corpusmill.sources.messages import UnusableChat

_BOS = r"(?:<s>|<bos>|<\|(?:bos|endoftext|begin_of_text|startoftext)\|>)?"
_EOS = r"(?:</s>|<eos>|<\|(?:eos|endoftext|end_of_text)\|>)?"
_OPENING = re.compile(rf"\s*{_BOS}\s*")
_CLOSING = re.compile(rf"\s*{_EOS}\s*")
_ANY_HEADER = r"<\|(?!(?:im_)?end\|)[\w -]+\|>"
# A header, whose group is the role, and the marker that ends a turn.
_FORMATS = (
    (re.compile(r"<\|im_start\|> ?(\w+) ?\r?\n"), "<|im_end|>"),
    (re.compile(r"<\|(system|developer|user|assistant|tool)\|>", re.IGNORECASE), "<|end|>"),
)


def parse_rendered(text: str) -> list[Turn]:
    """`<|user|>Hi<|end|><|assistant|>Hello<|end|>` -> two turns. Raises `UnusableChat`."""
    for header, end in _FORMATS:
        opening, *parts = header.split(text)
        if not parts or not _OPENING.fullmatch(opening):
            continue
        messages = []
        for role, body in zip(parts[::2], parts[1::2], strict=True):
            # The last end marker, so that an answer may mention one.
            content, found, closing = body.rpartition(end)
            if not found or not _CLOSING.fullmatch(closing):
                raise UnusableChat("unclosed_turn")
            # A turn under a header that isn't known must not become part of the answer before it.
            if re.search(rf"{re.escape(end)}\s*{_ANY_HEADER}", content):
                raise UnusableChat("unknown_role")
            messages.append({"role": role, "content": content})
        return parse_chat(messages) or []
    raise UnusableChat("not_a_chat")
