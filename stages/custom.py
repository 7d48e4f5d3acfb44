"""Pass each document of a source through a script of the user's own."""

from corpusmill.stage import layout, load_params, publish_source, run_stage
from corpusmill.steps import open_source, run_script


def main(name: str) -> None:
    settings = load_params().sources.custom[name]
    manifest = run_script(layout.snapshot_path(name), open_source(settings.source), settings)
    publish_source(manifest, "custom", name)


if __name__ == "__main__":
    run_stage(main)
