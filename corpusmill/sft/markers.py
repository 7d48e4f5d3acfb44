"""A tokenizer for whole rendered chats, in which only the template can write a marker.

Each marker gets a secret alias. The template writes aliases, and the chat is encoded in one call. So
the ids are the tokenizer's own, with whatever it does around a marker (a dummy prefix, stripped spaces),
while a marker typed in a turn is ordinary text. No output depends on the secret.
"""

import hashlib
import re
import secrets
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from corpusmill.core.errors import CorpusmillError
from corpusmill.tokens.tokenizer import Tokenizer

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
        from corpusmill.tokens import huggingface

        return huggingface.with_aliases(tokenizer.definition, SECRET.encode(), _LOOKS_LIKE_MARKER.fullmatch)
    if tokenizer.kind == "sentencepiece":
        from corpusmill.tokens import sentence_piece

        return sentence_piece.with_aliases(tokenizer.definition, SECRET.encode())
    return tokenizer.definition, {}
