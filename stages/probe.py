"""Train tiny models on a token artifact, and score them in bits per byte on text that they did not see."""

from corpusmill.stage import layout, load_params, run_stage, write_metrics
from corpusmill.steps import probe, write_plot


def main(name: str) -> None:
    params = load_params()
    metrics, curve = probe(params, params.probe[name])
    write_plot(layout.METRICS / f"probe_{name}_loss.csv", curve)
    write_metrics(metrics, "probe", name)


if __name__ == "__main__":
    run_stage(main)
