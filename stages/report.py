"""Describe the built project on one HTML page, and write the token coverage that `dvc plots` draws."""

from corpusmill.core import layout
from corpusmill.core.files import write_bytes
from corpusmill.inspect.report import coverage_csv, render
from corpusmill.inspect.report_facts import gather
from corpusmill.settings.params import load_params
from corpusmill.stage import run_stage, write_metrics


def main() -> None:
    facts = gather(load_params())
    write_bytes(layout.REPORT, render(facts).encode())
    write_bytes(layout.COVERAGE, coverage_csv(facts.ranked()).encode())
    write_metrics(facts.as_metrics(), "report")


if __name__ == "__main__":
    run_stage(main)
