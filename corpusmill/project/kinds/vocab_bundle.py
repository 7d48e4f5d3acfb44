"""`vocab_bundle`: the ASCII vocabulary with priors."""

from typing import Annotated, Literal

from pydantic import Field, field_validator

from corpusmill.project.kinds.base import Kind, Product, Stage
from corpusmill.project.settings.base import Count, Name, Whole

Clip = Annotated[float, Field(gt=0)]


class VocabBundleSettings(Kind):
    STAGES = (
        Stage(name="vocab_bundle", reads={"source": "source"}, outs=("data/vocab_bundle",), trains=True),
    )
    PRODUCT = Product(
        name="vocab_bundle", reader="bundle", description="An ASCII vocabulary with token and pair priors"
    )

    source: Name
    """The text to learn from."""
    vocab_size: Whole = 2000
    """From 61, which is the fixed tokens and `a` to `z`, to 8,192."""
    bpe_train_chars: Count | None = None
    """Learn the merges from this many folded characters."""
    final_token_budget: Count | None = None
    """Take the statistics from this many tokens."""
    max_examples: Count | None = None
    """The most documents that either of those passes reads, skipped ones included."""
    min_pair_count: Count = 5
    """A pair is valid from this count up."""
    token_prior_clip: Clip = 3.0
    """Tokens with z-scores of minus and plus this get priors of 0 and 1."""
    pair_prior_clip: Clip = 3.0
    """The same for pairs."""
    pair_prior_baseline: Literal["valid", "all"] = "valid"
    """What a pair's z-score is measured against: the valid pairs, or all cells."""

    @field_validator("vocab_size")
    @classmethod
    def _fits(cls, size: int) -> int:
        if size < 61:
            raise ValueError("the fixed alphabet needs 61. Set it to 61 or more.")
        if size > 8192:
            raise ValueError("the pair arrays are dense. Set it to 8192 or less.")
        return size
