"""Add the project's own code and docs, or any other sources, to a base stream, and shuffle."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from corpusmill.artifacts.stream_files import recorded_parts, write_parts
from corpusmill.artifacts.streams import (
    Stream,
    expected_bytes,
    headed_parts,
    repeated_sources,
    shuffled_documents,
    split_parts,
    without_held_out,
)
from corpusmill.artifacts.token_files import checked_stream
from corpusmill.core import layout
from corpusmill.core.documents import Tally
from corpusmill.core.errors import warn
from corpusmill.core.files import require
from corpusmill.core.snapshots import open_snapshot
from corpusmill.core.terminal import progress
from corpusmill.matching.held_out import HeldOut, all_held_out
from corpusmill.settings.params import load_params
from corpusmill.settings.sources import load_held_out
from corpusmill.stage import present, run_stage, write_metrics
from corpusmill.tokens.tokenizer import Tokenizer, load_tokenizer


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
    sources = [open_snapshot(layout.snapshot_path(name)) for name, times in settings.sources.items() if times]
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
