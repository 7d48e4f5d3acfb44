"""Record which snapshots one curated source is decontaminated against.

DVC can't turn an optional setting into a dep. This quick stage runs when any source changes, and its
output, on which `curate` depends, changes only when one of those snapshots does.
"""

from corpusmill.core.files import read_json
from corpusmill.project import layout
from corpusmill.project.settings.params import load_params
from corpusmill.project.stage import entry, run_stage, write_card


def main(name: str) -> None:
    settings = entry(load_params().sources.curated, "sources.curated", name)
    cards = layout.cards_path("inputs")
    hashes = {source: read_json(cards / f"{source}.json")["sha256"] for source in settings.decontaminate}
    write_card(hashes, "references", name)


if __name__ == "__main__":
    run_stage(main)
