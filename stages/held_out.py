"""Set aside the documents that nothing in the project may train on, and record them in held_out.json."""

from corpusmill.stage import load_params, run_stage, write_metrics
from corpusmill.steps import write_held_out


def main() -> None:
    write_metrics({"sources": write_held_out(load_params())}, "held_out")


if __name__ == "__main__":
    run_stage(main)
