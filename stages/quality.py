"""Add the project's own code and docs, or any other sources, to a base stream, and shuffle."""

from pathlib import Path

from corpusmill.core.arrays import Ragged, offsets_of, to_numpy
from corpusmill.core.errors import warn
from corpusmill.core.origins import read_origins, write_origins
from corpusmill.core.snapshots import open_snapshot
from corpusmill.corpora import streams
from corpusmill.corpora.token_files import read_stream, write_stream
from corpusmill.project import layout
from corpusmill.project.settings.params import load_params
from corpusmill.project.stage import present, run_stage, write_metrics
from corpusmill.tokens.tokenizer import Tokenizer, load_tokenizer


def read_base(path: Path, tokenizer: Tokenizer) -> streams.Stream:
    tokens = read_stream(path, tokenizer)
    if path != layout.COMMUNICATION:
        return streams.split_stream(tokens, tokenizer.eos_id, layout.portable(path))
    origins, _ = read_origins(layout.origins_path(path))
    return streams.Stream(Ragged(tokens, offsets_of(to_numpy(origins["tokens"]))), origins)


def main() -> None:
    params = load_params()
    settings = present(params.quality, "quality")
    sources = [open_snapshot(layout.snapshot_path(name)) for name, times in settings.sources.items() if times]
    tokenizer = load_tokenizer(settings.tokenizer, sample=[text for s in sources for text in s.sample()])
    base = read_base(Path(settings.base), tokenizer)
    parts, counts = [base], {}
    for source in sources:
        documents, tally = streams.headed_documents(source, tokenizer)
        parts += documents * settings.sources[source.name]
        counts[source.name] = streams.source_metrics(documents, tally, settings.sources[source.name])
    stream = streams.Stream.join(parts)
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
    write_metrics({**about, **stream.as_metrics(), "base": base.as_metrics(), "sources": counts}, "quality")


if __name__ == "__main__":
    run_stage(main)
