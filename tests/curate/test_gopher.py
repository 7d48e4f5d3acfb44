import re
from collections import Counter

import pyarrow.compute as pc
import pytest
from hypothesis import given
from hypothesis import strategies as st

from corpusmill.curate.gopher import gopher
from tests.curate.batches import batch_of


def failed(texts, *, quality=False, repetition=False):
    rules = list(gopher(batch_of(texts), quality=quality, repetition=repetition))
    return [{name.removeprefix("gopher_") for name, flags, _ in rules if flags[i]} for i in range(len(texts))]


def plain(count, word="word"):
    return " ".join(["The", "and,"] + [word] * (count - 2))


def lines(marked, template):
    return "\n\n".join([template.format(plain(20))] * marked + [plain(20)] * (10 - marked))


# For each rule, a text on its threshold and one just past it.
QUALITY = [
    ("word_count", plain(50), plain(49) + " -"),
    ("word_count", plain(100_000), plain(100_001)),
    ("word_length", plain(60, "cat"), plain(60, "cat") + " an."),
    ("word_length", plain(60, "é" * 10) + " " + "x" * 24, plain(60, "é" * 10) + " " + "x" * 25),
    ("hashes", plain(90) + " #tag" * 10, plain(89) + " #tag" * 11),
    ("ellipses", "so... so… " * 5 + plain(90), "so... so… " * 5 + "so… " + plain(89)),
    ("bullet_lines", lines(9, "  • {}"), lines(10, "  • {}")),
    ("ellipsis_lines", lines(3, "{}... \r"), lines(4, "{}… ")),
    ("words_without_letters", plain(80) + " 1999" * 20, plain(79) + " 1999" * 21),
    ("stop_words", plain(60), plain(60).replace("and", "the")),
]


@pytest.mark.parametrize(("rule", "passing", "failing"), QUALITY, ids=[case[0] for case in QUALITY])
def test_each_quality_rule_at_its_threshold(rule, passing, failing):
    assert failed([passing, failing], quality=True) == [set(), {rule}]


def test_as_in_fineweb_each_mark_is_a_word_without_letters():
    texts = [
        f"{plain(79)} don't {'(word). ' * 6}{last} end" for last in ("1,000.50...", "1,000.50... well-known.")
    ]
    assert failed(texts, quality=True) == [set(), set()]
    assert failed(texts, quality="fineweb") == [set(), {"words_without_letters"}]


def test_a_huge_text_is_dropped_for_its_word_count_without_being_split(curate, monkeypatch):
    sizes, split = [], pc.utf8_split_whitespace
    monkeypatch.setattr(pc, "utf8_split_whitespace", lambda texts: sizes.append(len(texts)) or split(texts))
    texts = [plain(100_001, "wordswords"), "- " * 600_000, plain(100_000, "wordswords")]
    assert curate(texts, gopher_quality=True).found == {1: "100001 words", 2: "0 words"}
    assert sizes == [1]


def naive_repetition(text):
    shares = {}
    for name, separator in (("paragraph", r"\n\s*\n"), ("line", "\n")):
        parts = [part.strip() for part in re.split(separator, text) if part.strip()]
        repeats = [part for index, part in enumerate(parts) if part in parts[:index]]
        shares[f"repeated_{name}s"] = len(repeats), len(parts), 30
        shares[f"repeated_{name}_chars"] = len("".join(repeats)), len(text), 20
    words = text.split()
    for size, percent in zip(range(2, 11), (20, 18, 16, 15, 14, 13, 12, 11, 10), strict=True):
        ngrams = [" ".join(words[i : i + size]) for i in range(len(words) - size + 1)]
        if size <= 4:
            repeated = [(count, len(ngram)) for ngram, count in Counter(ngrams).items() if count > 1]
            count, length = max(repeated, default=(0, 0))
            shares[f"top_{size}gram"] = count * length, len(text), percent
        else:
            covered = {i + k for i, ngram in enumerate(ngrams) if ngram in ngrams[:i] for k in range(size)}
            shares[f"repeated_{size}grams"] = sum(len(words[i]) for i in covered), len(text), percent
    return {name for name, (part, whole, percent) in shares.items() if 100 * part > percent * whole}


PARTS = ["a ", "béé ", "cc\n", "\n", " \n", "dd ee ff gg hh ii jj ", "x" * 40 + " "]


@given(st.lists(st.lists(st.sampled_from(PARTS), max_size=25).map("".join), min_size=1, max_size=5))
def test_repetition_rules_equal_a_naive_version(texts):
    assert failed(texts, repetition=True) == [naive_repetition(text) for text in texts]


def test_repetition_rules_on_prose_that_repeats_more_and_more(prose):
    texts = [prose[0] + separator + prose[0][:cut] for cut in range(0, 600, 7) for separator in (" ", "\n\n")]
    results = failed(texts, repetition=True)
    assert results == [naive_repetition(text) for text in texts]
    assert results[0] == set() and {f"repeated_{size}grams" for size in range(5, 11)} <= results[-1]


def test_ordinary_prose_passes(prose):
    assert sum(map(bool, failed(prose, quality=True, repetition=True))) <= 0.02 * len(prose)
