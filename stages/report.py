"""Describe the built project on one HTML page, and write the token coverage that `dvc plots` draws."""

from corpusmill.stage import layout, load_params, run_stage, write_metrics
from corpusmill.steps import coverage_csv, gather, render, write_bytes


def main() -> None:
    facts = gather(load_params())
    write_bytes(layout.REPORT, render(facts).encode())
    write_bytes(layout.COVERAGE, coverage_csv(facts.ranked()).encode())
    write_metrics(facts.as_metrics(), "report")


if __name__ == "__main__":
    run_stage(main)
