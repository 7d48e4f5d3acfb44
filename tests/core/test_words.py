import re
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from corpusmill.core.arrays import Ragged, as_text_array
from corpusmill.matching.ngrams import words_of


def rows(words):
    return Ragged(words.hashes, words.offsets).to_lists()


def same_pattern(hashed, expected):
    """Whether the rows have the same lengths, and equal hashes stand exactly for equal items."""
    pairs = {pair for a, b in zip(hashed, expected, strict=True) for pair in zip(a, b, strict=True)}
    return len(pairs) == len({a for a, _ in pairs}) == len({b for _, b in pairs})


def naive_words(text):
    text = re.sub("[\u0300-\u036f\xad]", "", unicodedata.normalize("NFKD", text)).lower()
    return re.findall(r"[中𠀀]|[^\W_中𠀀]+", text)


PARTS = [*"abAB1 \n\0.’—éÉяЯ中𠀀😀ａﬁ\xad\xa0", "abcdefgh", "bbbbbbb"]
TEXTS = st.lists(st.lists(st.sampled_from(PARTS), max_size=30).map("".join), max_size=8)


@given(TEXTS, st.integers(1, 6))
def test_words_and_shingles_equal_a_naive_split(texts, size):
    words = words_of(as_text_array(["sliced off", *texts]).slice(1))
    expected = [naive_words(text) for text in texts]
    assert same_pattern(rows(words), expected)
    ngrams = [[tuple(row[i : i + size]) for i in range(len(row) - size + 1)] for row in expected]
    assert same_pattern(rows(words.shingles(size)), ngrams)


@given(st.lists(st.text(max_size=20), max_size=6))
def test_a_text_has_the_same_words_alone_and_among_others(texts):
    assert rows(words_of(texts)) == [rows(words_of([text]))[0] for text in texts]


def test_every_byte_of_a_long_word_and_its_place_count():
    blocks = ["a" * 8, "b" * 8, "c" * 8]
    swapped = ["".join(blocks), blocks[0] + blocks[2] + blocks[1], blocks[1] + blocks[0] + blocks[2]]
    variants = ["x" * place + "y" + "x" * (40 - place) for place in range(41)] + swapped
    assert len(set(words_of(variants).hashes.tolist())) == len(variants)


@pytest.mark.parametrize(
    "text", ["Crème brûlée", "がっこうへ いく", "한국어 문장", "ΟΔΟΣ οδός", "ภาษาไทยง่ายนิดเดียว"]
)
def test_case_and_unicode_form_do_not_matter(text):
    forms = [text, text.upper(), text.lower(), unicodedata.normalize("NFD", text)]
    first, *others = rows(words_of(forms))
    assert len(first) >= 2
    assert others == [first] * 3


@pytest.mark.parametrize(
    ("text", "count"),
    [("我爱北京。", 4), ("GPU はカメラ", 5), ("ฉันกินข้าว", 4), ("हिन्दी भाषा", 2), ("한국어 문장", 2)],
)
def test_word_counts_in_other_scripts(text, count):
    assert words_of([text]).counts.tolist() == [count]
