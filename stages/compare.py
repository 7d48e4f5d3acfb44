"""Train the same small model on each candidate source, and say which is better than the first."""

from corpusmill.stage import entry, layout, load_params, run_stage, write_metrics
from corpusmill.steps import compare, open_encoding, open_sources, open_targets, write_plot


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
