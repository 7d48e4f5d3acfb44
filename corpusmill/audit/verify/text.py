"""Whether a stream or a set of windows still reads as text, in any language and with any tokenizer.

Each sample is held against a shuffled copy of itself. Text differs from that in two ways: its pairs of
neighbours recur, and it gives the same ids when decoded and encoded again. Either one clears a sample.
Pairs recur in the ids of another tokenizer too, so some samples must pass the second test.
"""

from collections import Counter
from typing import Literal

import numpy as np

from corpusmill.audit.verify.outcome import Failed, Skipped, expect
from corpusmill.audit.verify.subject import Subject
from corpusmill.core.arrays import Ids
from corpusmill.tokens.tokenizer import Tokenizer

Verdict = Literal["text", "shuffled", "no order", "unclear"]

_SAMPLE_TOKENS = 8192
_SAMPLES = 128  # of a split, or two for each of its files if that is more
_WINDOW_SAMPLES = 16  # fewer, since windows are quick to build, and their audit should be too
_MOST_SAMPLES = 4096
_ENCODED_AGAIN = 64  # one sample in so many, whatever its pairs show
_ENOUGH_PAIRS = 400  # distinct ones: with fewer, as in a list of digits, text may show no order
_ENOUGH_BREAKS = 25
_SHORTEST_ROW = 16  # a shorter one may be little more than a character that its end cuts
_EASILY_LOST = "".join(map(chr, range(0x800))) + "  e\u0301 ﬁ Ａ 日本語 \u200b\u2028 𝐇👩\U000f0000\r\n\n\n "


def is_lossless(tokenizer: Tokenizer) -> bool:
    """Whether it keeps different texts apart."""
    return tokenizer.decode(tokenizer.encode([_EASILY_LOST]).ids) == _EASILY_LOST


def reads_as_text(subject: Subject) -> str:
    if (seq_len := subject.contents.seq_len) and seq_len < _SHORTEST_ROW:
        raise Skipped(f"Rows of {seq_len} tokens are too short to tell text from shuffled tokens.")
    tokenizer = subject.tokenizer if subject.tokenizer_path.exists() else None
    random, verdicts, first = np.random.default_rng(0), Counter[Verdict](), dict[Verdict, str]()
    samples = _WINDOW_SAMPLES if subject.kind == "windows" else _SAMPLES
    is_exact = tokenizer is not None and is_lossless(tokenizer)
    for name, split in subject.contents.splits.items():
        count = min(-(-len(split) // _SAMPLE_TOKENS), max(samples, 2 * len(split.files)), _MOST_SAMPLES)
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


def _place(subject: Subject, split: str, position: int) -> str:
    seq_len = subject.contents.seq_len
    return f"row {position // seq_len}" if seq_len else f"position {position} of {split}"


def judge(
    ids: Ids, tokenizer: Tokenizer | None, random: np.random.Generator, *, strict: bool = False
) -> Verdict:
    """With `strict`, recurring pairs don't clear a sample that the tokenizer can tell from text."""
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


def _pairs(ids: Ids) -> Ids:
    wide = ids.astype(np.int64)
    return wide[:-1] << 32 | wide[1:]


def _recurrence(ids: Ids) -> tuple[float, int]:
    """How strongly pairs of neighbours recur, and how many distinct pairs there are."""
    counts = np.unique(_pairs(ids), return_counts=True)[1]
    return float(2 * (counts * np.log(counts)).sum()), len(counts)


def _breaks(ids: Ids, tokenizer: Tokenizer) -> int:
    """The tokens that are lost when the text between markers is decoded and encoded again."""
    is_marker = np.isin(ids, list(tokenizer.markers.values()))
    # A stretch's ends tell nothing: a tokenizer may trim spaces there, and the sample cuts words.
    stretches = [part[1:] for part in np.split(ids, np.flatnonzero(is_marker)) if len(part) > 3]
    again = tokenizer.encode([tokenizer.decode(stretch) for stretch in stretches]).to_lists()
    return sum(
        (Counter(stretch[1:-1].tolist()) - Counter(encoded)).total()
        for stretch, encoded in zip(stretches, again, strict=True)
    )
