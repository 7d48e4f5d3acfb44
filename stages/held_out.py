"""Set aside the documents that nothing in the project may train on."""

from corpusmill.stage import layout, load_params, run_stage, write_metrics
from corpusmill.steps import open_source, write_held_out


def main() -> None:
    counts = load_params().held_out
    sources = {name: open_source(name) for name in counts}
    write_metrics({"sources": write_held_out(layout.HELD_OUT, sources, counts)}, "held_out")


if __name__ == "__main__":
    run_stage(main)
