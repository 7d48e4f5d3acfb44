"""Build the training windows, disjoint from the test split."""

from pathlib import Path

from corpusmill.stage import layout, load_params, present, run_stage, write_metrics
from corpusmill.steps import (
    build_windows,
    corpus_metrics,
    load_held_out,
    load_tokenizer,
    open_source,
    read_windows,
    unknown_tokens,
    write_origins,
    write_windows,
)


def main() -> None:
    params = load_params()
    settings, corpus = present(params.windows, "windows"), present(params.corpus, "corpus")
    test_split, held_out = Path(corpus.test_split), load_held_out(params)
    source = open_source(settings.source)
    tokenizer = load_tokenizer(settings.tokenizer, sample=source.sample())
    test = read_windows(test_split, tokenizer, seq_len=settings.seq_len)
    train = (
        read_windows(layout.TRAIN_SPLIT, tokenizer, seq_len=settings.seq_len) if params.holdout else test[:0]
    )
    windows = build_windows(
        source,
        tokenizer,
        seq_len=settings.seq_len,
        rows=corpus.rows,
        setting="corpus.rows",
        test=test,
        max_test_overlap=settings.max_test_overlap,
        held_out=held_out,
    )
    write_windows(layout.CORPUS, windows.tokens)
    write_origins(layout.origins_path(layout.CORPUS), windows.origins, **tokenizer.as_metrics())
    metrics = {
        **{key: source.manifest[key] for key in ("dataset", "seed", "shuffle_buffer")},
        **tokenizer.as_metrics(),
        **held_out.as_metrics(),
        **corpus_metrics(windows, test, train),
        "unknown_tokens": unknown_tokens(tokenizer, [windows.tokens], "windows.tokenizer"),
        "test_split": layout.portable(test_split),
    }
    write_metrics(metrics, "corpus")


if __name__ == "__main__":
    run_stage(main)
