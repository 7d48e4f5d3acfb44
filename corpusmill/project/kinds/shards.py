"""`shards`: token files for existing trainers."""

from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import Field

from corpusmill.project.kinds.base import Entry, Kind, Product, Stage
from corpusmill.project.kinds.chats import lacks_markers
from corpusmill.project.kinds.tokenizer import lacks_end_token, trained_here
from corpusmill.project.settings.base import OUR_TOKENIZER, Amount, Count, Location, Name

# As corpora/shard_formats says, which is too slow to import for a check of params.yaml.
_UINT16_FORMATS, _UINT16_IDS = ("nanogpt", "llmc"), 1 << 16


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
    """The text to encode."""
    tokenizer: Location = OUR_TOKENIZER
    """A [tokenizer](#tokenizers)."""
    format: Literal["nanogpt", "llmc", "megatron", "nanochat"] = "nanogpt"
    """The [layout](artifacts.md#shards) of the files."""
    validation_tokens: Amount = 0
    """The budget of the validation part, which takes the source's first documents. With 0, that part is the
    `held_out` text, if there is any."""
    train_tokens: Count | None = None
    """The budget of the train part."""
    shard_tokens: Annotated[Count, Field(lt=2**31)] = 10**8
    """The tokens in each file of `llmc`, and roughly of `nanochat`."""
    prefix: Name | None = None
    """Starts the names of `llmc` files. modded-nanogpt needs `fineweb`."""
    template: Literal["chatml", "tags", "tokenizer"] | None = None
    """Write chats with their roles, in this [chat template](chat-formats.md#templates)."""

    def problems(self, entry: Entry) -> Iterator[str]:
        yield from lacks_end_token(entry, self.tokenizer)
        key, trained = entry.key, trained_here(entry, self.tokenizer)
        if trained and self.format in _UINT16_FORMATS and trained.most_entries > _UINT16_IDS:
            yield (
                f"{key}.format is {self.format}, whose ids end at 65535, but tokenizer.vocab_size "
                f"is {trained.vocab_size}. Use megatron, or a smaller tokenizer."
            )
        if self.template:
            yield from lacks_markers(entry, self.tokenizer, self.template)
        if self.prefix and self.format != "llmc":
            yield f"{key}.prefix is for the file names of llmc, but the format is {self.format}. Remove it."
        if self.format == "nanochat" and self.template:
            yield f"{key}.template needs token ids for its markers, but nanochat reads text. Remove it."
        if self.format == "nanochat" and not (self.validation_tokens or entry.params.held_out):
            yield (
                f"{key}.format is nanochat, which validates on the last file. "
                f"Set {key}.validation_tokens, or add a `held_out` section."
            )
