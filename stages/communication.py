"""Join dialogue and prose into one token stream."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from corpusmill.stage import layout, load_params, present, run_stage, write_metrics
from corpusmill.steps import (
    SeenDigests,
    Stream,
    distinct_parts,
    load_held_out,
    load_tokenizer,
    open_source,
    repeated_sources,
    require_documents,
    write_parts,
)


def main() -> None:
    params = load_params()
    settings = present(params.communication, "communication")
    sources = [open_source(name) for name, times in settings.sources.items() if times]
    tokenizer = load_tokenizer(settings.tokenizer, sample=[text for s in sources for text in s.sample()])
    held_out = load_held_out(params)
    encode = partial(
        distinct_parts,
        tokenizer=tokenizer,
        remember=SeenDigests().add,
        min_chars=settings.min_chars,
        max_chars=settings.max_chars,
        held_out=held_out,
    )
    counts: dict[str, Any] = {}

    def parts() -> Iterator[Stream]:
        yield from repeated_sources(sources, settings.sources, encode, counts)
        require_documents(counts, tokenizer, settings.min_chars)

    path, about = layout.COMMUNICATION, tokenizer.as_metrics()
    written = write_parts(
        path, layout.origins_path(path), parts(), tokenizer, setting="communication.tokenizer", about=about
    )
    write_metrics({**about, **held_out.as_metrics(), **written, "sources": counts}, "communication")


if __name__ == "__main__":
    run_stage(main)
