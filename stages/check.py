"""Stop a mistake in params.yaml here: DVC deletes a stage's outputs before it runs the stage."""

from corpusmill.core.files import write_bytes
from corpusmill.project import layout
from corpusmill.project.settings.fit import unfit_tokenizers
from corpusmill.project.settings.params import load_params, refuse
from corpusmill.project.settings.paths import missing_paths
from corpusmill.project.stage import remove_leftovers, run_stage


def main() -> None:
    params = load_params()
    refuse([*missing_paths(params), *unfit_tokenizers(params)])
    inputs = [*params.sources.hub, *params.sources.local]
    for group, sources in {"sources": params.sources.names(), "inputs": inputs, **params.mixes()}.items():
        remove_leftovers(layout.cards_path(group), sources)
    remove_leftovers(layout.origins_path(layout.shards_path("any")).parent, params.shards)
    # Constant, so that running this stage reruns no other.
    write_bytes(layout.CHECKED, b"params.yaml is valid\n")


if __name__ == "__main__":
    run_stage(main)
