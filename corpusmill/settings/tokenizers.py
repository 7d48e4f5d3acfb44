"""Declare the settings of `pretrained`, `tokenizer` and `vocab_bundle`."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, TypeAdapter, ValidationInfo, field_validator

from corpusmill.settings.base import (
    HUB_REPO,
    REQUIRED_MARKERS,
    USUAL_NAMES,
    Count,
    Kind,
    Product,
    Size,
    SourceNames,
    Stage,
    Whole,
)

SavedAs = Literal["huggingface", "vocab_and_merges", "bundle", "sentencepiece"]

TWO_PARTS = ("vocab.json", "merges.txt")
ACCEPTED = (
    "a Hugging Face folder or its tokenizer.json, a folder with vocab.json and merges.txt, a vocab bundle, "
    "or a SentencePiece .model file"
)

_USUAL_SIZE = 8192
_Size = Annotated[Whole, Field(le=2**20)]
# It is left out of dumps, which list what decides the bytes.
_Frozen = Annotated[bool, Field(exclude=True)]
_Clip = Annotated[float, Field(gt=0)]


class PretrainedSettings(Kind):
    """A published tokenizer."""

    STAGES = (Stage(name="pretrained", outs=("data/pretrained/{name}",)),)
    PRODUCT = Product(name="pretrained/{name}", reader="tokenizer", reported="settings")

    repo: str
    """A model on the Hub, as `OWNER/NAME`."""
    revision: str = "main"
    """A branch, a tag or a commit."""

    @field_validator("repo")
    @classmethod
    def _names_a_model(cls, repo: str) -> str:
        if not HUB_REPO.fullmatch(repo):
            raise ValueError(
                "a model is named OWNER/NAME, as on its page. For a folder, set a `tokenizer` to its path."
            )
        return repo

    @field_validator("revision")
    @classmethod
    def _names_a_revision(cls, revision: str) -> str:
        if not re.fullmatch(r"\S+", revision):
            raise ValueError("that is no commit, tag or branch. Name one, or remove it.")
        return revision


class TokenizerSettings(Kind):
    """The byte-level BPE that a project trains."""

    # stand_ins.py says what it reads.
    STAGES = (Stage(name="tokenizer", outs=("data/tokenizer",), trains=True, only_held_out=True),)
    PRODUCT = Product(
        name="tokenizer",
        reader="tokenizer",
        description="A byte-level BPE that AutoTokenizer loads",
        reported="files",
    )

    source: SourceNames
    """The text to train on. It may be a mix or a selection that
    [this tokenizer counts](mixing.md#a-tokenizer-for-the-mix)."""
    split: Literal["auto", "gpt2", "gpt4", "o200k"] = "auto"
    """How text is [cut into words](artifacts.md#tokenizer) before merging. `auto` is `gpt2`, or `o200k` for
    a script with many combining marks."""
    special_tokens: list[str] = ["<|pad|>", "<|bos|>", "<|eos|>", "<|unk|>", "<|im_start|>", "<|im_end|>"]
    """They get the first ids, and must include `<|unk|>`. Each mixes letters or digits with symbols, so that
    no text encodes to it."""
    vocab_size: int | Literal["auto"] = _USUAL_SIZE
    """From 256 plus the special tokens, to 1,048,576. `auto` is 8,192, or what the text can fill."""
    documents: Size | None = None
    """Train on this many of the source's first documents."""
    frozen: _Frozen = False
    """Set by [`corpusmill freeze tokenizer`](projects.md#freeze)."""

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
            is_led = info.data.get("split") in ("gpt4", "o200k") and re.fullmatch(r".[^\W\d_]+", token)
            if not is_mixed or is_led:
                raise ValueError(f"ordinary text could encode to {token!r}. Write it like `<|name|>`.")
        return tokens

    @field_validator("vocab_size", mode="before")
    @classmethod
    def _holds_bytes(cls, value: object, info: ValidationInfo) -> object:
        if value == "auto":
            return value
        size: int = TypeAdapter(_Size).validate_python(value, strict=True)  # A union would give two messages.
        least = 256 + len(info.data.get("special_tokens", []))
        if size < least:
            raise ValueError(f"the 256 bytes and the special tokens need {least}. Set it to {least} or more.")
        return size

    @property
    def most_entries(self) -> int:
        """The largest size of the vocabulary. With `auto`, a small text gives fewer entries."""
        return _USUAL_SIZE if self.vocab_size == "auto" else self.vocab_size

    def lacks_end_token(self, key: str, *, bos_will_do: bool = False) -> Iterator[str]:
        """Report that the section at `key` can't separate its documents with this tokenizer."""
        usable = USUAL_NAMES["eos"] + (USUAL_NAMES["bos"] if bos_will_do else ())
        if not set(usable) & set(self.special_tokens):
            yield (
                f"{key}.tokenizer needs an end-of-text token, but tokenizer.special_tokens has none. "
                "Add `<|eos|>`."
            )

    def lacks_markers(self, key: str, template: str) -> Iterator[str]:
        """Report that the section at `key` can't write its chat template with this tokenizer."""
        # The trained tokenizer's own template is whichever of the two it has the markers for.
        options = [REQUIRED_MARKERS[template]] if template in REQUIRED_MARKERS else REQUIRED_MARKERS.values()
        lacking = ([name for name in markers if name not in self.special_tokens] for markers in options)
        if missing := min(lacking, key=len):
            yield (
                f"{key}.template is {template}, but tokenizer.special_tokens lacks the markers "
                f"{', '.join(missing)}. Add them, or choose another template."
            )


class VocabBundleSettings(Kind):
    """The ASCII vocabulary with priors."""

    STAGES = (
        Stage(
            name="vocab_bundle",
            reads={"source": "source"},
            outs=("data/vocab_bundle",),
            trains=True,
            only_held_out=True,
        ),
    )
    PRODUCT = Product(
        name="vocab_bundle", reader="bundle", description="An ASCII vocabulary with token and pair priors"
    )

    source: SourceNames
    """The text to learn from."""
    vocab_size: Whole = 2000
    """From 61 to 8,192."""
    bpe_train_chars: Size | None = None
    """Learn the merges from this many folded characters."""
    final_token_budget: Size | None = None
    """Take the statistics from this many tokens."""
    max_examples: Size | None = None
    """The most documents that either of those passes reads, skipped ones included."""
    min_pair_count: Count = 5
    """A pair is valid from this count up."""
    token_prior_clip: _Clip = 3.0
    """Tokens with z-scores of minus and plus this get priors of 0 and 1."""
    pair_prior_clip: _Clip = 3.0
    """The same for pairs."""
    pair_prior_baseline: Literal["valid", "all"] = "valid"
    """What a pair's z-score is measured against: the valid pairs, or all cells."""
    frozen: _Frozen = False
    """Set by [`corpusmill freeze vocab_bundle`](projects.md#freeze)."""

    @field_validator("vocab_size")
    @classmethod
    def _fits(cls, size: int) -> int:
        if size < 61:
            raise ValueError("the fixed alphabet needs 61. Set it to 61 or more.")
        if size > 8192:
            raise ValueError("the pair arrays are dense. Set it to 8192 or less.")
        return size


def find_definition(path: Path) -> tuple[Path, SavedAs] | None:
    """Find the file that defines the tokenizer at a path, and its kind, or None for a folder that has none.

    A file is judged by its name, so the check of params.yaml can ask without loading a tokenizer's library.
    """
    folder = path.parent if path.name in ("tokenizer.json", *TWO_PARTS) and not path.is_dir() else path
    # A bundle's own tokenizer.json has its ids, but can't name its special tokens.
    if all((folder / name).is_file() for name in ("manifest.json", "vocab.json", "token_stats.npz")):
        return folder / "vocab.json", "bundle"
    candidates = [path / "tokenizer.json", *sorted(path.glob("*.model"))] if path.is_dir() else [path]
    for file in candidates:
        if file.is_file() and file.name not in TWO_PARTS:
            return file, "sentencepiece" if file.suffix.lower() == ".model" else "huggingface"
    if all((folder / name).is_file() for name in TWO_PARTS):
        return folder / "vocab.json", "vocab_and_merges"
    return None if path.is_dir() else (path, "huggingface")
