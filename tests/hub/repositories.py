"""Datasets for the stand-in."""

import io
import json
import random

import pyarrow as pa
import pyarrow.parquet as pq


def noise(count, *, size=100, seed=0):
    """Distinct texts that barely compress, so that a file's size is known."""
    generator = random.Random(seed)
    return [generator.randbytes(size // 2).hex() for _ in range(count)]


def parquet(columns, *, rows_per_group=1000, compression="none"):
    sink = io.BytesIO()
    pq.write_table(pa.table(columns), sink, row_group_size=rows_per_group, compression=compression)
    return sink.getvalue()


def card(configs):
    """A README.md for `{config: {split: pattern}}`."""
    listed = [
        {
            "config_name": name,
            "data_files": [{"split": split, "path": path} for split, path in splits.items()],
        }
        for name, splits in configs.items()
    ]
    return f"---\nconfigs: {json.dumps(listed)}\n---\n".encode()


def shards(pattern, columns, count, **options):
    """`columns` cut into `count` parquet files, named by `pattern.format(index)`."""
    table = pa.table(columns)
    step = -(-len(table) // count)
    return {
        pattern.format(index): parquet(table.slice(index * step, step), **options) for index in range(count)
    }


def publish_full_recipe(hub, *, openwebtext, fineweb, fineweb_sample, chats, files=4):
    """The datasets that recipes/full.yaml names, laid out as they are on the Hub."""

    def web(pattern, texts):
        columns = {"text": texts, "id": [f"<urn:{index}>" for index in range(len(texts))]}
        return shards(pattern, columns, files, compression="snappy")

    hub.publish(
        "Skylion007/openwebtext",
        {"README.md": card({"plain_text": {"train": "plain_text/train-*"}})}
        | web("plain_text/train-{:05d}.parquet", openwebtext),
    )
    hub.publish(
        "HuggingFaceFW/fineweb-edu",
        {"README.md": card({"default": {"train": "data/*/*"}, "sample-10BT": {"train": "sample/10BT/*"}})}
        | web("data/CC-MAIN-2013-20/train-{:05d}.parquet", fineweb)
        | web("sample/10BT/{:03d}_00000.parquet", fineweb_sample),
    )
    hub.publish(
        "HuggingFaceTB/smol-smoltalk",
        {"README.md": card({"default": {"train": "data/train-*", "test": "data/test-*"}})}
        | shards("data/train-{:05d}.parquet", {"messages": chats, "source": ["made"] * len(chats)}, files)
        | shards("data/test-{:05d}.parquet", {"messages": chats[:1], "source": ["made"]}, 1),
    )
