"""Fingerprints of documents: a hash that exact copies share, and a MinHash signature for near copies."""

from itertools import starmap
from struct import Struct

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from rensa import RMinHash

from corpusmill.core.arrays import Ids, digests, text_buffers
from corpusmill.core.ngrams import Hashes
from corpusmill.core.order import scramble
from corpusmill.core.words import Words
from corpusmill.curate.repeats import find_repeats

# Sixteen bits a slot halve the memory, and add one chance agreement in 65,536.
Signatures = NDArray[np.uint16]

SLOTS = 128
_SEED = 42
_BATCH = 256  # rensa returns Python integers, so few signatures are made at once
_pack_slots = Struct(f"{SLOTS}I").pack  # faster than any way that NumPy has to read a list


def digests_of(texts: pa.Array) -> NDArray[np.void]:
    return np.frombuffer(b"".join(digests(*text_buffers(texts))), "V16")


def short_digests(texts: pa.Array) -> Hashes:
    return digests_of(texts).view("<u8")[::2].copy()


def first_copies(hashes: NDArray[np.void]) -> Ids:
    """For each document, the index of the first with the same text, which may be itself."""
    front, back = np.ascontiguousarray(hashes).view(np.uint64).reshape(-1, 2).T
    repeats = find_repeats(front)
    laters, firsts = repeats.laters, np.repeat(repeats.firsts, repeats.sizes - 1)
    if (differ := back[laters] != back[firsts]).any():
        firsts[differ] = laters[differ][first_copies(hashes[laters[differ]])]
    originals = np.arange(len(hashes))
    originals[laters] = firsts
    return originals


def signatures_of(shingles: Words) -> Signatures:
    signatures = np.empty((len(shingles.counts), SLOTS), np.uint16)
    for start in range(0, len(signatures), _BATCH):
        offsets = shingles.offsets[start : start + _BATCH + 1]
        hashes = shingles.hashes[offsets[0] : offsets[-1]]
        matrix = RMinHash.digest_matrix_from_flat_token_hashes(
            hashes, (offsets - offsets[0]).tolist(), SLOTS, _SEED
        )
        slots = np.frombuffer(b"".join(starmap(_pack_slots, matrix.to_rows())), np.uint32).reshape(-1, SLOTS)
        signatures[start : start + _BATCH] = scramble(slots.astype(np.uint64)) >> np.uint64(48)
    return signatures
