"""Checks of the test split, the train split and the corpus."""

import zipfile
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from corpusmill.audit.verify import tokens
from corpusmill.audit.verify.leaks import held_out_of_tokens
from corpusmill.audit.verify.matcher import NGRAM
from corpusmill.audit.verify.outcome import NotAsked, Skipped, expect, pulled
from corpusmill.audit.verify.rows import among, blocks, ngram_shares, repeats
from corpusmill.audit.verify.subject import Check, Subject, compare, expect_setting
from corpusmill.audit.verify.text import reads_as_text
from corpusmill.core.arrays import Ids
from corpusmill.outputs.artifacts import Contents, open_artifact
from corpusmill.project import layout
from corpusmill.project.kinds.windows import WindowSettings


def shape(subject: Subject) -> str:
    rows, seq_len = _rows(subject.contents).shape
    tokens.expect_dtype(subject, "int32")
    with zipfile.ZipFile(subject.path) as archive:
        expect(len(archive.namelist()) == 1, "It holds other arrays beside `tokens`.")
    expect_setting("windows.seq_len", _shared(subject).seq_len, seq_len)
    key = "rows" if subject.name == "corpus" else f"{subject.name}_rows"
    if (budget := getattr(subject.settings, key)) is not None:
        expect_setting(f"{subject.output.entry.key}.{key}", budget, rows)
    return f"{rows:,} rows of {seq_len} int32 ids"


def bos(subject: Subject) -> str:
    token = subject.tokenizer.bos_id
    is_bos = (block == token for block in blocks(_rows(subject.contents)))
    wrong = np.concatenate([~block[:, 0] | block[:, 1:].any(axis=1) for block in is_bos])
    _expect_none(wrong, f"lack the BOS id {token} at their start, or have it elsewhere")
    return f"each row starts with {token}"


def duplicates(subject: Subject) -> str:
    _expect_none(repeats(_rows(subject.contents)), "equal an earlier row")
    return "no row is there twice"


def test_overlap(subject: Subject) -> str:
    path = _test_split(subject)
    _expect_none(among(_rows(subject.contents), _others(subject, path)), f"are in {path.as_posix()}")
    return f"no row is in {path.as_posix()}"


def test_ngrams(subject: Subject) -> str:
    rows, limit = _rows(subject.contents), _shared(subject).max_test_overlap
    if rows.shape[1] <= NGRAM:
        raise Skipped(f"Rows of {rows.shape[1]} tokens have no {NGRAM}-grams after their BOS.")
    shares = ngram_shares(rows[:, 1:], _others(subject, _test_split(subject))[:, 1:])
    if limit is None:
        raise Skipped(
            f"windows.max_test_overlap is null. {(shares >= 0.5).sum():,} rows have half or more of their "
            f"{NGRAM}-grams in the test split."
        )
    _expect_none(shares >= limit, f"have {limit:.0%} or more of their {NGRAM}-grams in the test split")
    return f"a row has at most {shares.max():.1%} of its {NGRAM}-grams in the test split (limit {limit:.0%})"


def holds_train(subject: Subject) -> str:
    if not subject.params.holdout:
        raise NotAsked
    train = _others(subject, layout.TRAIN_SPLIT)
    _expect_none(~among(train, _rows(subject.contents)), "of the train split are not in the corpus")
    return f"it has all {len(train):,} rows of the train split"


def split_counts(subject: Subject) -> str:
    rows, seq_len = _rows(subject.contents).shape
    return compare(subject.metrics_path, subject.metrics, {"kept": rows, "seq_len": seq_len})


def corpus_counts(subject: Subject) -> str:
    rows, metrics = _rows(subject.contents), subject.metrics
    dropped = sum(count for key, count in metrics.items() if key.startswith("dropped_"))
    found = {
        "sequences": len(rows),
        "seq_len": rows.shape[1],
        "read_positions": rows[:, 1:].size,
        "documents_pulled": len(rows) + metrics["documents_too_short"] + dropped,
    }
    splits = {"test": _test_split(subject)}
    if subject.params.holdout:
        splits["old_train"] = layout.TRAIN_SPLIT
    for name, path in splits.items():
        if path.exists():
            found[f"overlap_with_{name}"] = int(among(rows, _others(subject, path)).sum())
    return compare(subject.metrics_path, metrics, found)


def _shared(subject: Subject) -> WindowSettings:
    assert subject.params.windows is not None  # params.yaml is refused otherwise
    return subject.params.windows


def _test_split(subject: Subject) -> Path:
    return Path(subject.params.corpus.test_split) if subject.params.corpus else layout.TEST_SPLIT


def _rows(contents: Contents) -> Ids:
    return contents.splits["train"].read().reshape(-1, contents.seq_len or 1)


def _others(subject: Subject, path: Path) -> Ids:
    """The rows of another file, which may be the user's own, of any integer dtype."""
    contents = open_artifact(pulled(path))
    expect(contents.seq_len == subject.contents.seq_len, f"{path.as_posix()} has rows of another length.")
    return _rows(contents).astype(_rows(subject.contents).dtype, copy=False)


def _expect_none(wrong: NDArray[np.bool_], problem: str) -> None:
    expect(not wrong.any(), f"{wrong.sum():,} rows {problem}. The first is row {wrong.argmax()}.")


ROWS: dict[str, Check] = {
    "intact": tokens.intact,
    "shape": shape,
    "tokenizer": tokens.tokenizer,
    "ids": tokens.ids,
    "bos": bos,
    "text": reads_as_text,
    "duplicates": duplicates,
    "origins": tokens.origins,
    "counts": split_counts,
}
TRAIN: dict[str, Check] = {
    "test_overlap": test_overlap,
    "test_ngrams": test_ngrams,
    "held_out": held_out_of_tokens,
}
CORPUS = TRAIN | {"holds_train": holds_train, "counts": corpus_counts}
