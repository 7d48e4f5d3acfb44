"""Add the project's own code and docs, or any other sources, to a base stream, and shuffle."""

from pathlib import Path
from typing import Any

from corpusmill.core.arrays import Ragged, offsets_of, to_numpy
from corpusmill.core.errors import warn
from corpusmill.core.held_out import HeldOut
from corpusmill.core.origins import read_origins, write_origins
from corpusmill.core.snapshots import open_snapshot
from corpusmill.corpora import streams
from corpusmill.corpora.token_files import read_stream, write_stream
from corpusmill.project import layout
from corpusmill.project.kinds.held_out import load_held_out
from corpusmill.project.settings.params import load_params
from corpusmill.project.stage import present, run_stage, write_metrics
from corpusmill.tokens.tokenizer import Tokenizer, load_tokenizer
from corpusmill.tokens.unknown import unknown_tokens


def read_base(path: Path, tokenizer: Tokenizer, held_out: HeldOut) -> tuple[streams.Stream, dict[str, Any]]:
    """The base, and its metrics."""
    tokens = read_stream(path, tokenizer)
    if path == layout.COMMUNICATION:
        origins, _ = read_origins(layout.origins_path(path))
        base = streams.Stream(Ragged(tokens, offsets_of(to_numpy(origins["tokens"]))), origins)
        return base, base.as_metrics()
    base = streams.split_stream(tokens, tokenizer.eos_id, layout.portable(path))
    base, tally = streams.without_held_out(base, tokenizer, held_out)
    return base, base.as_metrics() | (tally.as_metrics() if held_out else {})


def main() -> None:
    params = load_params()
    settings = present(params.quality, "quality")
    sources = [open_snapshot(layout.snapshot_path(name)) for name, times in settings.sources.items() if times]
    tokenizer = load_tokenizer(settings.tokenizer, sample=[text for s in sources for text in s.sample()])
    held_out = load_held_out(params)
    base, base_counts = read_base(Path(settings.base), tokenizer, held_out)
    encoded = {
        source.name: streams.headed_documents(source, tokenizer, held_out=held_out) for source in sources
    }
    stream, counts = streams.mix_streams(encoded, settings.sources, base=base)
    if settings.shuffle == "documents":
        stream = streams.shuffle_stream(stream, tokenizer.eos_id, settings.seed)
    tokens = stream.documents.ids
    if settings.shuffle == "tokens":
        warn(
            "quality.shuffle is `tokens`, which destroys the text. Use `documents` unless this is a control."
        )
        tokens = tokens[streams.token_permutation(len(tokens), settings.seed)]
    write_stream(layout.QUALITY, tokens)
    # With `shuffle: tokens`, the origins describe the stream before `token_permutation`.
    about = {**tokenizer.as_metrics(), "shuffle": settings.shuffle, "seed": settings.seed}
    write_origins(layout.origins_path(layout.QUALITY), stream.origins, **about)
    metrics = {
        **about,
        **held_out.as_metrics(),
        **stream.as_metrics(),
        "unknown_tokens": unknown_tokens(tokenizer, [tokens], "quality.tokenizer"),
        "base": base_counts,
        "sources": counts,
    }
    write_metrics(metrics, "quality")


if __name__ == "__main__":
    run_stage(main)
