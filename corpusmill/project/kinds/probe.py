"""`probe`: tiny training runs that score an artifact."""

from typing import Annotated

from pydantic import AfterValidator, Field

from corpusmill.project.kinds.base import Kind, Product, Stage
from corpusmill.project.settings.base import Count, Fraction, Location, Name


def _whole_heads(width: int) -> int:
    if width % 16:
        raise ValueError("each attention head is 16 wide. Set it to a multiple of 16.")
    return width


class ProbeSettings(Kind):
    STAGES = (
        Stage(
            name="probe",
            reads={"artifact": "artifact", "tokenizer": "tokenizer", "source": "source"},
            plots={"metrics/probe_{name}_loss.csv": {"x": "tokens", "y": "training_bits_per_byte"}},
        ),
    )
    PRODUCT = Product(name="probe/{name}", reader="metrics")

    artifact: Location
    """Windows (`.npz`), a stream (`.pt`), `data/sft` or `data/shards/NAME`. Of a folder, the train part is
    used."""
    tokenizer: Location
    """The one that made the artifact. Its hash is checked; for a file of your own, only the range of the ids
    is."""
    source: Name
    """The source whose first documents are scored."""
    scored_bytes: Annotated[Count, Field(le=10**8)] = 100_000
    """How much text to score. A source with less is an error."""
    seeds: Annotated[Count, Field(ge=2, le=100)] = 4
    """How many models to train."""
    steps: Annotated[Count, Field(le=10**6)] = 800
    """The updates of each model."""
    batch_size: Annotated[Count, Field(le=1024)] = 16
    """The rows in a step."""
    context: Annotated[Count, Field(le=4096)] = 64
    """The tokens in a row."""
    width: Annotated[Count, Field(le=2048), AfterValidator(_whole_heads)] = 64
    """The model's width, a multiple of 16."""
    layers: Annotated[Count, Field(le=24)] = 2
    """The model's depth."""
    learning_rate: Fraction = 0.005
    """AdamW's rate. It warms up over 5% of the steps, and then falls linearly to zero."""
