"""Check the windows and the streams."""

import zipfile
from collections import Counter
from contextlib import suppress
from itertools import groupby
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from corpusmill.artifacts.open import Contents, open_artifact
from corpusmill.core import layout
from corpusmill.core.arrays import Ids, digests, to_numpy
from corpusmill.settings.artifacts import WindowSettings
from corpusmill.verify import Failed, NotAsked, Skipped, expect, pulled
from corpusmill.verify import subject as tokens
from corpusmill.verify.leaks import held_out_of_tokens
from corpusmill.verify.matcher import NGRAM, among, blocks, ngram_shares, repeats
from corpusmill.verify.subject import Check, Subject, expect_setting, is_lossless, reads_as_text

# MERGED Checks of the test split, the train split and the corpus.


def window_shape(subject: Subject) -> str:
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


def window_duplicates(subject: Subject) -> str:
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
    return subject.expect_metrics({"kept": rows, "seq_len": seq_len})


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
    return subject.expect_metrics(found)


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
    "shape": window_shape,
    "tokenizer": tokens.tokenizer,
    "ids": tokens.ids,
    "bos": bos,
    "text": reads_as_text,
    "duplicates": window_duplicates,
    "origins": tokens.origins,
    "counts": split_counts,
}
TRAIN: dict[str, Check] = {
    "test_overlap": test_overlap,
    "test_ngrams": test_ngrams,
    "held_out": held_out_of_tokens,
}
CORPUS = TRAIN | {"holds_train": holds_train, "counts": corpus_counts}


# MERGED Checks of the communication and quality streams.


def stream_shape(subject: Subject) -> str:
    tokens.expect_dtype(subject, "int32")
    return "one row of int32 ids"


def stream_delimiters(subject: Subject) -> str:
    if reason := _why_not_documents(subject):
        raise Skipped(reason)
    stream, token = subject.contents.splits["train"], subject.tokenizer.eos_id
    expect(stream.read(len(stream) - 1)[0] == token, f"Its last document lacks the end-of-text id {token}.")
    return f"{token} ends each of {subject.scans['train'].rows:,} documents"


def stream_duplicates(subject: Subject) -> str:
    tokenizer, copies = subject.tokenizer, Counter[bytes]()
    for batch in subject.contents.splits["train"].batches(tokenizer.eos_id):
        copies.update(digests(batch.ids, batch.offsets))
    # The sources come in order, so the numbers of copies must come in the order of their settings.
    repeats = iter(subject.settings.sources.values())
    if not all(times in repeats for times, _ in groupby(copies.values())):
        if not is_lossless(tokenizer):
            raise Skipped(f"Some documents recur, but {tokenizer.path} gives some unequal texts equal ids.")
        found = ", ".join(f"{count:,} × {times}" for times, count in Counter(copies.values()).most_common(5))
        raise Failed(f"Its documents are not repeated as communication.sources says (it has {found}).")
    return f"{len(copies):,} distinct documents, repeated only as communication.sources says"


def stream_origins(subject: Subject) -> str:
    if subject.delimiter is not None and not _why_not_documents(subject):
        return tokens.origins(subject)
    listed = sum(int(to_numpy(part["tokens"]).sum()) for part in subject.origins("train").parts([]))
    return f"all {listed:,} tokens have an origin"


def stream_counts(subject: Subject) -> str:
    metrics, length = subject.metrics, len(subject.contents.splits["train"])
    settings = subject.settings
    expect_setting(
        f"{subject.name}.sources",
        {name: times for name, times in settings.sources.items() if times},
        {name: source["repeats"] for name, source in metrics["sources"].items()},
    )
    if subject.name == "quality":
        with suppress(Skipped):  # The origins may not have been pulled. `settings` compares these too.
            built = metrics if "shuffle" in metrics else subject.about
            expect_setting("quality.shuffle", settings.shuffle, built["shuffle"])
            expect_setting("quality.seed", settings.seed, built["seed"])
    found = {"tokens": length}
    if subject.delimiter is not None and not _why_not_documents(subject):
        found["documents"] = subject.scans["train"].rows
    parts = {key: metrics.get("base", {}).get(key, 0) for key in ("documents", "tokens")}
    for source in metrics["sources"].values():
        parts["documents"] += source["kept"] * source["repeats"]
        parts["tokens"] += source["tokens"]
    for key, total in parts.items():
        where = subject.metrics_path.as_posix()
        expect(total == metrics[key], f"{where}: {key} is {metrics[key]}, but its parts add up to {total}.")
    return subject.expect_metrics(found)


def _why_not_documents(subject: Subject) -> str | None:
    """Why the end-of-text ids need not mark this stream's documents."""
    if subject.name == "quality" and subject.settings.shuffle == "tokens":
        return "quality.shuffle is `tokens`, which leaves no documents."
    if subject.name == "quality" and Path(subject.settings.base) != layout.COMMUNICATION:
        return "quality.base is your own stream, which need not mark its documents."
    return None


STREAM: dict[str, Check] = {
    "intact": tokens.intact,
    "shape": stream_shape,
    "tokenizer": tokens.tokenizer,
    "ids": tokens.ids,
    "delimiters": stream_delimiters,
    "text": reads_as_text,
    "held_out": held_out_of_tokens,
    "origins": stream_origins,
    "counts": stream_counts,
}
COMMUNICATION: dict[str, Check] = {"duplicates": stream_duplicates}
