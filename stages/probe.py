"""Train tiny models on a token artifact, and score them in bits per byte on text that they did not see."""

from pathlib import Path
from typing import Any

from corpusmill.audit.probe.recipe import probe
from corpusmill.audit.probe.training import Budget
from corpusmill.core.files import write_bytes
from corpusmill.core.origins import read_about
from corpusmill.core.snapshots import open_snapshot
from corpusmill.project import layout
from corpusmill.project.settings.params import load_params
from corpusmill.project.stage import entry, run_stage, write_metrics
from corpusmill.tokens.tokenizer import load_tokenizer

FILES = (layout.TEST_SPLIT, layout.TRAIN_SPLIT, layout.CORPUS, layout.COMMUNICATION, layout.QUALITY)


def about(artifact: Path) -> dict[str, Any]:
    """The tokenizer and shuffle of one of our files. They need no dep: they change only with the file."""
    ours = next((file for file in FILES if file.resolve() == artifact.resolve()), None)
    return read_about(layout.origins_path(ours)) if ours else {}


def main(name: str) -> None:
    settings = entry(load_params().probe, "probe", name)
    artifact, source = Path(settings.artifact), open_snapshot(layout.snapshot_path(settings.source))
    metrics, curve = probe(
        artifact,
        load_tokenizer(settings.tokenizer, fast=False),
        source,
        about=about(artifact),
        scored_bytes=settings.scored_bytes,
        budget=Budget(**settings.model_dump(exclude={"artifact", "tokenizer", "source", "scored_bytes"})),
        setting=f"probe.{name}",
    )
    lines = [curve[0].keys(), *(map(str, point.values()) for point in curve)]
    table = "".join(",".join(line) + "\n" for line in lines)
    write_bytes(layout.METRICS / f"probe_{name}_loss.csv", table.encode())
    write_metrics(metrics, "probe", name)


if __name__ == "__main__":
    run_stage(main)
