"""Train the same small model on each candidate source, and say which is better than the first."""

from corpusmill.core import layout
from corpusmill.evaluate.compare import compare, open_encoding, open_sources, open_targets, write_plot
from corpusmill.settings.params import load_params
from corpusmill.stage import entry, run_stage, write_metrics


def main(name: str) -> None:
    params = load_params()
    settings = entry(params.compare, "compare", name)
    candidates = open_sources(params, settings.candidates)
    encoding = open_encoding(settings.tokenizer_in(params), candidates)
    comparison = compare(
        candidates,
        open_targets(params, settings.targets, settings.candidates, encoding),
        tokens=settings.tokens,
        model=settings.model,
        setting=f"compare.{name}.tokens",
    )
    write_plot(layout.METRICS / f"compare_{name}.csv", comparison.as_rows())
    write_metrics(comparison.as_metrics(), "compare", name)


if __name__ == "__main__":
    run_stage(main)
