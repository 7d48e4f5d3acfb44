"""Copy a snapshot's manifest to the folder that a mixing stage depends on (see `layout.stamps_path`)."""

from corpusmill.stage import layout, run_stage, write_stamp
from corpusmill.steps import read_json


def main(group: str, source: str) -> None:
    # Not through `open_snapshot`: importing Arrow would take longer than the work.
    write_stamp(read_json(layout.snapshot_path(source) / "_snapshot.json"), group, source)


if __name__ == "__main__":
    run_stage(main)
