"""Record which snapshots one curated source is decontaminated against.

DVC can't turn an optional setting into a dep. This quick stage runs when any source changes, and its
output, on which `curate` depends, changes only when one of those snapshots does.
"""

from corpusmill.stage import entry, layout, load_params, run_stage, write_stamp
from corpusmill.steps import read_json


def main(name: str) -> None:
    sources = load_params().sources
    settings = entry(sources.curated, "sources.curated", name)
    outside = [source for source in settings.decontaminate if source in (*sources.hub, *sources.local)]
    stamps = layout.stamps_path("inputs")
    hashes = {source: read_json(stamps / f"{source}.json")["sha256"] for source in outside}
    write_stamp(hashes, "references", name)


if __name__ == "__main__":
    run_stage(main)
