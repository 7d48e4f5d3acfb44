"""Whether a curated source still shares a word n-gram with its references.

Words here are cut and lower-cased by ASCII's rules alone. Curation folds more, so whatever this finds
is a document that curation must drop.
"""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from corpusmill.audit.verify.subject import Skipped, Subject, expect, pulled
from corpusmill.core.arrays import Ids, Ragged, Texts, text_buffers, texts_from, to_arrow, to_numpy
from corpusmill.core.parallel import thread_map
from corpusmill.core.snapshots import Piece, open_snapshot
from corpusmill.project import layout

_FOLD = bytes(
    byte if byte > 127 else ord(chr(byte).lower()) if chr(byte).isalnum() else 32 for byte in range(256)
)
_BASE = np.uint64(0xD1342543DE82EF95)
_OTHER = 0  # the number of any word that no reference has, and of the end of a text


def decontaminated(subject: Subject) -> str:
    settings = subject.params.sources.curated[subject.path.name]
    if not settings.decontaminate:
        raise Skipped("It has no `decontaminate` setting.")
    size, names = settings.decontaminate_words, ", ".join(settings.decontaminate)
    references = _words([text for name in settings.decontaminate for text in _reference_texts(name)])
    vocabulary = pc.unique(references.flatten())
    vocabulary = vocabulary.filter(pc.match_substring_regex(vocabulary, r"[\pL\pN]"))
    known = np.sort(_ngrams(_numbered(references, vocabulary).ids, size)[1])
    if len(known) == 0:
        raise Skipped(f"No text of {names} has {size} words with spaces between them.")

    def overlapping(piece: Piece) -> Ids:
        words = _numbered(_words(piece.texts()), vocabulary)
        starts, hashes = _ngrams(words.ids, size)
        shared = starts[known.take(known.searchsorted(hashes), mode="clip") == hashes]
        return np.unique(piece.first + words.offsets.searchsorted(shared, side="right") - 1)

    found = np.concatenate(list(thread_map(overlapping, open_snapshot(subject.path).pieces)))
    problem = f"{len(found):,} documents share {size} words in a row with {names}."
    expect(len(found) == 0, f"{problem} The first is document {found[:1].sum()}.")
    return f"no document shares {size} words in a row with {names}"


def _reference_texts(name: str) -> Iterator[str]:
    for piece in open_snapshot(pulled(layout.snapshot_path(name))).pieces:
        for row in piece.read(["text", "turns"]).to_pylist():
            if row["turns"] is None:
                yield row["text"]
            else:
                yield "\n".join(turn["content"] for turn in row["turns"] if turn["role"] != "system")


def _words(texts: Texts) -> pa.Array:
    data, offsets = text_buffers(texts)
    folded = texts_from(np.frombuffer(data.tobytes().translate(_FOLD), np.uint8), offsets)
    return pc.ascii_split_whitespace(folded)


def _numbered(words: pa.Array, vocabulary: pa.Array) -> Ragged:
    missing = to_arrow(np.array([_OTHER - 1], np.int32))[0]
    numbers = to_numpy(pc.index_in(words.flatten(), value_set=vocabulary).fill_null(missing)) + 1
    return Ragged(numbers, to_numpy(words.offsets).astype(np.int64)).delimited(_OTHER)


def _ngrams(numbers: Ids, size: int) -> tuple[Ids, Ids]:
    """Where each n-gram of reference words starts, and its hash."""
    others = np.append(0, np.cumsum(numbers == _OTHER))
    starts = np.flatnonzero(others[size:] == others[:-size])
    hashes = np.zeros(len(starts), np.uint64)
    for step in range(size):
        hashes = hashes * _BASE + numbers[starts + step].astype(np.uint64)
    return starts, hashes
