"""`corpusmill verify` and `corpusmill show --find`, beside the stages that build what they read."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.corpus import prepare
from benchmarks.harness import Run, agree, measure, project, report, stage, total
from benchmarks.inputs import GPT2, Inputs
from corpusmill.core.files import read_json, write_json
from corpusmill.core.layout import (
    CORPUS,
    HELD_OUT,
    LOCK,
    SET_ASIDE,
    TEST_SPLIT,
    TRAIN_SPLIT,
    origins_path,
    shards_path,
)
from corpusmill.project.record import dvc_hash

SHARD_MEGABYTES = 200
HELD_OUT_DOCUMENTS = 200


def run(inputs: Inputs) -> None:
    folder = prepare(inputs)
    stages = [stage(folder, "holdout", "test"), stage(folder, "holdout", "train"), stage(folder, "corpus")]
    build = total(*stages)
    rows = read_json(folder / "metrics/corpus_info.json")["sequences"]

    def command(*arguments: str) -> Run:
        return measure(folder, sys.executable, "-m", "corpusmill", *arguments, "--json")

    outputs = {"holdout@test": TEST_SPLIT, "holdout@train": TRAIN_SPLIT, "corpus": CORPUS}
    with _recorded(folder, outputs, SET_ASIDE):
        ours = command("verify", "test", "train", "corpus")
    agree(json.loads(ours.output)["skipped"] == 0, "a check was skipped")
    task = f"`verify`, {rows:,} windows and both splits"
    report(task, ours, "their build: `holdout` twice and `corpus`", build)
    report(task, ours, "`corpus` alone", stages[-1])

    (last,) = json.loads(command("show", "corpus", "-1").output)["excerpts"]
    found = command("show", "corpus", f"--find={last['text'][-100:-10]}", "--limit", "1000")
    agree(any(hit["row"] == rows - 1 for hit in json.loads(found.output)["excerpts"]), "the last row's text")
    report(f"`show --find`, {rows:,} windows", found, "`corpus` alone", stages[-1])
    _shards(inputs)


def _shards(inputs: Inputs) -> None:
    folder = inputs.snapshot(SHARD_MEGABYTES)
    shards = {"pretrain": {"source": "speeches", "tokenizer": GPT2}}
    project(
        folder,
        {"held_out": {"speeches": HELD_OUT_DOCUMENTS}, "shards": shards}
        | dict.fromkeys(["holdout", "corpus", "sft"]),
    )
    stage(folder, "held_out")
    build = stage(folder, "shards", "pretrain")
    with _recorded(folder, {"shards@pretrain": shards_path("pretrain")}, HELD_OUT):
        ours = measure(folder, sys.executable, "-m", "corpusmill", "verify", "shards", "--json")
    agree(json.loads(ours.output)["skipped"] == 0, "a check was skipped")
    tokens = read_json(folder / "metrics/shards_pretrain_info.json")["splits"]["train"]["tokens"]
    report(
        f"`verify`, {tokens / 1e6:.0f} million tokens of shards with `held_out`", ours, "their build", build
    )


@contextmanager
def _recorded(folder: Path, outputs: dict[str, Path], scored: Path) -> Iterator[None]:
    """The benchmarks build without DVC. This dvc.lock makes `verify` hash the outputs, as in a project."""

    def hashed(*paths: Path) -> list[dict[str, str]]:
        return [{"path": path.as_posix(), "md5": dvc_hash(folder / path)} for path in paths]

    deps = hashed(Path(GPT2), scored)
    stages = {
        name: {"cmd": name, "deps": deps, "outs": hashed(path, origins_path(path))}
        for name, path in outputs.items()
    }
    write_json(folder / LOCK, {"stages": stages})
    try:
        yield
    finally:
        (folder / LOCK).unlink()
