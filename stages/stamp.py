"""Copy a snapshot's manifest to the folder that a mixing stage depends on (see `layout.stamps_path`)."""

from corpusmill.core import layout
from corpusmill.core.files import read_json
from corpusmill.stage import run_stage, write_stamp


def main(group: str, source: str) -> None:
    # Not through `open_snapshot`: importing Arrow would take longer than the work.
    write_stamp(read_json(layout.snapshot_path(source) / "_snapshot.json"), group, source)


if __name__ == "__main__":
    run_stage(main)
