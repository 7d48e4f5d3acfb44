"""`tokenizer`: the byte-level BPE that a project trains."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

from pydantic import Field, ValidationInfo, field_validator

from corpusmill.core.markers import USUAL_NAMES
from corpusmill.project import layout
from corpusmill.project.kinds.base import Entry, Input, Kind, Product, Stage
from corpusmill.project.settings.base import Count, Name, Whole


class TokenizerSettings(Kind):
    STAGES = (Stage(name="tokenizer", reads={"source": "source"}, outs=("data/tokenizer",), trains=True),)
    PRODUCT = Product(
        name="tokenizer",
        reader="tokenizer",
        description="A byte-level BPE that AutoTokenizer loads",
        reported="files",
    )

    source: Name
    special_tokens: list[str] = ["<|pad|>", "<|bos|>", "<|eos|>", "<|unk|>", "<|im_start|>", "<|im_end|>"]
    vocab_size: Annotated[Whole, Field(le=2**20)] = 8192
    documents: Count | None = None

    @field_validator("special_tokens")
    @classmethod
    def _are_markers(cls, tokens: list[str]) -> list[str]:
        if len(set(tokens)) < len(tokens):
            raise ValueError("a token is there twice. Remove one.")
        if "<|unk|>" not in tokens:
            raise ValueError("the unknown token is missing. Add `<|unk|>`.")
        for token in tokens:
            # Pieces never join letters or digits to symbols, so no text can encode to such a token.
            if not (re.search(r"[^\W_]", token) and re.search(r"[^\w\s']", token)):
                raise ValueError(f"ordinary text could encode to {token!r}. Write it like `<|name|>`.")
        return tokens

    @field_validator("vocab_size")
    @classmethod
    def _holds_bytes(cls, size: int, info: ValidationInfo) -> int:
        least = 256 + len(info.data.get("special_tokens", []))
        if size < least:
            raise ValueError(f"the 256 bytes and the special tokens need {least}. Set it to {least} or more.")
        return size

    def inputs(self, entry: Entry, stage: Stage) -> Iterator[Input]:
        yield from super().inputs(entry, stage)
        if "gpt2" in entry.params.pretrained:  # the metrics compare with it
            yield Input("pretrained.gpt2", layout.pretrained_path("gpt2").as_posix(), "artifact")


def trained_here(entry: Entry, path: str) -> TokenizerSettings | None:
    """The settings of the tokenizer at `path`, if this project trains it."""
    return entry.params.tokenizer if Path(path).is_relative_to(layout.TOKENIZER) else None


def lacks_end_token(entry: Entry, path: str, *, bos_will_do: bool = False) -> Iterator[str]:
    usable = USUAL_NAMES["eos"] + (USUAL_NAMES["bos"] if bos_will_do else ())
    if (trained := trained_here(entry, path)) and not set(usable) & set(trained.special_tokens):
        yield (
            f"{entry.key}.tokenizer needs an end-of-text token, but tokenizer.special_tokens has none. "
            "Add `<|eos|>`."
        )
