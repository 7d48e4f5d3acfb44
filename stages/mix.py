"""Mix sources by their shares of tokens."""

from corpusmill.stage import layout, load_params, publish_source, run_stage
from corpusmill.steps import load_scored, open_source, overall_shares, scored_part, write_mix


def main(name: str) -> None:
    params = load_params()
    settings = params.sources.mixed[name]
    sources = {source: open_source(source) for source in overall_shares(settings)}
    scored = load_scored(params)
    aside = [scored_part(source, params, scored) for source in sources.values()]
    template = params.template_of_mix(name)
    manifest = write_mix(layout.snapshot_path(name), sources, aside, settings, scored, template)
    publish_source(manifest, "mix", name)


if __name__ == "__main__":
    run_stage(main)
