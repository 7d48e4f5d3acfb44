"""The same documents give the same snapshot in every format, compression and dialect, at any length."""

import csv
import json
import random
from functools import partial

import pyarrow.parquet as pq
import pytest
from pyarrow import feather

from tests.readers.crawling import record
from tests.readers.reading import column, jsonl, snapshot_of
from tests.readers.test_rows import PACKERS, saved, table, write_stream

pytestmark = pytest.mark.usefixtures("in_project")

WORDS = ["a", "text", "007", "NA", "null", "é", "語", "😀", " ", *"\"',;|\t\n\\{}[]", '""', '\\"', "\u2028"]


def by_columns(rows):
    return {name: [row[name] for row in rows] for name in rows[0]}


def spark(rows):
    cells = (row["text"].replace("\\", "\\\\").replace('"', '\\"') for row in rows)
    return "id,text\n" + "".join(f'0,"{cell}"\n' for cell in cells)


# Each name, how it is written, and the settings that it needs.
LAYOUTS = [
    ("a.jsonl", jsonl, {}),
    ("a.jsonl-00000-of-00001", lambda rows: "".join(json.dumps(row) + "\n\n" for row in rows), {}),
    ("a.json", json.dumps, {}),
    ("a.json", partial(json.dumps, indent=1, ensure_ascii=False), {}),
    ("a.json", lambda rows: "\n".join(json.dumps(row, indent=1) for row in rows), {}),
    ("a.json", lambda rows: json.dumps([row["text"] for row in rows]), {}),
    ("a.json", lambda rows: json.dumps({"version": 1, "data": rows}, indent=1), {}),
    ("a.json", lambda rows: json.dumps({"train": rows, "test": rows}), {"split": "train"}),
    ("a.json", lambda rows: json.dumps(by_columns(rows)), {}),
    ("a.json", lambda rows: json.dumps(dict(enumerate(rows))), {}),
    ("a.json", lambda rows: json.dumps({"columns": [*rows[0]], "data": [[*r.values()] for r in rows]}), {}),
    *(("a.csv", partial(table, delimiter=mark), {}) for mark in ",;|"),
    ("a.csv", lambda rows: table([{"text": row["text"]} for row in rows]), {}),
    ("a.csv", lambda rows: table(rows).partition("\n")[2], {"header": ["id", "text"]}),
    ("a.csv", partial(table, delimiter="^"), {"delimiter": "^"}),
    ("a.csv", spark, {"quoting": "backslash"}),
    ("a.tsv", partial(table, delimiter="\t", quoting=csv.QUOTE_ALL), {}),
    ("a.tsv", partial(table, delimiter="\t"), {"quoting": "double"}),
    ("a.txt", lambda rows: "\n<end>\n".join(row["text"] for row in rows), {"separator": "<end>"}),
    ("a.parquet", partial(saved, pq.write_table, row_group_size=7), {}),
    ("a.feather", partial(saved, feather.write_feather), {}),
    ("a.arrow", partial(saved, write_stream), {}),
    (
        "a.wet",
        lambda rows: b"".join(record(r["text"].encode(), "conversion", "text/plain") for r in rows),
        {},
    ),
]
PACKINGS = {"": bytes} | {f".{suffix}": pack for suffix, pack in PACKERS.items()}


@pytest.mark.parametrize(
    ("count", "packing"), [(1, ""), (2, ""), (250, ""), (1, ".xz"), (2, ".bz2"), (2, ".zst"), (250, ".gz")]
)
def test_the_same_documents(count, packing):
    chance = random.Random(f"{count}{packing}")
    for name, save, settings in LAYOUTS:
        texts = [f"{chance.choice('x{[')}{''.join(chance.choices(WORDS, k=20))} end." for _ in range(count)]
        texts[0] = f"First {texts[0]}"  # a text file that starts with `{"` is warned of
        content = save([{"id": number, "text": text} for number, text in enumerate(texts)])
        if isinstance(content, str):
            content = content.replace("\n", chance.choice(["\n", "\r\n", "\r"]))
            content = content.encode(chance.choice(["utf-8", "utf-8", "utf-8-sig", "utf-16", "utf-32"]))
        snapshot = snapshot_of(name + packing, PACKINGS[packing](content), secrets="keep", **settings)
        assert (column(snapshot), snapshot.manifest["read"]) == (texts, count), (name, settings)
