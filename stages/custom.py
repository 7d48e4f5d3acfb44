"""Pass each document of a source through a script of the user's own."""

from pathlib import Path

from corpusmill.core import layout
from corpusmill.core.snapshots import open_snapshot
from corpusmill.curate.script import run_script
from corpusmill.settings.params import load_params
from corpusmill.stage import entry, publish_source, run_stage


def main(name: str) -> None:
    settings = entry(load_params().sources.custom, "sources.custom", name)
    manifest = run_script(
        layout.snapshot_path(name),
        open_snapshot(layout.snapshot_path(settings.source)),
        Path(settings.script),
        settings.options,
        deps=[Path(dep) for dep in settings.deps],
        setting=f"sources.custom.{name}",
    )
    publish_source(manifest, "custom", name)


if __name__ == "__main__":
    run_stage(main)
