"""Mix sources by their shares of tokens."""

from pathlib import Path

from corpusmill.stage import entry, layout, load_params, publish_source, run_stage
from corpusmill.steps import Mix, load_held_out, open_source, overall_shares, phases_of, write_mix


def main(name: str) -> None:
    params = load_params()
    settings = entry(params.sources.mixed, "sources.mixed", name)
    anneal = settings.anneal
    mix = Mix(
        phases=phases_of(settings.sources, anneal.share, anneal.sources)
        if anneal
        else phases_of(settings.sources),
        tokenizer=Path(settings.tokenizer) if settings.tokenizer else None,
        budget=settings.tokens or settings.bytes,
        max_repeats=settings.max_repeats,
        dedup=settings.dedup,
        seed=settings.seed,
        compress=settings.compress,
    )
    manifest = write_mix(
        layout.snapshot_path(name),
        {source: open_source(source) for source in overall_shares(mix.phases)},
        mix,
        held_out=load_held_out(params),
        setting=f"sources.mixed.{name}",
    )
    publish_source(manifest, "mix", name)


if __name__ == "__main__":
    run_stage(main)
