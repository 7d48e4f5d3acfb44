"""Train the same small model on each candidate source, and say which is better than the first."""

from corpusmill.stage import layout, load_params, run_stage, write_metrics
from corpusmill.steps import compare_sources, plot_rows, write_plot


def main(name: str) -> None:
    params = load_params()
    comparison = compare_sources(params, params.compare[name])
    write_plot(layout.METRICS / f"compare_{name}.csv", plot_rows(comparison))
    write_metrics(comparison, "compare", name)


if __name__ == "__main__":
    run_stage(main)
