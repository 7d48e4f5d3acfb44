"""Pass each document of a source through a script of the user's own."""

from pathlib import Path

from corpusmill.stage import entry, layout, load_params, publish_source, run_stage
from corpusmill.steps import open_source, run_script


def main(name: str) -> None:
    settings = entry(load_params().sources.custom, "sources.custom", name)
    manifest = run_script(
        layout.snapshot_path(name),
        open_source(settings.source),
        Path(settings.script),
        settings.options,
        deps=[Path(dep) for dep in settings.deps],
        setting=f"sources.custom.{name}",
    )
    publish_source(manifest, "custom", name)


if __name__ == "__main__":
    run_stage(main)
