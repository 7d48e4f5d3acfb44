import json
import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from corpusmill.ascii.folding import BOUNDARY, TABLE_FILE, fold, fold_batch
from corpusmill.ascii.make_table import UNICODE_VERSION, make_table
from corpusmill.core.arrays import as_text_array
from tests.ascii import naive

needs_the_tables_unicode = pytest.mark.skipif(
    unicodedata.unidata_version != UNICODE_VERSION, reason="this Python has another Unicode version"
)


def fold_each(texts):
    return fold_batch(texts).tobytes().decode().split(chr(BOUNDARY))[1:-1]


@pytest.mark.parametrize(
    ("text", "folded"),
    [
        ("Łódź Æsir Øre", "lodz aesir ore"),
        ("𝐇𝐞𝐥𝐥𝐨 №5", "hello no5"),
        ("ßẞ æǼ œŒ øǾ ðÐ þÞ łŁ đĐ ħĦ ıİ", "ssss aeae oeoe oo dd thth ll dd hh ii"),
        ("e\u0301 ﬁn Ａ１ Ⅻ", "e fin a1 xii"),
        ("a\r\nb", "a\nb"),
        ("a\rb\x85c\u2028d\u2029e", "a\nb\nc\nd\ne"),
        ("1½ cups", "1 1/2 cups"),
        ("10²", "10 2"),
        ("10²³ x² H₂O (½)", "10 23 x2 h2o (1/2)"),
        ("½2 ²3 ①② 1¹⁄₂ 1\u200b½", "1/2 2 2 3 1 2 1 1/2 1 1/2"),
        ("in 1990.² so¹,²", "in 1990. 2 so1, 2"),
        ("a≠b", "a b"),
        ("well‐known donʼt „hi“", 'well-known don\'t "hi"'),
        ("«a» ‹b› it´s it`s", "\"a\" 'b' it's it's"),
        ("1–2—3−4‑5…", "1-2-3-4-5..."),
        ("[]{}<>（）［］｛｝【】〈〉《》「」『』〔〕〖〗", "()" * 13),
        ("Acme™ $5 & up", "acme 5 up"),
        ("a•b·c\td\xa0e_f日g😀h", "a b c d e f g h"),
        ("a\u200bb\xadc\x00d\x01e\ufefff\u0378g\ud83dh", "abcdefgh"),
        ("  \n a  b \n \n \n\n c \n ", "\na b\n\nc\n"),
        (naive.PUNCTUATION, naive.PUNCTUATION),
        ("日本語", ""),
        ("", ""),
    ],
)
def test_folds(text, folded):
    assert fold(text) == folded


@needs_the_tables_unicode
def test_the_frozen_table_is_what_its_rules_make():
    assert json.loads(TABLE_FILE.read_bytes()) == make_table()


@needs_the_tables_unicode
def test_every_code_point_folds_as_the_naive_version_does():
    assigned = [c for c in naive.EVERY_CHARACTER if unicodedata.category(c) not in ("Cn", "Co")]
    texts = [f"1{character}2" for character in assigned]
    pairs = zip(texts, fold_each(texts), strict=True)
    assert [text for text, folded in pairs if folded != naive.fold(text)] == []
    assert fold("a" + "".join(set(naive.EVERY_CHARACTER) - set(assigned)) + "b") == "ab"


def test_folding_every_code_point_again_changes_nothing():
    folded = fold("".join(naive.EVERY_CHARACTER))
    assert set(folded) == naive.KEPT
    assert fold(folded) == folded


@settings(max_examples=300)
@given(st.lists(naive.awkward_texts, max_size=5))
def test_a_batch_folds_as_its_texts_do_alone(texts):
    folded = fold_each(texts)
    assert folded == [naive.fold(text) for text in texts]
    assert fold_each(folded) == folded


def test_no_rule_reaches_across_texts():
    texts = as_text_array(["sliced off", "a\r", "\nb", "1", "²", "", "é\n\n", "\n"]).slice(1)
    assert fold_each(texts) == ["a\n", "\nb", "1", "2", "", "e\n\n", "\n"]
