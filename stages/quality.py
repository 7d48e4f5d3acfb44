"""Add the project's own code and docs, or any other sources, to a base stream, and shuffle."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from corpusmill.stage import layout, load_params, present, run_stage, write_metrics
from corpusmill.steps import (
    HeldOut,
    Stream,
    Tally,
    Tokenizer,
    all_held_out,
    checked_stream,
    expected_bytes,
    headed_parts,
    load_held_out,
    load_tokenizer,
    open_source,
    progress,
    recorded_parts,
    repeated_sources,
    require,
    shuffled_documents,
    split_parts,
    warn,
    without_held_out,
    write_parts,
)


def read_base(
    path: Path, tokenizer: Tokenizer, held_out: HeldOut, counts: dict[str, Any]
) -> Iterator[Stream]:
    """The base's documents. Its metrics join `counts` as it is read."""
    tokens, tally = checked_stream(path, tokenizer), Tally()
    if path == layout.COMMUNICATION:
        parts = recorded_parts(tokens, layout.origins_path(path))
    else:
        parts = split_parts(tokens, tokenizer.eos_id, layout.portable(path))
        if held_out:
            parts = without_held_out(parts, tokenizer, held_out, tally)
    with progress("base", total=len(tokens), unit="token") as bar:
        for part in parts:
            counts |= {key: counts.get(key, 0) + count for key, count in part.as_metrics().items()}
            bar.update(len(part.documents.ids))
            yield part
    if tally.read:
        counts |= tally.as_metrics()


def main() -> None:
    params = load_params()
    settings = present(params.quality, "quality")
    sources = [open_source(name) for name, times in settings.sources.items() if times]
    tokenizer = load_tokenizer(settings.tokenizer, sample=[text for s in sources for text in s.sample()])
    held_out, base = load_held_out(params), require(Path(settings.base))
    counts: dict[str, Any] = {"base": {}, "sources": {}}
    encode = partial(headed_parts, tokenizer=tokenizer, held_out=held_out)

    def base_and_sources() -> Iterator[Stream]:
        yield from read_base(base, tokenizer, held_out, counts["base"])
        yield from repeated_sources(sources, settings.sources, encode, counts["sources"])
        if not any(each["tokens"] for each in [counts["base"], *counts["sources"].values()]):
            raise all_held_out(layout.portable(base))

    parts = base_and_sources()
    if settings.shuffle == "documents":
        size = base.stat().st_size + expected_bytes(sources, settings.sources)
        parts = shuffled_documents(parts, tokenizer.eos_id, settings.seed, size=size)
    if settings.shuffle == "tokens":
        warn(
            "quality.shuffle is `tokens`, which destroys the text. Use `documents` unless this is a control."
        )
    about = {**tokenizer.as_metrics(), "shuffle": settings.shuffle, "seed": settings.seed}
    written = write_parts(
        layout.QUALITY,
        layout.origins_path(layout.QUALITY),
        parts,
        tokenizer,
        setting="quality.tokenizer",
        about=about,
        token_seed=settings.seed if settings.shuffle == "tokens" else None,
    )
    write_metrics({**about, **held_out.as_metrics(), **written, **counts}, "quality")


if __name__ == "__main__":
    run_stage(main)
