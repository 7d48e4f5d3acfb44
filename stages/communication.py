"""Join dialogue and prose into one token stream."""

from corpusmill.core.origins import write_origins
from corpusmill.core.snapshots import open_snapshot
from corpusmill.corpora.streams import distinct_documents, mix_streams, require_documents
from corpusmill.corpora.token_files import write_stream
from corpusmill.project import layout
from corpusmill.project.kinds.held_out import load_held_out
from corpusmill.project.settings.params import load_params
from corpusmill.project.stage import present, run_stage, write_metrics
from corpusmill.tokens.tokenizer import load_tokenizer
from corpusmill.tokens.unknown import unknown_tokens


def main() -> None:
    params = load_params()
    settings = present(params.communication, "communication")
    sources = [open_snapshot(layout.snapshot_path(name)) for name, times in settings.sources.items() if times]
    tokenizer = load_tokenizer(settings.tokenizer, sample=[text for s in sources for text in s.sample()])
    held_out, seen = load_held_out(params), set[bytes]()
    encoded = {
        source.name: distinct_documents(
            source,
            tokenizer,
            seen,
            min_chars=settings.min_chars,
            max_chars=settings.max_chars,
            held_out=held_out,
        )
        for source in sources
    }
    stream, counts = mix_streams(encoded, settings.sources)
    require_documents(counts, tokenizer, settings.min_chars)
    write_stream(layout.COMMUNICATION, stream.documents.ids)
    write_origins(layout.origins_path(layout.COMMUNICATION), stream.origins, **tokenizer.as_metrics())
    metrics = {
        **tokenizer.as_metrics(),
        **held_out.as_metrics(),
        **stream.as_metrics(),
        "unknown_tokens": unknown_tokens(tokenizer, [stream.documents.ids], "communication.tokenizer"),
        "sources": counts,
    }
    write_metrics(metrics, "communication")


if __name__ == "__main__":
    run_stage(main)
