import pickle
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from corpusmill.bpe.tokenizer_json import byte_characters
from corpusmill.core.arrays import as_text_array
from corpusmill.tokens.train import PATTERNS, mark_share, pre_tokenizer, words_in

# Of every kind that a pattern tells apart, and few enough that they often meet.
PARTS = [
    *"aAsStdMx'''   \n\r\t/.,!-19\x00\x01\x02\x1c\x7f\x85\xa0",
    *"ªéÉſKǅʰ日\u0301ि²٣’\u1680\u2003\u2028\u3000\u088f😀𝐀",
    *("'s", "'LL", "'re", "'Ve", "'ſ", "abcdefg", "  ", "\r\n", "123"),
]


def words_of(texts, split):
    counted = pickle.loads(pickle.dumps(words_in(as_text_array(texts), split)))  # as from a cluster
    spelled = [
        word.encode().decode("latin-1").translate(byte_characters()) for word in counted.words.to_pylist()
    ]
    return sorted(zip(spelled, counted.counts.tolist(), strict=True))


def words_of_tokenizers(texts, split):
    splitter = pre_tokenizer(split)
    return sorted(Counter(word for text in texts for word, _ in splitter.pre_tokenize_str(text)).items())


@pytest.mark.parametrize("split", PATTERNS)
@settings(max_examples=100)
@given(st.lists(st.lists(st.sampled_from(PARTS), max_size=12).map("".join) | st.text(), max_size=6))
def test_any_texts_give_the_words_of_tokenizers(split, texts):
    assert words_of(texts, split) == words_of_tokenizers(texts, split)


@pytest.mark.parametrize("split", PATTERNS)
def test_every_pair_of_kinds_gives_the_words_of_tokenizers(split):
    around = [("", ""), ("a", "a"), (" ", " "), ("A'", "s")]
    texts = [start + first + second + end for first in PARTS for second in PARTS for start, end in around]
    assert words_of(texts, split) == words_of_tokenizers(texts, split)


def test_characters_from_all_of_unicode_give_the_words_of_tokenizers():
    codes = [*range(0x800), *range(0x800, 0xD800, 23), *range(0xE000, 0x110000, 499)]
    texts = ["a{0}A{0}1{0}  {0}'{0}".format(chr(code)) for code in codes]
    assert words_of(texts, "o200k") == words_of_tokenizers(texts, "o200k")


def test_the_share_of_marks_counts_every_use_of_a_word():
    assert mark_share(words_in(as_text_array(["कि", "कि", "abcé"]), "gpt2")) == 2 / 8
