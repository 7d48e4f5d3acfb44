"""Train tiny models on a token artifact, and score them in bits per byte on text that they did not see."""

from pathlib import Path
from typing import Any

from corpusmill.stage import Params, entry, layout, load_params, run_stage, write_metrics
from corpusmill.steps import Budget, load_tokenizer, open_source, probe, read_about, write_plot


def about(params: Params, artifact: Path) -> dict[str, Any]:
    """The tokenizer and shuffle of one of our files. They need no dep: they change only with the file."""
    for output in params.outputs():
        if output.origins and artifact.is_file() and output.path.resolve() == artifact.resolve():
            return read_about(output.origins)
    return {}


def main(name: str) -> None:
    params = load_params()
    settings = entry(params.probe, "probe", name)
    artifact, source = Path(settings.artifact), open_source(settings.source)
    metrics, curve = probe(
        artifact,
        load_tokenizer(settings.tokenizer, fast=False),
        source,
        about=about(params, artifact),
        scored_bytes=settings.scored_bytes,
        budget=Budget(**settings.model_dump(exclude={"artifact", "tokenizer", "source", "scored_bytes"})),
        setting=f"probe.{name}",
    )
    write_plot(layout.METRICS / f"probe_{name}_loss.csv", curve)
    write_metrics(metrics, "probe", name)


if __name__ == "__main__":
    run_stage(main)
