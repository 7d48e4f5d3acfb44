"""Train a byte-level BPE with the vocabulary and merges of `BpeTrainer`."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache, lru_cache, partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import regex
from numpy.typing import NDArray
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers, processors
from tokenizers import Tokenizer as HuggingFaceTokenizer

from corpusmill.bpe import merges as merging
from corpusmill.bpe.merges import (
    BYTES_AT_ONCE,
    Merge,
    WordCounts,
    count_distinct,
    split_counted,
    sum_word_counts,
)
from corpusmill.bpe.tokenizer_json import byte_characters
from corpusmill.chat.templates import chat_template_for
from corpusmill.core.arrays import (
    Ids,
    Ragged,
    as_text_array,
    batches,
    code_points,
    text_buffers,
    texts_from,
    to_numpy,
)
from corpusmill.core.errors import CorpusmillError, budget_missed, warn
from corpusmill.core.files import atomic_folder, write_bytes, write_json
from corpusmill.core.snapshots import Piece, Snapshot
from corpusmill.settings.base import USUAL_NAMES
from corpusmill.tokens.tokenizer import Tokenizer, load_tokenizer

# MERGED How a byte-level BPE splits text into words. No token ever spans two.

_ENDING = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"

# OpenAI's patterns, spelled as in published tokenizer.json files: gigatoken knows them by their text.
PATTERNS = {
    "gpt2": r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+",
    "gpt4": rf"{_ENDING}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}",
    "o200k": (
        rf"{_LEAD}{_UPPER}*{_LOWER}+{_ENDING}?|{_LEAD}{_UPPER}+{_LOWER}*{_ENDING}?"
        rf"|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"
    ),
}


def pre_tokenizer(split: str) -> pre_tokenizers.PreTokenizer:
    if split == "gpt2":  # ByteLevel has GPT-2's pattern built in
        return pre_tokenizers.ByteLevel(add_prefix_space=False)
    words = pre_tokenizers.Split(Regex(PATTERNS[split]), "isolated")
    return pre_tokenizers.Sequence([words, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])


# MERGED Count the words that a split finds in texts, exactly as `tokenizers` finds them.
#
# A regex is too slow to run over all the text, so the text is reduced twice. It is cut before spaces into
# chunks, and only the distinct chunks go on. Each of those has a shape, such as ` Aa's` for ` Émile's`,
# and only the distinct shapes meet the regex.

Bytes = NDArray[np.uint8]

# What stands in a shape for each kind of character that the patterns tell apart. A shape is Latin-1.
_MARK, _LONG_S = "\x01", "\x02"
_STAND_INS = {
    r"[^\s\p{L}\p{N}\p{M}'/]": "!",
    r"[^\S \r\n]": "\t",
    r"\p{N}": "0",
    r"\p{M}": _MARK,
    "ſ": _LONG_S,  # which matches `s` where case is ignored
    r"[\p{Lu}\p{Lt}]": "A",
    r"\p{Ll}": "a",
    r"[\p{Lm}\p{Lo}]": "ª",
}
_MAY_BE_IN_ENDING = np.isin(np.arange(256), list(b"strevmldSTREVMLD"))
_IS_LETTER = np.isin(np.arange(256), list("Aaª".encode("latin-1")))
_ENDS_LETTERS = np.isin(np.arange(256), list(b"!/0 \t\r\n"))
_SHORT_SHAPE = 64  # symbols. Longer shapes seldom come again

_known_symbols = np.zeros(0x110000, np.uint8)  # by code point, and 0 until it is needed


def count_words(texts: pa.Array, split: str) -> WordCounts:
    chunks = count_distinct(map(_chunks, batches(texts, BYTES_AT_ONCE)))
    data, offsets = text_buffers(chunks.words)
    is_first = np.zeros(len(data) + 1, np.bool_)  # of a chunk's bytes
    is_first[offsets] = True
    places, symbols = _shape_symbols(data, is_first[:-1])
    shapes = pc.dictionary_encode(_shapes(symbols, is_first[places]))
    flags = [
        (_remembered_word_starts if len(shape) <= _SHORT_SHAPE else _word_starts)(split, shape)
        for shape in shapes.dictionary.cast(pa.large_binary()).to_pylist()
    ]
    flags_of_shape = texts_from(np.frombuffer(b"".join(flags), np.uint8), text_buffers(shapes.dictionary)[1])
    starts_word = np.zeros(len(data), np.bool_)
    starts_word[places] = text_buffers(flags_of_shape.take(shapes.indices))[0]
    return split_counted(chunks, starts_word)


def mark_share(counted: WordCounts) -> float:
    """The share of combining marks among the characters of the text."""
    data, offsets = text_buffers(counted.words)
    wide = np.flatnonzero(data >= 0xC0)
    marks = wide[_symbols_of(code_points(data, wide)) == ord(_MARK)]
    characters = counted.counts @ to_numpy(pc.utf8_length(counted.words))
    return float(counted.counts[np.searchsorted(offsets, marks, side="right") - 1].sum() / max(1, characters))


def _chunks(texts: pa.Array) -> pa.Array:
    """The texts, cut at places where a word starts in every split, whatever else lies around them."""
    data, offsets = text_buffers(texts)
    before, after = data[:-1], data[1:]
    is_cut = np.zeros(len(data) + 1, np.bool_)
    # Before a space, unless white space may follow. Beyond ASCII, that starts with 0xC2 or 0xE1 to 0xE3.
    is_cut[:-2] = (before == ord(" ")) & (after > ord(" ")) & (after != 0xC2) & (after - 0xE1 > 2)
    is_cut[offsets[1:] - 1] = False  # what follows a text's last byte is another text
    # After a small letter, before white space or punctuation that can't begin an ending such as 's.
    is_cut[1:-1] |= (before - ord("a") < 26) & (after <= ord(".")) & (after != ord("'"))
    is_cut[offsets] = True
    return texts_from(data, np.flatnonzero(is_cut))


def _shape_symbols(data: Bytes, is_first: NDArray[np.bool_]) -> tuple[Ids, Bytes]:
    """The byte at which each symbol of the chunks' shapes starts, and the symbols."""
    symbols = np.frombuffer(bytearray(data).translate(_byte_symbols()), np.uint8)
    wide = np.flatnonzero(data >= 0xC0)
    codes = code_points(data, wide)
    last_bytes = wide + 1 + (codes >= 0x800) + (codes >= 0x10000)
    symbols[wide] = symbols[last_bytes] = _symbols_of(codes)
    # The letters of an ending, such as 'll, stand for themselves.
    endings = (np.flatnonzero(data == ord("'"))[:, None] + [1, 2]).clip(max=len(data) - 1)
    endings = endings[_MAY_BE_IN_ENDING[data[endings]]]
    symbols[endings] = data[endings]

    # No word ends inside a run of one kind of letter, so its first letter stands for it.
    is_kept = (symbols != ord("a")) & (symbols != ord("A")) & (symbols != ord("ª"))
    is_kept[1:] |= symbols[1:] != symbols[:-1]
    is_kept &= data & 0xC0 != 0x80  # the later bytes of a character
    places = np.flatnonzero(is_kept | is_first)
    return places, symbols[places]


def _shapes(symbols: Bytes, is_first: NDArray[np.bool_]) -> pa.Array:
    """The chunks' symbols, cut again where a number or letters end in every split. Far fewer are distinct."""
    before, after = symbols[:-1], symbols[1:]
    is_cut = np.append(is_first, True)
    is_cut[1:-1] |= (before == ord("0")) & (after != ord("0"))
    is_cut[1:-1] |= _IS_LETTER.take(before) & _ENDS_LETTERS.take(after)
    return texts_from(symbols, np.flatnonzero(is_cut))


@cache
def _byte_symbols() -> bytes:
    return _symbols_of(np.arange(128)).tobytes().ljust(256)


def _symbols_of(codes: Ids) -> Bytes:
    """As `tokenizers` classes the characters: other libraries know other versions of Unicode."""
    if len(unknown := codes[_known_symbols[codes] == 0]):
        unknown = np.flatnonzero(np.bincount(unknown))
        shape = _stand_in_normalizer().normalize_str("".join(map(chr, unknown.tolist())))
        _known_symbols[unknown] = np.frombuffer(shape.encode("latin-1"), np.uint8)
    return _known_symbols[codes]


@cache
def _stand_in_normalizer() -> normalizers.Normalizer:
    return normalizers.Sequence([normalizers.Replace(Regex(kind), new) for kind, new in _STAND_INS.items()])


def _word_starts(split: str, shape: bytes) -> bytes:
    """For each symbol, 1 if a word starts at it, and else 0."""
    text = shape.decode("latin-1").replace(_MARK, "\u0301").replace(_LONG_S, "ſ")
    flags = bytearray(len(shape))
    for word in _pattern(split).finditer(text):
        flags[word.start()] = 1
    return bytes(flags)


_remembered_word_starts = lru_cache(1 << 16)(_word_starts)


@cache
def _pattern(split: str) -> "regex.Pattern[str]":
    return regex.compile(PATTERNS[split])


# MERGED Learn the merges of a byte-level BPE from a snapshot: count its words, and then merge their bytes.

ALPHABET = sorted(byte_characters())  # in the order of their ids, which decides ties
_MANY_MARKS = 0.02  # of the characters; Hindi has about 0.3


def learn_merges(
    text: Snapshot, count: int, split: str, once_read: Callable[[], object]
) -> tuple[list[merging.Merge], NDArray[np.int64]]:
    """Up to `count` merges, and how often the text has each token: `ALPHABET`'s, and then the merges'.

    Reading takes every core, and the rest only one. `once_read` is called between the two.
    """

    def parts() -> Iterator[WordCounts]:
        yield from text.map(partial(_words_of, split), "words")
        once_read()

    counted = sum_word_counts(parts())
    if split != "o200k" and (share := mark_share(counted)) > _MANY_MARKS:
        warn(
            f"params.yaml: tokenizer.split is {split}, which never joins a letter to a vowel sign or another "
            f"combining mark, and those are about {share:.0%} of this text. Set tokenizer.split to o200k."
        )
    data, offsets = text_buffers(counted.words)
    token_of_byte = bytes(map(ALPHABET.index, byte_characters()))
    words = Ragged(np.frombuffer(data.tobytes().translate(token_of_byte), np.uint8), offsets)
    learned = merging.learn(words, counted.counts, alphabet=ALPHABET, wanted=count)
    return learned.merges, learned.token_counts


def _words_of(split: str, piece: Piece) -> WordCounts:
    return count_words(piece.texts(), split)


# MERGED Train a byte-level BPE with the vocabulary and merges of `BpeTrainer`, and save it for
# `transformers`.

_UNKNOWN = "<|unk|>"


def train_tokenizer(
    text: Snapshot,
    folder: Path,
    *,
    vocab_size: int,
    special_tokens: list[str],
    meanwhile: Callable[[], object] = lambda: None,
    split: str = "gpt2",
    may_be_smaller: bool = False,
    fast: bool = True,
) -> tuple[Tokenizer, NDArray[np.int64]]:
    """Train, and save to `folder`. Return the tokenizer and each token's count in the text.

    `meanwhile` is other work, which is done in a thread once the trainer leaves cores idle.
    With `may_be_smaller`, a text that can't fill `vocab_size` gives as many entries as it can.
    `fast` is passed to `load_tokenizer`.
    """
    fixed = len(special_tokens) + len(ALPHABET)
    with ThreadPoolExecutor(1) as beside:
        jobs = []
        merges, counts = learn_merges(
            text, vocab_size - fixed, split, lambda: jobs.append(beside.submit(meanwhile))
        )
        jobs[0].result()
    entries = [*special_tokens, *ALPHABET, *(left + right for left, right in merges)]
    if len(entries) < vocab_size and not may_be_smaller:
        raise budget_missed("tokenizer.vocab_size", vocab_size, len(entries), "entries")
    if spelled := set(special_tokens).intersection(entries[len(special_tokens) :]):
        raise CorpusmillError(
            f"params.yaml: tokenizer.special_tokens has {min(spelled)!r}, which is also a token of ordinary "
            "text. Write it like `<|name|>`."
        )
    with atomic_folder(folder) as unfinished:
        _save(unfinished, entries, merges, special_tokens, split)
        tokenizer = load_tokenizer(unfinished, sample=text.sample() if fast else (), fast=fast)
    return tokenizer, np.pad(counts, (len(special_tokens), 0))


def bytes_per_token(tokenizer: Tokenizer, texts: list[str], *, split: str | None = None) -> float:
    """Given the `split` that the tokenizer was trained with, each distinct word is encoded only once."""
    if split is None:
        tokens = len(tokenizer.encode(texts).ids)
    else:
        counted = count_words(as_text_array(texts), split)
        tokens = int(counted.counts @ tokenizer.encode(counted.words).lengths)
    return round(sum(len(text.encode()) for text in texts) / tokens, 4)


def _save(
    folder: Path, entries: list[str], merges: list[Merge], special_tokens: list[str], split: str
) -> None:
    vocab = {entry: token for token, entry in enumerate(entries)}
    tokenizer = HuggingFaceTokenizer(models.BPE(vocab, merges, unk_token=_UNKNOWN))
    tokenizer.pre_tokenizer = pre_tokenizer(split)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.post_processor = processors.ByteLevel(trim_offsets=False)
    tokenizer.add_special_tokens(special_tokens)
    write_bytes(folder / "tokenizer.json", tokenizer.to_str(pretty=True).encode())
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "clean_up_tokenization_spaces": False,
        "unk_token": _UNKNOWN,
    }
    for role, names in USUAL_NAMES.items():
        if present := [name for name in names if name in special_tokens]:
            config[f"{role}_token"] = present[0]
    write_json(folder / "tokenizer_config.json", config)
    if template := chat_template_for(special_tokens):
        write_bytes(folder / "chat_template.jinja", template.encode())
