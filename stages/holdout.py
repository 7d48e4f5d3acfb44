"""Build the test split, or the small train split that is disjoint from it.

They are two stages because the train split depends on `corpus.test_split`, which may be this
test split or the user's own.
"""

from pathlib import Path

from corpusmill.stage import layout, load_params, present, run_stage, write_metrics
from corpusmill.steps import (
    NOTHING_HELD_OUT,
    CorpusmillError,
    build_windows,
    load_held_out,
    load_tokenizer,
    open_source,
    read_windows,
    unknown_tokens,
    write_origins,
    write_windows,
)


def main(split: str) -> None:
    params = load_params()
    settings, holdout = present(params.windows, "windows"), present(params.holdout, "holdout")
    source = open_source(settings.source)
    tokenizer = load_tokenizer(settings.tokenizer, sample=source.sample())
    if split == "test":
        path, rows, test = layout.TEST_SPLIT, holdout.test_rows, None
        held_out = NOTHING_HELD_OUT  # nothing trains on this split
    elif split == "train":
        path, rows = layout.TRAIN_SPLIT, holdout.train_rows
        test_split = Path(params.corpus.test_split) if params.corpus else layout.TEST_SPLIT
        test = read_windows(test_split, tokenizer, seq_len=settings.seq_len)
        held_out = load_held_out(params)
    else:
        raise CorpusmillError(f"There is no split {split!r}. Ask for test or train.")
    windows = build_windows(
        source,
        tokenizer,
        seq_len=settings.seq_len,
        rows=rows,
        setting=f"holdout.{split}_rows",
        test=test,
        max_test_overlap=settings.max_test_overlap,
        held_out=held_out,
    )
    write_windows(path, windows.tokens)
    write_origins(layout.origins_path(path), windows.origins, **tokenizer.as_metrics())
    metrics = {
        "seq_len": settings.seq_len,
        **tokenizer.as_metrics(),
        **held_out.as_metrics(),
        **windows.tally.as_metrics(),
        "unknown_tokens": unknown_tokens(tokenizer, [windows.tokens], "windows.tokenizer"),
    }
    write_metrics(metrics, "holdout", split)


if __name__ == "__main__":
    run_stage(main)
