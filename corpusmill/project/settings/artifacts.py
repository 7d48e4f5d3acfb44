"""Settings of the tokenizers and the token corpora."""

import re
from typing import Annotated, Literal

from pydantic import Field, ValidationInfo, field_validator

from corpusmill.project.settings.base import (
    HUB_REPO,
    Amount,
    Count,
    Fraction,
    Location,
    Name,
    Section,
    Seed,
    Whole,
)

Clip = Annotated[float, Field(gt=0)]
Repeats = dict[Name, Annotated[Amount, Field(le=1000)]]


class PretrainedSettings(Section):
    repo: str
    revision: str = "main"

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


class TokenizerSettings(Section):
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


class VocabBundleSettings(Section):
    source: Name
    vocab_size: Whole = 2000
    bpe_train_chars: Count | None = None
    final_token_budget: Count | None = None
    max_examples: Count | None = None
    min_pair_count: Count = 5
    token_prior_clip: Clip = 3.0
    pair_prior_clip: Clip = 3.0
    pair_prior_baseline: Literal["valid", "all"] = "valid"

    @field_validator("vocab_size")
    @classmethod
    def _fits(cls, size: int) -> int:
        if size < 61:
            raise ValueError("the fixed alphabet needs 61. Set it to 61 or more.")
        if size > 8192:
            raise ValueError("the pair arrays are dense. Set it to 8192 or less.")
        return size


class WindowSettings(Section):
    source: Name
    tokenizer: Location
    seq_len: Annotated[Whole, Field(ge=2, le=2**20)] = 128
    max_test_overlap: Fraction | None = 0.5


class HoldoutSettings(Section):
    test_rows: Count
    train_rows: Count


class CorpusSettings(Section):
    rows: Count | None
    test_split: Location


class CommunicationSettings(Section):
    sources: Repeats
    tokenizer: Location
    min_chars: Amount = 40
    max_chars: Count | None = None

    @field_validator("sources")
    @classmethod
    def _uses_one(cls, sources: dict[str, int]) -> dict[str, int]:
        if not any(sources.values()):
            raise ValueError("the stream would be empty. Give one source a count of 1 or more.")
        return sources


class QualitySettings(Section):
    base: Location
    sources: Annotated[Repeats, Field(min_length=1)]
    tokenizer: Location
    shuffle: Literal["documents", "none", "tokens"] = "documents"
    seed: Seed = 42


class ShardSettings(Section):
    source: Name
    tokenizer: Location
    format: Literal["nanogpt", "llmc", "megatron"] = "nanogpt"
    validation_tokens: Amount = 0
    train_tokens: Count | None = None
    shard_tokens: Annotated[Count, Field(lt=2**31)] = 10**8
