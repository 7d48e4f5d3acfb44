"""`shards`: token files for existing trainers."""

from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import Field

from corpusmill.project.kinds.base import Entry, Kind, Product, Stage
from corpusmill.project.kinds.tokenizer import lacks_end_token, trained_here
from corpusmill.project.settings.base import OUR_TOKENIZER, Amount, Count, Location, Name

_UINT16_IDS = 1 << 16


class ShardSettings(Kind):
    STAGES = (
        Stage(
            name="shards",
            reads={"source": "source", "tokenizer": "tokenizer"},
            outs=("data/shards/{name}", "data/origins/shards/{name}.parquet"),
            trains=True,
        ),
    )
    PRODUCT = Product(
        name="shards/{name}",
        reader="shards",
        description="Token files for existing trainers, a folder for each entry",
        reported="settings",
    )

    source: Name
    tokenizer: Location = OUR_TOKENIZER
    format: Literal["nanogpt", "llmc", "megatron"] = "nanogpt"
    validation_tokens: Amount = 0
    train_tokens: Count | None = None
    shard_tokens: Annotated[Count, Field(lt=2**31)] = 10**8

    def problems(self, entry: Entry) -> Iterator[str]:
        yield from lacks_end_token(entry, self.tokenizer)
        trained = trained_here(entry, self.tokenizer)
        if trained and self.format != "megatron" and trained.vocab_size > _UINT16_IDS:
            yield (
                f"{entry.key}.format is {self.format}, whose ids end at 65535, but tokenizer.vocab_size "
                f"is {trained.vocab_size}. Use megatron, or a smaller tokenizer."
            )
