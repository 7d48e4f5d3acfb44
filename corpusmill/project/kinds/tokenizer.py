"""`tokenizer`: the byte-level BPE that a project trains."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, TypeAdapter, ValidationInfo, field_validator

from corpusmill.core.markers import USUAL_NAMES
from corpusmill.project import layout
from corpusmill.project.kinds.base import Entry, Input, Kind, Product, Stage
from corpusmill.project.settings.base import Count, Name, Whole

_USUAL_SIZE = 8192
_SIZE: TypeAdapter[int] = TypeAdapter(Annotated[Whole, Field(le=2**20)])


class TokenizerSettings(Kind):
    STAGES = (Stage(name="tokenizer", reads={"source": "source"}, outs=("data/tokenizer",), trains=True),)
    PRODUCT = Product(
        name="tokenizer",
        reader="tokenizer",
        description="A byte-level BPE that AutoTokenizer loads",
        reported="files",
    )

    source: Name
    """The text to train on."""
    split: Literal["gpt2", "gpt4", "o200k"] = "gpt2"
    """How text is [cut into words](artifacts.md#tokenizer) before merging."""
    special_tokens: list[str] = ["<|pad|>", "<|bos|>", "<|eos|>", "<|unk|>", "<|im_start|>", "<|im_end|>"]
    """They get the ids 0, 1, 2 and so on, and must include `<|unk|>`. Each mixes letters or digits with
    symbols, so that no text encodes to it."""
    vocab_size: int | Literal["auto"] = _USUAL_SIZE
    """From 256 plus the special tokens, to 1,048,576. Too little text to fill it is an error. `auto` is
    8,192, or what the text can fill."""
    documents: Count | None = None
    """Train on this many of the source's first documents."""

    @field_validator("special_tokens")
    @classmethod
    def _are_markers(cls, tokens: list[str], info: ValidationInfo) -> list[str]:
        if len(set(tokens)) < len(tokens):
            raise ValueError("a token is there twice. Remove one.")
        if "<|unk|>" not in tokens:
            raise ValueError("the unknown token is missing. Add `<|unk|>`.")
        for token in tokens:
            # Pieces never join letters or digits to symbols, except that one symbol may lead a word in
            # the later splits.
            is_mixed = re.search(r"[^\W_]", token) and re.search(r"[^\w\s']", token)
            if not is_mixed or (info.data.get("split") != "gpt2" and re.fullmatch(r".[^\W\d_]+", token)):
                raise ValueError(f"ordinary text could encode to {token!r}. Write it like `<|name|>`.")
        return tokens

    @field_validator("vocab_size", mode="before")
    @classmethod
    def _holds_bytes(cls, value: object, info: ValidationInfo) -> object:
        if value == "auto":
            return value
        size = _SIZE.validate_python(value, strict=True)  # a union would give two messages
        least = 256 + len(info.data.get("special_tokens", []))
        if size < least:
            raise ValueError(f"the 256 bytes and the special tokens need {least}. Set it to {least} or more.")
        return size

    @property
    def most_entries(self) -> int:
        """`vocab_size`. With `auto`, a small text gives fewer."""
        return _USUAL_SIZE if self.vocab_size == "auto" else self.vocab_size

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
