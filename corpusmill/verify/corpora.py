"""Check the windows (the test split, the train split and the corpus) and the streams."""

import math
import zipfile
from collections import Counter
from itertools import groupby
from pathlib import Path
from typing import Literal

import numpy as np

from corpusmill.artifacts.open import Contents, open_artifact
from corpusmill.core import layout
from corpusmill.core.arrays import Flags, Ids, digests, earlier_copies, to_numpy
from corpusmill.settings.artifacts import WindowSettings
from corpusmill.tokens.tokenizer import Tokenizer
from corpusmill.verify import Failed, NotAsked, Skipped, expect, pulled
from corpusmill.verify.leaks import held_out_of_tokens, within_scored
from corpusmill.verify.matcher import NGRAM, ngram_shares
from corpusmill.verify.scored import is_lossless
from corpusmill.verify.subject import (
    TOKEN_CHECKS,
    Check,
    Subject,
    expect_dtype,
    expect_setting,
    hashes_of_rows,
    origin_lengths,
)

Verdict = Literal["text", "shuffled", "no order", "unclear"]

_SAMPLE_TOKENS = 8192
_SAMPLES = 128  # of a split, or two for each of its files if that is more
_WINDOW_SAMPLES = 16  # fewer, since windows are quick to build, and their audit should be too
_MOST_SAMPLES = 4096
_ENCODED_AGAIN = 64  # One sample in so many is encoded again, whatever its pairs show.
_ENOUGH_PAIRS = 400  # distinct ones: with fewer, as in a list of digits, text may show no order
_ENOUGH_BREAKS = 25  # in the shuffled copy: with fewer, re-encoding can't tell it from text
_SHORTEST_ROW = 16  # tokens: a shorter row may hold little more than one cut character


def window_shape(subject: Subject) -> str:
    """Check the dtype, the row length and the number of rows."""
    rows, seq_len = _rows(subject.contents).shape
    expect_dtype(subject, "int32")
    with zipfile.ZipFile(subject.path) as archive:
        expect(len(archive.namelist()) == 1, "It holds other arrays beside `tokens`.")
    expect_setting("windows.seq_len", _window_settings(subject).seq_len, seq_len)
    key = "rows" if subject.name == "corpus" else f"{subject.name}_rows"
    if (budget := getattr(subject.settings, key)) is not None:
        expect_setting(f"{subject.output.entry.key}.{key}", budget, rows)
    return f"{rows:,} rows of {seq_len} int32 ids"


def bos(subject: Subject) -> str:
    """Check that each row has the BOS id at its start, and nowhere else."""
    token = subject.tokenizer.bos_id
    is_bos = _rows(subject.contents) == token
    wrong = ~is_bos[:, 0] | is_bos[:, 1:].any(axis=1)
    _expect_none(wrong, f"lack the BOS id {token} at their start, or have it elsewhere")
    return f"each row starts with {token}"


def window_duplicates(subject: Subject) -> str:
    _expect_none(earlier_copies(subject.row_hashes) > 0, "equal an earlier row")
    return "no row is there twice"


def test_overlap(subject: Subject) -> str:
    path = _test_split(subject)
    _expect_none(_also_in(subject, path), f"are in {path.as_posix()}")
    return f"no row is in {path.as_posix()}"


def test_ngrams(subject: Subject) -> str:
    """Check that no row shares too many of its n-grams with the test split."""
    rows, limit = _rows(subject.contents), _window_settings(subject).max_test_overlap
    if rows.shape[1] <= NGRAM:
        raise Skipped(f"Rows of {rows.shape[1]} tokens have no {NGRAM}-grams after their BOS.")
    shares = ngram_shares(rows[:, 1:], _rows(_windows_at(subject, _test_split(subject)))[:, 1:])
    if limit is None:
        raise Skipped(
            f"windows.max_test_overlap is null. {(shares >= 0.5).sum():,} rows have half or more of their "
            f"{NGRAM}-grams in the test split."
        )
    _expect_none(shares >= limit, f"have {limit:.0%} or more of their {NGRAM}-grams in the test split")
    return f"a row has at most {shares.max():.1%} of its {NGRAM}-grams in the test split (limit {limit:.0%})"


def holds_train(subject: Subject) -> str:
    """Check that the corpus has every row of the train split."""
    if not subject.params.holdout:
        raise NotAsked
    train = hashes_of_rows(_windows_at(subject, layout.TRAIN_SPLIT))
    _expect_none(~np.isin(train, subject.row_hashes), "of the train split are not in the corpus")
    return f"it has all {len(train):,} rows of the train split"


def split_counts(subject: Subject) -> str:
    rows, seq_len = _rows(subject.contents).shape
    return subject.expect_metrics({"kept": rows, "seq_len": seq_len})


def corpus_counts(subject: Subject) -> str:
    """Check the corpus's metrics, with its overlaps counted again."""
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
            found[f"overlap_with_{name}"] = int(_also_in(subject, path).sum())
    return subject.expect_metrics(found)


def stream_shape(subject: Subject) -> str:
    expect_dtype(subject, "int32")
    return "one row of int32 ids"


def stream_delimiters(subject: Subject) -> str:
    """Check that the end-of-text id ends the stream's last document."""
    if reason := _why_not_documents(subject):
        raise Skipped(reason)
    stream, token = subject.contents.splits["train"], subject.tokenizer.eos_id
    expect(stream.read(len(stream) - 1)[0] == token, f"Its last document lacks the end-of-text id {token}.")
    return f"{token} ends each of {subject.scans['train'].rows:,} documents"


def stream_duplicates(subject: Subject) -> str:
    """Check that documents recur only as often as their sources' settings say."""
    tokenizer, copies = subject.tokenizer, Counter[bytes]()
    for batch in subject.contents.splits["train"].batches(tokenizer.eos_id):
        copies.update(digests(batch.ids, batch.offsets))
    # The sources come in order, so the numbers of copies must come in the order of their settings.
    # Each `in` consumes the iterator up to its match.
    repeats = iter(subject.settings.sources.values())
    if not all(times in repeats for times, _ in groupby(copies.values())):
        if not is_lossless(tokenizer):
            raise Skipped(f"Some documents recur, but {tokenizer.path} gives some unequal texts equal ids.")
        found = ", ".join(f"{count:,} × {times}" for times, count in Counter(copies.values()).most_common(5))
        raise Failed(f"Its documents are not repeated as communication.sources says (it has {found}).")
    return f"{len(copies):,} distinct documents, repeated only as communication.sources says"


def stream_origins(subject: Subject) -> str:
    """Check the origins by document, or by their total where the stream marks no documents."""
    if _marks_documents(subject):
        return origin_lengths(subject)
    listed = sum(int(to_numpy(part["tokens"]).sum()) for part in subject.origins("train").parts([]))
    return f"all {listed:,} tokens have an origin"


def stream_counts(subject: Subject) -> str:
    """Check a stream's metrics against its content, its settings and the sum of its parts."""
    metrics, length = subject.metrics, len(subject.contents.splits["train"])
    settings = subject.settings
    expect_setting(
        f"{subject.name}.sources",
        {name: times for name, times in settings.sources.items() if times},
        {name: source["repeats"] for name, source in metrics["sources"].items()},
    )
    found = {"tokens": length}
    if _marks_documents(subject):
        found["documents"] = subject.scans["train"].rows
    parts = {key: metrics.get("base", {}).get(key, 0) for key in ("documents", "tokens")}
    for source in metrics["sources"].values():
        parts["documents"] += source["kept"] * source["repeats"]
        parts["tokens"] += source["tokens"]
    for key, total in parts.items():
        where = subject.metrics_path.as_posix()
        expect(total == metrics[key], f"{where}: {key} is {metrics[key]}, but its parts add up to {total}.")
    return subject.expect_metrics(found)


def reads_as_text(subject: Subject) -> str:
    """Check that samples of the artifact read as text, in any language and with any tokenizer."""
    if (seq_len := subject.contents.seq_len) and seq_len < _SHORTEST_ROW:
        raise Skipped(f"Rows of {seq_len} tokens are too short to tell text from shuffled tokens.")
    tokenizer = subject.tokenizer if subject.tokenizer_path.exists() else None
    random, verdicts, first = np.random.default_rng(0), Counter[Verdict](), dict[Verdict, str]()
    samples = _WINDOW_SAMPLES if subject.kind == "windows" else _SAMPLES
    is_exact = tokenizer is not None and is_lossless(tokenizer)
    for name, split in subject.contents.splits.items():
        count = min(math.ceil(len(split) / _SAMPLE_TOKENS), max(samples, 2 * len(split.files)), _MOST_SAMPLES)
        starts = np.linspace(0, max(0, len(split) - _SAMPLE_TOKENS), count, dtype=np.int64)
        for number, start in enumerate(starts.tolist()):
            ids, strict = split.read(start, start + _SAMPLE_TOKENS), number % _ENCODED_AGAIN == 0
            verdict = judge(ids, tokenizer, random, strict=strict and is_exact)
            verdicts[verdict] += 1
            first.setdefault(verdict, f"The first is at {_place(subject, name, start)}.")
    shuffled_on_purpose = subject.name == "quality" and subject.settings.shuffle == "tokens"
    cause = " quality.shuffle is `tokens`." if shuffled_on_purpose else ""
    total, looks_shuffled = verdicts.total(), "samples look like shuffled tokens, or another tokenizer's."
    if verdicts["shuffled"]:
        raise Failed(f"{verdicts['shuffled']} of {total} {looks_shuffled} {first['shuffled']}{cause}")
    # Without the tokenizer, one sample of random words or keys would look the same.
    expect(verdicts["no order"] <= total / 2, f"{verdicts['no order']} of {total} {looks_shuffled}{cause}")
    if verdicts["text"] == 0:
        expect(not shuffled_on_purpose, f"No sample reads as text.{cause}")
        raise Skipped("It has too few tokens, or too few kinds of them, to tell text from shuffled tokens.")
    rest = ", and the rest are unclear" if verdicts["text"] < total else ""
    return f"{verdicts['text']} of {total} samples read as text{rest}"


def judge(
    ids: Ids, tokenizer: Tokenizer | None, random: np.random.Generator, *, strict: bool = False
) -> Verdict:
    """Judge a sample by comparing it with a shuffled copy of itself.

    Text differs from the copy in two ways: its pairs of neighbours recur, and it gives the same ids when it
    is decoded and encoded again. Either one clears a sample. But pairs recur in the ids of another tokenizer
    too, so a `strict` sample must pass the second test wherever that test can tell.
    """
    control = random.permutation(ids)
    (recurrence, _), (by_chance, distinct) = _recurrence(ids), _recurrence(control)
    # The difference is a G statistic, whose variance grows with the distinct or the repeated pairs,
    # whichever are fewer. This bound is five standard deviations or more.
    has_order = recurrence - by_chance > 20 * np.sqrt(min(distinct, len(ids) - distinct) + 1)
    if ids.min() < 0 or (tokenizer and ids.max() >= tokenizer.vocab_size):
        tokenizer = None
    if has_order and not (strict and tokenizer):
        return "text"
    if tokenizer is None:
        return "no order" if len(ids) >= _SAMPLE_TOKENS // 2 and distinct >= _ENOUGH_PAIRS else "unclear"
    breaks, by_chance = _breaks(ids, tokenizer), _breaks(control, tokenizer)
    if by_chance < _ENOUGH_BREAKS:
        return "text" if has_order else "unclear"
    return "shuffled" if breaks > by_chance / 2 else "text"


def _window_settings(subject: Subject) -> WindowSettings:
    assert subject.params.windows is not None  # params.yaml would have been refused.
    return subject.params.windows


def _test_split(subject: Subject) -> Path:
    return Path(subject.params.corpus.test_split) if subject.params.corpus else layout.TEST_SPLIT


def _rows(contents: Contents) -> Ids:
    return contents.splits["train"].read().reshape(-1, contents.seq_len or 1)


def _windows_at(subject: Subject, path: Path) -> Contents:
    """Open another file of windows, whose rows must be as long as the subject's."""
    contents = open_artifact(pulled(path))
    expect(contents.seq_len == subject.contents.seq_len, f"{path.as_posix()} has rows of another length.")
    return contents


def _also_in(subject: Subject, path: Path) -> Flags:
    return np.isin(subject.row_hashes, hashes_of_rows(_windows_at(subject, path)))


def _expect_none(wrong: Flags, problem: str) -> None:
    expect(not wrong.any(), f"{wrong.sum():,} rows {problem}. The first is row {wrong.argmax()}.")


def _marks_documents(subject: Subject) -> bool:
    return subject.delimiter is not None and not _why_not_documents(subject)


def _why_not_documents(subject: Subject) -> str | None:
    """Say why the end-of-text ids need not mark this stream's documents, if there is a reason."""
    if subject.name == "quality" and subject.settings.shuffle == "tokens":
        return "quality.shuffle is `tokens`, which leaves no documents."
    if subject.name == "quality" and Path(subject.settings.base) != layout.COMMUNICATION:
        return "quality.base is your own stream, which need not mark its documents."
    return None


def _place(subject: Subject, split: str, position: int) -> str:
    seq_len = subject.contents.seq_len
    return f"row {position // seq_len}" if seq_len else f"position {position} of {split}"


def _recurrence(ids: Ids) -> tuple[float, int]:
    """Return how strongly pairs of neighbours recur, and how many distinct pairs there are."""
    wide = ids.astype(np.int64)
    counts = np.unique(wide[:-1] << 32 | wide[1:], return_counts=True)[1]
    return float(2 * (counts * np.log(counts)).sum()), len(counts)


def _breaks(ids: Ids, tokenizer: Tokenizer) -> int:
    """Count the tokens that are lost when the text between markers is decoded and encoded again."""
    is_marker = np.isin(ids, list(tokenizer.markers.values()))
    # A stretch's ends tell nothing: a tokenizer may trim spaces there, and the sample cuts words.
    stretches = [part[1:] for part in np.split(ids, np.flatnonzero(is_marker)) if len(part) > 3]
    again = tokenizer.encode([tokenizer.decode(stretch) for stretch in stretches]).to_lists()
    return sum(
        (Counter(stretch[1:-1].tolist()) - Counter(encoded)).total()
        for stretch, encoded in zip(stretches, again, strict=True)
    )


ROWS = TOKEN_CHECKS | {
    "shape": window_shape,
    "bos": bos,
    "text": reads_as_text,
    "duplicates": window_duplicates,
    "counts": split_counts,
}
TEST: dict[str, Check] = {"scored": within_scored}
TRAIN: dict[str, Check] = {
    "test_overlap": test_overlap,
    "test_ngrams": test_ngrams,
    "held_out": held_out_of_tokens,
}
CORPUS = TRAIN | {"holds_train": holds_train, "counts": corpus_counts}
STREAM = TOKEN_CHECKS | {
    "shape": stream_shape,
    "delimiters": stream_delimiters,
    "text": reads_as_text,
    "held_out": held_out_of_tokens,
    "origins": stream_origins,
    "counts": stream_counts,
}
COMMUNICATION: dict[str, Check] = {"duplicates": stream_duplicates}
