"""One billion tokens from compressed files through cleaning and a mix to shards and `verify`, under DVC."""

import os
import shutil
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import orjson
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.harness import ROOT, agree, measure, report, total
from benchmarks.inputs import GPT2, Inputs
from benchmarks.steps import bare_project, report_fact
from corpusmill.core.files import atomic_folder, read_json
from corpusmill.core.memo_store import FOLDER
from corpusmill.core.parallel import thread_map
from corpusmill.settings.params import load_params

TOKENS = 1_000_000_000
MEGABYTES = 5500  # enough for those after cleaning, with no document twice
TENTHS = {"first": range(6), "second": range(6, 9), "third": range(9, 10)}  # of the documents, and of the mix
STEPS = ("ingest", "curate", "mix", "shards")


def run(inputs: Inputs) -> None:
    env = {"CORPUSMILL_MEMO": ""}  # as users have it
    raw, folder, tokens = _raw_files(inputs), inputs.work / "billion", int(TOKENS * inputs.scale)
    corpusmill = sys.executable, "-m", "corpusmill"
    shutil.rmtree(folder, ignore_errors=True)
    measure(inputs.work, *corpusmill, "init", folder, "--recipe", "pretrain", env=env)
    bare_project(folder, **_settings(raw, tokens))
    measure(folder, *corpusmill, "sync", env=env)
    os.sync()  # or this build would wait for the writes of the last
    with _disk_use(folder) as sizes:
        runs = {f"`dvc repro {step}`": measure(folder, "dvc", "repro", step, env=env) for step in STEPS}
        runs["`verify`"] = measure(folder, *corpusmill, "verify", "shards", "--json", env=env)
    agree(orjson.loads(runs["`verify`"].output)["skipped"] == 0, "a check was skipped")
    written = read_json(folder / "metrics/shards_pretrain_info.json")["splits"]["train"]["tokens"]
    agree(written >= tokens, "the shards are short of the budget")

    facts = {"Tokens": f"{written:,}"}
    for name, stage in (("read", "ingest_{}"), ("kept", "curate_clean_{}")):
        found = [read_json(folder / f"metrics/{stage.format(source)}_info.json") for source in TENTHS]
        documents, size = (sum(each[key] for each in found) for key in ("kept", "text_bytes"))
        facts[f"Text {name}"] = f"{documents:,} documents, {size / 1e9:.3f} GB"
    parts = {
        "snapshots": folder / "data/raw",
        "shards": folder / "data/shards",
        "remembered work": folder / FOLDER,
    }
    facts |= {f"Disk: {name}": f"{_size(part) / 1e9:.3f} GB" for name, part in parts.items()}
    facts["Disk: the project at its peak"] = f"{max(sizes) / 1e9:.3f} GB"
    shutil.rmtree(folder)
    for task, step in (runs | {"All": total(*runs.values())}).items():
        report(task, step)
    for fact, value in facts.items():
        report_fact(fact, value)


def _settings(raw: Path, tokens: int) -> dict[str, Any]:
    rules = {"gopher_quality": True, "gopher_repetition": True, "dedup": "near"}
    weights = {f"clean_{name}": len(tenths) for name, tenths in TENTHS.items()}
    return {
        "sources": {
            "local": {name: {"path": raw / name} for name in TENTHS},
            "curated": {f"clean_{name}": {"source": name, **rules} for name in TENTHS},
            "mixed": {"blend": {"sources": weights, "tokenizer": GPT2, "tokens": tokens, "max_repeats": 1}},
        },
        "held_out": {"clean_first": 200},
        "pretrained": load_params(ROOT / "recipes/demo.yaml").model_dump(exclude_unset=True)["pretrained"],
        "shards": {"pretrain": {"source": "blend", "tokenizer": GPT2, "format": "llmc"}},
    }


def _raw_files(inputs: Inputs) -> Path:
    """A folder of .jsonl.zst files for each source."""
    text = inputs.text(MEGABYTES)
    folder = text.with_name(f"{text.name}-dealt")
    if not folder.exists():
        with atomic_folder(folder) as unfinished:

            def deal(part: Path) -> None:
                rows = pq.ParquetFile(part).read().to_pylist()
                for name, tenths in TENTHS.items():
                    own = (row for index, row in enumerate(rows) if index % 10 in tenths)
                    (unfinished / name).mkdir(exist_ok=True)
                    with pa.output_stream(unfinished / name / f"{part.stem}.jsonl.zst") as file:
                        file.write(b"".join(orjson.dumps(row) + b"\n" for row in own))

            list(thread_map(deal, sorted(text.iterdir())))
    return folder


@contextmanager
def _disk_use(folder: Path) -> Iterator[list[int]]:
    """The folder's size each second, temporary files included, and at the end."""
    sizes, is_over = list[int](), threading.Event()

    def sample() -> None:
        while not is_over.wait(1):
            sizes.append(_size(folder))

    threading.Thread(target=sample, daemon=True).start()
    try:
        yield sizes
    finally:
        is_over.set()
    sizes.append(_size(folder))


def _size(folder: Path) -> int:
    """The bytes of a folder's files. One that has several links counts once."""
    sizes = {}
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):  # a stage has just renamed it
                status = Path(parent, name).lstat()
                sizes[status.st_ino] = status.st_size
    return sum(sizes.values())
