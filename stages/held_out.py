"""Set aside the documents that nothing in the project may train on."""

from corpusmill.core import layout
from corpusmill.core.snapshots import open_snapshot
from corpusmill.matching.held_out import write_held_out
from corpusmill.settings.params import load_params
from corpusmill.stage import present, run_stage, write_metrics


def main() -> None:
    counts = present(load_params().held_out or None, "held_out")
    sources = {name: open_snapshot(layout.snapshot_path(name)) for name in counts}
    write_metrics({"sources": write_held_out(layout.HELD_OUT, sources, counts)}, "held_out")


if __name__ == "__main__":
    run_stage(main)
