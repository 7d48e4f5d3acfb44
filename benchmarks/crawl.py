"""WARC files to shards beside datatrove's FineWeb pipeline, and each rule's agreement with it."""

import json
import shutil
from collections import Counter
from functools import cache
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from ruamel.yaml import YAML

from benchmarks.harness import ROOT, agree, peer, report, stage
from benchmarks.inputs import GPT2, Inputs
from benchmarks.steps import bare_project, in_turn, reasons_of, report_fact, texts_of
from benchmarks.warc import write_warcs
from corpusmill.core.files import require
from corpusmill.core.parallel import worker_count

_TUNED_ON = "-dev"  # in the name of a set of pages, which then has no part in the agreement


def run(inputs: Inputs) -> None:
    if inputs.pages:
        _agreement(_to_shards(inputs, write_warcs(inputs.pages, inputs.work / "warcs")))
    else:
        report_fact("WARC to shards: skipped, as there is no --pages")


def _to_shards(inputs: Inputs, warcs: Path) -> Path:
    """Our side cleans with the rules of the crawl recipe."""
    recipe = YAML(typ="safe").load(ROOT / "recipes/crawl.yaml")
    local = {"crawl": {"path": warcs, "split": "all"}}  # The names of some sets end in dev or test.
    sources = {"local": local, "curated": recipe["sources"]["curated"]}
    shards = {"pretrain": {"source": "clean", "tokenizer": GPT2}}
    folder = bare_project(inputs.work / "crawl", sources=sources, shards=shards)
    shutil.copytree(require(ROOT / GPT2), folder / GPT2, dirs_exist_ok=True)
    shutil.rmtree(folder / "theirs", ignore_errors=True)  # it would skip the tasks that it has logged as done
    ours = in_turn(folder, "ingest crawl", "curate clean", "shards pretrain")
    read = json.loads((folder / "metrics/ingest_crawl_info.json").read_bytes())["files"]
    agree(read == len(list(warcs.iterdir())), f"we read only {read} of the WARC files")
    theirs = peer(folder, "datatrove_crawl", warcs, "theirs", worker_count(), f"{GPT2}/tokenizer.json")
    our_tokens, their_tokens = (
        sum(file.stat().st_size for file in folder.glob(pattern)) // 2
        for pattern in ("data/shards/pretrain/train.bin", "theirs/tokens/*.ds")
    )
    report(f"WARC files to {our_tokens:,} tokens", ours, f"datatrove, {their_tokens:,} tokens", theirs)
    return folder


@cache  # Its verdicts are the same in every round.
def _agreement(folder: Path) -> None:
    """Both judge the text that we extracted, one rule at a time."""
    rows = pq.read_table(folder / "data/raw/crawl", columns=["text", "file"]).to_pylist()
    texts = [row["text"] for row in rows if _TUNED_ON not in Path(row["file"]).name]
    pq.write_table(pa.table({"text": texts}), folder / "texts.parquet")
    verdicts = json.loads(peer(folder, "datatrove_filters", "texts.parquet", worker_count()).output)
    verdicts["gopher_quality: fineweb"] = verdicts["gopher_quality: true"]
    local = {"texts": {"path": "texts.parquet"}}
    stage(bare_project(folder, sources={"local": local}), "ingest", "texts")
    for setting, theirs in sorted(verdicts.items()):
        curated = {"judged": {"source": "texts", **YAML(typ="safe").load(setting)}}
        stage(bare_project(folder, sources={"local": local, "curated": curated}), "curate", "judged")
        reasons, kept = reasons_of(folder, "judged"), iter(texts_of(folder, "judged"))
        disputed, other_texts = Counter[str](), 0
        for row, (reason, changed) in enumerate(theirs):
            text = None if row in reasons else next(kept)
            if (row in reasons) != bool(reason):
                disputed[f"only we: {reasons[row]}" if row in reasons else f"only it: {reason}"] += 1
            other_texts += text is not None and not reason and text != (changed or texts[row])
        alike = (
            f"{1 - disputed.total() / len(texts):.1%} of {len(texts)} verdicts alike, {len(reasons)} drops"
        )
        details = ", ".join(f"{count} {what}" for what, count in disputed.most_common())
        report_fact(f"`{setting}`", alike, "datatrove", f"{details}; {other_texts} kept texts differ")
