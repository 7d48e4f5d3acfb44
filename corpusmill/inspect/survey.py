"""Read documents once, in bounded memory: count them, and keep a random sample for a profile.

A sample holds few pairs of copies, so it can't be searched by itself. Instead, each sampled document is held
against all that come after it. Of n copies, n - 1 have a later one, as n - 1 are dropped by `dedup`.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from corpusmill.chat.chat import turn_offsets
from corpusmill.chat.cleaning import spoken_texts
from corpusmill.core.arrays import (
    Flags,
    Ids,
    as_text_array,
    keep_freed_memory,
    random_numbers,
    to_arrow,
    to_flags,
    to_numpy,
)
from corpusmill.core.documents import column_values
from corpusmill.core.origins import MIXED_FROM
from corpusmill.core.parallel import thread_map
from corpusmill.core.terminal import progress
from corpusmill.curate import answers
from corpusmill.curate.dedup import fingerprints
from corpusmill.curate.minhash import SLOTS, band_keys, band_size
from corpusmill.curate.step import with_field
from corpusmill.curate.web import host_of
from corpusmill.matching.ngrams import NgramIndex, Sieve
from corpusmill.settings.sources import CuratedSource

SAMPLE_DOCUMENTS = 10_000
_SAMPLE_BYTES = 64 << 20  # past which the longest texts keep only their two ends
_COMPARED_CHARS = 1 << 20  # of each text, in the search for copies

_DEDUP = CuratedSource(source="any")  # for its defaults
_BAND_SIZE = band_size(_DEDUP.jaccard)
# Short answers are mostly sound, so they are no fault.
_ANSWER_RULES: dict[str, answers.AnswerRule] = {
    "refusals": answers.refuses,
    "other_assistants": answers.names_another_author,
    "looping_answers": answers.loops,
    "unfinished_answers": answers.is_unfinished,
}
_PRINTS = [
    ("row", np.int64),
    ("priority", np.uint64),  # the sample is the documents with the lowest
    ("bytes", np.int64),
    ("digest", np.uint64),
    ("has_shingles", bool),
    ("signature", np.uint16, (2, SLOTS)),  # without a chat's system turns, and with them
    ("bands", np.uint64, SLOTS // _BAND_SIZE),
]
_SAMPLED = np.dtype(
    [
        *_PRINTS,
        ("has_exact_copy", bool),
        ("has_near_copy", bool),
        ("is_chat", bool),
        ("text", object),  # in UTF-8; of a chat, what is said in it
        ("turns", np.int64),
        ("answer_bytes", np.int64),
        ("faults", object),  # what each rule for answers found, by the setting that turns it on
        ("source", object),
        ("file", object),
        ("line", np.int64),
        ("host", object),
    ]
)

Records = NDArray[np.void]


@dataclass
class Survey:
    """Counts of all documents, and a record for each sampled one, in a random order."""

    sample: Records
    documents: int = 0
    chats: int = 0
    text_bytes: int = 0
    shortest: int = 2**63  # bytes
    longest: int = 0
    text_limit: int = _SAMPLE_BYTES  # the most bytes that the sample has of one text

    def texts(self) -> pa.Array:
        """Return the sampled texts, less any character that a cut has split."""
        return as_text_array([text.decode(errors="ignore") for text in self.sample["text"]])


def survey(tables: Iterable[pa.Table]) -> Survey:
    """Count and sample the documents of these tables."""
    keep_freed_memory()
    found = Survey(np.zeros(0, _SAMPLED))
    with progress("profile") as bar:
        for table, prints in thread_map(_fingerprinted, _numbered(tables)):
            found.documents += len(table)
            found.chats += len(table) - table["turns"].null_count
            found.text_bytes += int(prints["bytes"].sum())
            found.shortest = min(found.shortest, int(prints["bytes"].min()))
            found.longest = max(found.longest, int(prints["bytes"].max()))
            found.sample = _admitted(found.sample, table, prints)
            found.text_limit = _shorten(found.sample["text"], found.text_limit)
            _mark_copies(found.sample, prints)
            bar.update(len(table))
    return found


def _numbered(tables: Iterable[pa.Table]) -> Iterator[tuple[int, pa.Table]]:
    first = 0
    for table in filter(len, tables):
        yield first, table
        first += len(table)


def _fingerprinted(numbered: tuple[int, pa.Table]) -> tuple[pa.Table, Records]:
    first, table = numbered
    prints, texts = np.zeros(len(table), _PRINTS), as_text_array(table["text"])
    prints["row"] = first + np.arange(len(table))
    prints["priority"] = random_numbers(0, "profile", len(table), start=first)
    prints["bytes"] = to_numpy(pc.binary_length(texts))
    if prints["bytes"].max() > _COMPARED_CHARS:
        texts = pc.utf8_slice_codeunits(texts, 0, _COMPARED_CHARS)
    made = fingerprints(with_field(table, "text", texts), near=True, shingle_words=_DEDUP.shingle_words)
    assert made.signatures is not None
    prints["digest"], prints["has_shingles"] = made.digests.view(np.uint64)[::2], made.has_shingles
    prints["signature"] = made.signatures.get()[:, None]
    if made.whole_signatures is not None:
        prints["signature"][:, 1] = made.whole_signatures.get()
    prints["bands"] = band_keys(made.signatures.get(), _BAND_SIZE).T
    return table, prints


def _admitted(sample: Records, table: pa.Table, prints: Records) -> Records:
    """Return the sample, with those of the next documents that have earned a place in it."""
    order = np.argsort(np.concatenate([sample["priority"], prints["priority"]]))[:SAMPLE_DOCUMENTS]
    places = order[order >= len(sample)] - len(sample)
    if not len(places):
        return sample
    new, chosen = np.zeros(len(places), _SAMPLED), table.take(to_arrow(places))
    new[list(prints.dtype.names or ())] = prints[places]
    new["is_chat"], new["line"] = to_flags(chosen["turns"].is_valid()), to_numpy(chosen["line"])
    new["text"] = np.array(spoken_texts(chosen).cast(pa.large_binary()).to_pylist(), object)
    new["file"] = chosen["file"].to_pylist()
    new["source"] = chosen[MIXED_FROM].to_pylist() if MIXED_FROM in chosen.column_names else None
    new["host"] = list(map(host_of, column_values(chosen, "url")))
    if new["is_chat"].any():
        _judge_chats(new, chosen)
    order[order >= len(sample)] = len(sample) + np.arange(len(new))
    return np.concatenate([sample, new]).take(order)


def _judge_chats(records: Records, table: pa.Table) -> None:
    """Measure the answers now, so that the sample need not hold the turns."""
    said = answers.answers_of(table)
    sizes = to_numpy(pc.binary_length(said.written))
    records["answer_bytes"] = np.bincount(said.document, sizes, len(table))
    records["turns"] = np.diff(turn_offsets(table["turns"].combine_chunks()))
    records["faults"] = [{} for _ in records]
    for setting, rule in _ANSWER_RULES.items():
        failed, describe = rule(said)
        for place in np.flatnonzero(failed).tolist():
            records["faults"][said.document[place]].setdefault(setting, describe(place))


def _shorten(texts: NDArray[np.object_], limit: int) -> int:
    """Cut out the middle of the longest texts until all fit, and return the limit that this takes."""
    sizes = np.fromiter(map(len, texts), np.int64)
    while np.minimum(sizes, limit).sum() > _SAMPLE_BYTES:
        limit //= 2
    for place in np.flatnonzero(sizes > limit):
        texts[place] = texts[place][: limit // 2 - 1] + b"\n" + texts[place][-(limit // 2) :]
    return limit


def _mark_copies(sample: Records, prints: Records) -> None:
    """Mark the sampled documents that have a later copy among the next ones."""
    places, others = _last_with_key(sample["digest"][:, None], prints["digest"][:, None])
    sample["has_exact_copy"][places[prints["row"][others] > sample["row"][places]]] = True
    places, others = _last_with_key(sample["bands"], prints["bands"])
    is_open: Flags = sample["has_shingles"][places] & (prints["row"][others] > sample["row"][places])
    places, others = places[is_open], others[is_open]
    agreeing = (sample["signature"][places] == prints["signature"][others]).sum(axis=2).min(axis=1)
    sample["has_near_copy"][places[agreeing >= _DEDUP.jaccard * SLOTS]] = True


def _last_with_key(wanted: NDArray[np.uint64], keys: NDArray[np.uint64]) -> tuple[Ids, Ids]:
    """Pair each row of `wanted`, for each of its keys, with the last row of `keys` that has that key."""
    distinct, from_end = np.unique(keys[::-1], return_index=True)
    places, entries = NgramIndex(distinct, Sieve.of(distinct)).find(np.ascontiguousarray(wanted))
    return places // wanted.shape[1], len(keys) - 1 - from_end[entries] // keys.shape[1]
