"""Join dialogue and prose into one token stream."""

from corpusmill.core.errors import CorpusmillError
from corpusmill.core.origins import write_origins
from corpusmill.core.snapshots import open_snapshot
from corpusmill.corpora.streams import Stream, distinct_documents, nothing_encoded, source_metrics
from corpusmill.corpora.token_files import write_stream
from corpusmill.project import layout
from corpusmill.project.settings.params import load_params
from corpusmill.project.stage import present, run_stage, write_metrics
from corpusmill.tokens.tokenizer import load_tokenizer


def main() -> None:
    params = load_params()
    settings = present(params.communication, "communication")
    sources = [open_snapshot(layout.snapshot_path(name)) for name, times in settings.sources.items() if times]
    tokenizer = load_tokenizer(settings.tokenizer, sample=[text for s in sources for text in s.sample()])
    seen: set[bytes] = set()
    parts, counts = [], {}
    for source in sources:
        documents, tally = distinct_documents(
            source, tokenizer, seen, min_chars=settings.min_chars, max_chars=settings.max_chars
        )
        parts += documents * settings.sources[source.name]
        counts[source.name] = source_metrics(documents, tally, settings.sources[source.name])
    if not seen:
        if any("no_tokens" in source["dropped"] for source in counts.values()):
            raise nothing_encoded("communication.tokenizer", tokenizer)
        raise CorpusmillError(
            f"params.yaml: communication.min_chars is {settings.min_chars}, and every document is shorter. "
            "Lower it."
        )
    stream = Stream.join(parts)
    write_stream(layout.COMMUNICATION, stream.documents.ids)
    write_origins(layout.origins_path(layout.COMMUNICATION), stream.origins, **tokenizer.as_metrics())
    write_metrics({**tokenizer.as_metrics(), **stream.as_metrics(), "sources": counts}, "communication")


if __name__ == "__main__":
    run_stage(main)
