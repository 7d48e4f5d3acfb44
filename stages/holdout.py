"""Build the test split, or the small train split that is disjoint from it.

They are two stages because the train split depends on `corpus.test_split`, which may be this
test split or the user's own.
"""

from pathlib import Path

from corpusmill.core.errors import CorpusmillError
from corpusmill.core.origins import write_origins
from corpusmill.core.snapshots import open_snapshot
from corpusmill.corpora.token_files import read_windows, write_windows
from corpusmill.corpora.windows import build_windows
from corpusmill.project import layout
from corpusmill.project.settings.params import load_params
from corpusmill.project.stage import present, run_stage, write_metrics
from corpusmill.tokens.tokenizer import load_tokenizer


def main(split: str) -> None:
    params = load_params()
    settings, holdout = present(params.windows, "windows"), present(params.holdout, "holdout")
    source = open_snapshot(layout.snapshot_path(settings.source))
    tokenizer = load_tokenizer(settings.tokenizer, sample=source.sample())
    if split == "test":
        path, rows, test = layout.TEST_SPLIT, holdout.test_rows, None
    elif split == "train":
        path, rows = layout.TRAIN_SPLIT, holdout.train_rows
        test_split = Path(params.corpus.test_split) if params.corpus else layout.TEST_SPLIT
        test = read_windows(test_split, tokenizer, seq_len=settings.seq_len)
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
    )
    write_windows(path, windows.tokens)
    write_origins(layout.origins_path(path), windows.origins, **tokenizer.as_metrics())
    metrics = {"seq_len": settings.seq_len, **tokenizer.as_metrics(), **windows.tally.as_metrics()}
    write_metrics(metrics, "holdout", split)


if __name__ == "__main__":
    run_stage(main)
