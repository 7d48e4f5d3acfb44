"""Recognise prose in other languages, so that rules which were written for English can judge it fairly.

No model is needed. Another script shows in a text's letters, and another language in Latin letters shows in
its commonest words. English pays only for one glance at its bytes.
"""

import re
from collections import Counter, defaultdict
from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from corpusmill.core.arrays import Flags, Ids, text_buffers, to_arrow, to_booleans, to_numpy
from corpusmill.curate.parts import SPACES, occurrences

SENTENCE_MARK = "[.!?‼‽⁇⁈⁉。．｡！？؟۔։।॥።፧။។]"
_CLOSERS = "\"'”’“»«)\\]」』）】"
# Thai and Lao have no full stop, and put a space after each sentence or long clause.
SENTENCE_END = rf"(?:(?:{SENTENCE_MARK}|།)[{_CLOSERS}]*|[\p{{Thai}}\p{{Lao}}]{{20}})"
END_CHARS = 20  # at the end of a line, which are enough to find that
# Chinese and Japanese put no space between sentences.
NEXT_SENTENCE = rf"{SENTENCE_END}[{SPACES}]+[^{SPACES}]|[。｡！？][{_CLOSERS}]*[^{SPACES}{_CLOSERS}。｡！？]"
# Each of these stands for a syllable, which takes about three letters in English.
SYLLABLE = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}]"

_FIRST_OF_GREEK = 0xCD  # in UTF-8, where all other scripts come after Greek
_NO_OTHER_LETTER = r"(?:[^\pL\pM]|[\p{Latin}\p{Common}\p{Inherited}])+"
# About a word's length of each script that is written without spaces.
_UNSPACED_WORD = (
    r"([\p{Han}\p{Hiragana}\p{Katakana}]{1,2}|[\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}]{1,5})"
)

_FEWEST_SENTENCES, _LONGEST_MEAN_SENTENCE = 2, 100  # words
_FEWEST_STOP_WORDS, _LEAST_STOP_WORD_PERCENT = 3, 3
_WORD = re.compile(r"[^\W\d_]+")
# The commonest words of each language in Latin letters, without those that English lists are full of.
_STOP_WORDS = {
    "af": "die van en het nie te vir wat dat om sy met",
    "az": "və bu ki ilə də bir üçün da isə olan edir sonra",
    "ca": "de la el que els les per amb del una es al",
    "cs": "se na je že ve pro ale jako za si od jsou",
    "cy": "yn yr ar ac ei mae bod wedi gan eu hyn gyda",
    "da": "og er det på til af en som med ikke har der",
    "de": "der die und das den von zu mit ist nicht sich ein auf für im dem",
    "eo": "la de kaj en estas al por ke kun ne pri estis",
    "es": "de la que el en los del se las por una con",
    "et": "ja ei ka oli kui oma mis aga see või ning siis",
    "eu": "eta da ez ere du dira bat izan zen dute baina edo",
    "fi": "ja ei että oli se myös ovat mutta kun tai sekä ole joka",
    "fr": "de la le et les des du un une est que pour dans",
    "ga": "agus na ar le ag sé bhí ní sa atá leis tá",
    "hr": "je da se na za su od sa koji će ne što",
    "hu": "az és hogy nem egy meg csak volt már ez vagy mint",
    "id": "yang dan di dengan untuk ini itu dari dalam tidak pada akan",
    "is": "og að er sem við um til með ekki var það því",
    "it": "di che il la per un del della è non una con",
    "la": "et est ad cum ut non quod qui ab sed quae etiam",
    "lt": "ir kad yra su iš ar tai bet buvo apie savo kaip",
    "lv": "un ir ar par ka kas arī uz lai bet vai tas",
    "mi": "te ki ka ngā nga kei ko mō kia mai ai hei",
    "nl": "de van het een en dat op te voor met zijn niet",
    "no": "og er det på til av en som med ikke har å",
    "pl": "się na nie że jest od po jak dla przez oraz ale",
    "pt": "de que da em para os com um uma não dos na",
    "ro": "de și şi în la cu pe să din care un este",
    "sk": "sa na je že ako aj za si od ale pre sú",
    "sl": "je na se za da ki pa bi tudi ne po še",
    "so": "iyo ka ku oo ay ee ah uu waa soo ayaa la",
    "sq": "të në dhe për që një nga së është ka nuk më",
    "sv": "och att det som en på är av för med till har",
    "sw": "na ya wa kwa ni za katika la kuwa cha hiyo kama",
    "tl": "ang ng sa na mga ay si ito hindi para kung niya",
    "tr": "ve bir bu da de için ile olarak çok daha olan gibi",
    "vi": "và của là có các không được trong cho một với người",
    "yo": "ni ti tí ní àwọn awọn sí pé kò láti fún",
}


def in_another_script(texts: pa.Array) -> Flags:
    """Flag the texts of which letters that are not Latin make up a third of the bytes, or more."""
    data, offsets = text_buffers(texts)
    # Such a letter has up to four bytes, of which the first is high. So few other texts are searched.
    sizes, high = np.diff(offsets), np.diff(np.flatnonzero(data >= _FIRST_OF_GREEK).searchsorted(offsets))
    flags: Flags = 3 * 4 * high >= np.maximum(sizes, 1)
    if flags.any():
        letters = pc.replace_substring_regex(_only(texts, flags), _NO_OTHER_LETTER, "")
        flags[flags] = 3 * to_numpy(pc.binary_length(letters)) >= sizes[flags]
    return flags


def spaced(texts: pa.Array, among: Flags) -> pa.Array:
    """Part the scripts that have no spaces into stretches of a word's length, in the flagged texts."""
    if not among.any():
        return texts
    parted = pc.replace_substring_regex(_only(texts, among), _UNSPACED_WORD, r"\1 ")
    return pc.replace_with_mask(texts, to_booleans(among), parted)


def has_sentences(texts: pa.Array, words: Ids, among: Flags) -> Flags:
    """Flag those of some texts that are made of sentences, as a menu or a list of keywords is not."""
    sentences = 1 + occurrences(texts, NEXT_SENTENCE, among)
    return among & (sentences >= _FEWEST_SENTENCES) & (words <= _LONGEST_MEAN_SENTENCE * sentences)


def has_stop_words(texts: pa.Array, among: Flags) -> Flags:
    """Flag those of some texts that are full of the commonest words of one language other than English."""
    flags = among.copy()
    flags[among] = [_has_stop_words(text) for text in _only(texts, among).to_pylist()]
    return flags


def _has_stop_words(text: str) -> bool:
    # Capitals are left as they are, so that names such as Los Angeles and Le Mans don't count.
    words, languages, found = Counter(_WORD.findall(text)), _languages_of_words(), defaultdict(list)
    for word in words.keys() & languages.keys():
        for language in languages[word]:
            found[language].append(words[word])
    least = _LEAST_STOP_WORD_PERCENT * words.total()
    return any(len(counts) >= _FEWEST_STOP_WORDS and 100 * sum(counts) >= least for counts in found.values())


@cache
def _languages_of_words() -> dict[str, list[str]]:
    languages = defaultdict(list)
    for language, words in _STOP_WORDS.items():
        for word in words.split():
            languages[word].append(language)
    return languages


def _only(texts: pa.Array, flags: Flags) -> pa.Array:
    return texts.take(to_arrow(np.flatnonzero(flags)))
