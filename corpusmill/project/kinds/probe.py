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
    tokenizer: Location
    source: Name
    scored_bytes: Annotated[Count, Field(le=10**8)] = 100_000
    seeds: Annotated[Count, Field(ge=2, le=100)] = 4
    steps: Annotated[Count, Field(le=10**6)] = 800
    batch_size: Annotated[Count, Field(le=1024)] = 16
    context: Annotated[Count, Field(le=4096)] = 64
    width: Annotated[Count, Field(le=2048), AfterValidator(_whole_heads)] = 64
    layers: Annotated[Count, Field(le=24)] = 2
    learning_rate: Fraction = 0.005
