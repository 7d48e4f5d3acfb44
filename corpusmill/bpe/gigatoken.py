"""Encode with gigatoken, in bounded memory, and only where it agrees with `tokenizers`.

gigatoken is some 50 times faster, but `tokenizers` is the reference: it gets the few words that gigatoken
would get wrong. `gigatoken_limits.py` finds those.
"""

import ctypes
import math
import sys
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from itertools import pairwise
from operator import methodcaller
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from corpusmill.bpe.gigatoken_limits import cut_at, fast_definition, numerals, places_of, rows_with
from corpusmill.core.arrays import Ids, Ragged, batches, offsets_of, text_buffers, texts_from, to_arrow
from corpusmill.core.errors import first_line, warn
from corpusmill.core.parallel import worker_count

Engine = TypeVar("Engine")

# Both limits are multiplied by the number of threads, or by two if there is only one.
# A thread's cache doubles to 128 MB at 1.6 million words.
_MOST_GROWTH = 80 << 20
_SMALL_PROCESS = 256 << 20  # up to this size, growth does no harm

Encode = Callable[[pa.Array], Ragged]

_BYTES_AT_ONCE = 9 << 20  # a snapshot's piece. The engine's memory is checked between calls
_MANY_TOKENS_A_BYTE = 0.4  # English has about 0.25
_FRAGMENT_BYTES = 1 << 19  # a longer text is cut. gigatoken takes over 20 bytes for each byte of a word
_REFERENCE_BYTES = 256  # about this much goes to the reference with each word that needs it
_OVERLAP_TOKENS = 256  # of the windows on a long word
_BYTES_WORTH_BATCHES = 32 << 20  # of text, from which gigatoken's batches repay their start
_CALL_BYTES = 300  # a call for one text costs as much as this much more text


class FastEngine:
    """A tokenizer.json on gigatoken, with the ids of the reference."""

    def __init__(self, parsed: dict[str, Any]) -> None:
        """Take a definition that has been through `hide_markers`."""
        self._definition = fast_definition(parsed)
        self._lock = threading.Lock()  # gigatoken's `encode` fails while any other of its calls runs
        self._bytes_one_by_one = 0
        self._uses_batches = False
        self._tokens_a_byte = 0.0  # of the latest text

    def expect(self, text_bytes: int) -> None:
        """Turn to batches at once if this much text is coming."""
        with self._lock:
            self._uses_batches |= text_bytes >= _BYTES_WORTH_BATCHES

    def encode(self, texts: pa.Array, reference: Encode) -> Ragged:
        parts, firsts = self.encode_fragments(texts, reference)
        return Ragged.collect(parts).joined(firsts)

    def encode_fragments(self, texts: pa.Array, reference: Encode) -> tuple[Iterator[Ragged], Ids]:
        """Return the ids of the texts' fragments, a part at a time, and the offsets of each text's."""
        fragments, firsts = self._definition.cuts.fragments(texts, _FRAGMENT_BYTES)
        # Text that takes many tokens is full of new words, and fills the cache fast.
        size = _BYTES_AT_ONCE // (2 if self._tokens_a_byte > _MANY_TOKENS_A_BYTE else 1)
        return (self._corrected(batch, reference) for batch in batches(fragments, size)), firsts

    def _corrected(self, texts: pa.Array, reference: Encode) -> Ragged:
        """Return gigatoken's ids, with the reference's wherever they may be wrong.

        The reference is slow, so it gets only short fragments of the doubtful texts.
        """
        rows = self._unchecked(texts)
        self._tokens_a_byte = len(rows.ids) / max(1, len(text_buffers(texts)[0]))
        if len(doubtful := self._doubtful(texts, rows)) == 0:
            return rows
        fragments, firsts = self._definition.cuts.fragments(texts.take(to_arrow(doubtful)), _REFERENCE_BYTES)
        parts = self._unchecked(fragments)
        wrong = self._doubtful(fragments, parts)
        parts = parts.with_rows(wrong, reference(fragments.take(to_arrow(wrong))))
        return rows.with_rows(doubtful, parts.joined(firsts))

    def _doubtful(self, texts: pa.Array, rows: Ragged) -> Ids:
        """Find the texts with a character that the engines differ on, or a byte that has no entry."""
        found, stand_in = rows_with(self._definition.disputed, texts), self._definition.first_stand_in
        if stand_in is None or rows.ids.max(initial=0) < stand_in:
            return found
        places = np.flatnonzero(rows.ids >= stand_in)
        return np.union1d(found, np.searchsorted(rows.offsets, places, side="right") - 1)

    def _unchecked(self, texts: pa.Array) -> Ragged:
        places = _around_numerals(texts) if self._definition.splits_numerals else np.zeros(0, np.int64)
        fragments, firsts = cut_at(texts, places)
        return Ragged.collect(self._parts(fragments)).joined(firsts)

    def _parts(self, texts: pa.Array) -> Iterator[Ragged]:
        """Yield the rows in order. A text that could not be cut short is a part of its own."""
        start, long_rows = 0, []
        if self._definition.cuts.run_kinds:  # else no word can be encoded in windows
            long_rows = np.flatnonzero(np.diff(text_buffers(texts)[1]) > 2 * _FRAGMENT_BYTES).tolist()
        for row in long_rows:
            if start < row:
                yield self._call(texts.slice(start, row - start))
            yield self._in_windows(texts.slice(row, 1))
            start = row + 1
        if start < len(texts):
            yield self._call(texts.slice(start))

    def _in_windows(self, text: pa.Array) -> Ragged:
        """Encode one text with a very long word, a window at a time.

        A row of tokens is a BPE's own if each two neighbours are what it makes of their bytes alone. So the
        next window starts at a token near this one's end, and the two join if it begins with that same token.
        """
        data, ids = text_buffers(text)[0], bytearray()
        start, size, expected = 0, _FRAGMENT_BYTES, list[int]()
        while start < len(data):
            end = min(start + size, len(data))
            while end < len(data) and _continues_character(data[end]):
                end += 1
            window = self._call(texts_from(data[start:end], np.array([0, end - start]))).ids
            if expected and window[0] != expected[0]:
                return self._call(text)
            kept, place = (len(window), end) if end == len(data) else self._next_window(window, data, end)
            if kept:
                ids += window[:kept].data
                start, size, expected = place, _FRAGMENT_BYTES, window[kept : kept + 1].tolist()
            else:
                size *= 2
        whole = np.frombuffer(ids, np.int32)
        return Ragged(whole, np.array([0, len(whole)]))

    def _next_window(self, window: Ids, data: Ids, end: int) -> tuple[int, int]:
        """Return how many ids of a window to keep, and where the next starts. Outside a word, keep none."""
        for kept in range(max(1, len(window) - _OVERLAP_TOKENS), len(window) - _OVERLAP_TOKENS // 2):
            tail = self._with_gigatoken(methodcaller("decode", window[kept:]))
            if not _continues_character(tail[0]):
                place = end - len(tail)
                stretch = data[max(0, place - len(tail)) : end].tobytes()
                if stretch.endswith(tail) and self._definition.cuts.is_inside_word(stretch):
                    return kept, place
                break
        return 0, end

    def _call(self, texts: pa.Array) -> Ragged:
        """Encode text by text at first. Batches use every core, but take 0.1 s to start.

        They begin once much text is expected, or has been encoded. The latter doesn't count in a main thread:
        a worker process has one core to itself, and a cache for every core would waste memory.
        """
        with self._lock:
            is_main = threading.current_thread() is threading.main_thread()
            self._uses_batches |= not is_main and self._bytes_one_by_one >= _BYTES_WORTH_BATCHES
            if not self._uses_batches:
                return self._one_by_one(texts)
        return self._as_batch(texts)

    def _one_by_one(self, texts: pa.Array) -> Ragged:
        data, offsets = text_buffers(texts)
        self._bytes_one_by_one += len(data) + _CALL_BYTES * len(texts)
        each = (data[start:end].tobytes() for start, end in pairwise(offsets.tolist()))
        rows = self._with_gigatoken(lambda engine: list(map(engine.backend.encode, each)))
        return Ragged(np.concatenate(rows).view(np.int32), offsets_of(list(map(len, rows))))

    def _as_batch(self, texts: pa.Array) -> Ragged:
        import awkward as ak

        data, offsets = text_buffers(texts)
        characters = ak.contents.NumpyArray(data, parameters={"__array__": "char"})
        batch = ak.contents.ListOffsetArray(
            ak.index.Index64(offsets), characters, parameters={"__array__": "string"}
        )
        # Serial calls to a byte-level model share one cache of words, and so would wait for each other.
        # `None` is parallel except after a fork, which loses gigatoken's threads.
        parallel = None if self._definition.is_byte_level else False
        encode = methodcaller("encode_batch", ak.Array(batch), parallel=parallel)
        rows = self._with_gigatoken(encode).layout
        return Ragged(np.asarray(rows.content.data).view(np.int32), np.asarray(rows.offsets.data))

    def _with_gigatoken(self, work: Callable[[Any], Any]) -> Any:
        import gigatoken

        with borrowed_engine(self, lambda: gigatoken.Tokenizer.from_json(self._definition.json)) as engine:
            return work(engine)


def _continues_character(byte: int) -> bool:
    return byte & 0xC0 == 0x80


def _around_numerals(texts: pa.Array) -> Ids:
    data = text_buffers(texts)[0]
    starts = places_of(numerals(), data)
    # In UTF-8 a character past ASCII has two bytes, three from 0xE0 on, and four from 0xF0 on.
    return np.union1d(starts, starts + 2 + (data[starts] >= 0xE0) + (data[starts] >= 0xF0))


def checked_engine(name: str, build: Callable[[], Engine], agrees: Callable[[Engine], bool]) -> Engine | None:
    """Return the fast engine, or None after a warning that says why the tokenizer `name` can't have it."""
    try:
        if agrees(fast := build()):
            return fast
        reason = "its ids differ from those of `tokenizers` on a sample"
    except Exception as error:  # it refuses in many ways
        reason = first_line(error)
    warn(f"{name}: gigatoken can't be used ({reason}). Encoding with `tokenizers`, which is slower.")
    return None


class _Pool:
    """The engines that this process's threads share."""

    def __init__(self) -> None:
        self.engines: dict[Hashable, Any] = {}
        self.threads: set[int] = set()
        self.in_use = 0
        self.least_memory = math.inf


_pool = _Pool()
_changed = threading.Condition()


@contextmanager
def borrowed_engine(key: Hashable, build: Callable[[], Engine]) -> Iterator[Engine]:
    """Yield the engine of the tokenizer that `key` stands for. Other threads may be using it too.

    Keep no reference to it after the block, and borrow no other inside it.

    An engine caches every distinct word that it meets, with no limit. A new one is slow for about 100 MB of
    text, so engines are replaced only once the process has really grown. No id depends on when that happens.
    """
    with _changed:
        _pool.threads.add(threading.get_ident())
        threads = max(2, min(len(_pool.threads), worker_count()))
        # Waiting frees the old engines before new ones are built.
        while _resident_bytes() > max(_SMALL_PROCESS * threads, _pool.least_memory + _MOST_GROWTH * threads):
            if _pool.in_use:
                _changed.wait()
            else:
                release_engines()
        if key not in _pool.engines:
            _pool.engines[key] = build()
            return_free_memory()
        _pool.least_memory = min(_pool.least_memory, _resident_bytes())
        _pool.in_use += 1
    try:
        yield _pool.engines[key]
    finally:
        with _changed:
            _pool.in_use -= 1
            _changed.notify_all()


def _resident_bytes() -> int:
    import psutil

    return int(psutil.Process().memory_info().rss)


def release_engines() -> None:
    """Drop the engines of this process. None may be in use."""
    _pool.engines.clear()
    _pool.least_memory = math.inf
    return_free_memory()


def return_free_memory() -> None:
    """Return freed memory to the system, or it would raise the limit at each replacement."""
    pa.default_memory_pool().release_unused()
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
