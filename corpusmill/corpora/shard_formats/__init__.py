"""The files that each trainer reads. A format is one record, made in a module of its own. Little-endian."""

from corpusmill.corpora.shard_formats import llmc, megatron, nanochat, nanogpt
from corpusmill.corpora.shard_formats.record import Layout, ShardFormat

__all__ = ["FORMATS", "Layout", "ShardFormat"]

FORMATS: dict[str, ShardFormat] = {
    "nanogpt": nanogpt.FORMAT,
    "llmc": llmc.FORMAT,
    "megatron": megatron.FORMAT,
    "nanochat": nanochat.FORMAT,
}
