"""Read the text that a project is scored on, and search for it by words and by origin.

One `Scored` serves a whole run of `verify`, so that each index is built once.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from threading import Lock
from typing import Any

import numpy as np
import pyarrow as pa

from corpusmill.chat.chat import ROLES
from corpusmill.core import layout
from corpusmill.core.arrays import Flags, Ids, Ragged, Texts, as_text_array, offsets_of, to_arrow, to_numpy
from corpusmill.core.errors import CorpusmillError
from corpusmill.core.parallel import thread_map
from corpusmill.core.snapshots import MANIFEST, Piece, Snapshot, open_snapshot, open_source
from corpusmill.settings.params import Params
from corpusmill.settings.scored import OWN_TEST, sets_text_aside
from corpusmill.tokens.tokenizer import Spelling, Tokenizer
from corpusmill.verify.matcher import Leak, LeakFinder
from corpusmill.verify.words import TokenWords, as_texts, expanded

Place = tuple[str, int]  # a file and a line

# An n-gram is boilerplate if so many documents of one source have it, or so many of one set's scored ones.
_IN_A_SOURCE, _AMONG_SCORED = 6, 3
_PIECES_A_ROUND = 8  # of each source, evenly spread, before a doubtful match is judged again
# Characters and spacing that a tokenizer may fold, normalize or drop.
_EASILY_LOST = "".join(map(chr, range(0x800))) + "  e\u0301 ﬁ Ａ 日本語 \u200b\u2028 𝐇👩\U000f0000\r\n\n\n "


@dataclass(frozen=True)
class ScoredPart:
    """The documents that one set took from one source."""

    set_name: str  # held_out, test, shards.NAME, sft or chat_sets.NAME
    snapshot: Snapshot

    @property
    def role(self) -> str | None:
        """What the documents are for. Earlier releases recorded no role, and promised nothing by origin."""
        return self.snapshot.manifest.get("role")

    @cached_property
    def places(self) -> set[Place]:
        return {(row["file"], row["line"]) for row in rows_of(self.snapshot, "file", "line")}


class Scored:
    """The scored documents that are here: `held_out`, the test split's, and those of validation parts."""

    def __init__(self, params: Params) -> None:
        self._params = params
        self._searches: dict[tuple[str | None, bool], Search] = {}

    @cached_property
    def parts(self) -> list[ScoredPart]:
        held = (layout.HELD_OUT / name for name in sorted(self._params.held_out))
        parts = [ScoredPart("held_out", open_snapshot(folder)) for folder in held if folder.exists()]
        if self.has_set_aside:
            for folder in sorted(path.parent for path in layout.SET_ASIDE.glob(f"*/*/{MANIFEST}")):
                parts.append(ScoredPart(folder.parent.name, open_snapshot(folder)))
        return parts

    @cached_property
    def has_set_aside(self) -> bool:
        """Whether the settings ask for a test split or a validation part."""
        return sets_text_aside(self._params)

    @property
    def predates_set_aside(self) -> bool:
        """Whether an earlier release built the project, and so kept only `held_out` out of training."""
        return not (layout.SET_ASIDE_RECORD.exists() or layout.SET_ASIDE.exists())

    def __len__(self) -> int:
        return sum(len(part.snapshot) for part in self.parts)

    def roots(self, source: str) -> set[str]:
        """Return the local, remote and Hub sources whose documents can reach a source."""
        return self._params.made_from(source) & self._params.sources.inputs()

    def by_origin(self, sources: Texts, table: pa.Table) -> list[int]:
        """Return the rows that are scored documents, by the source that each was read from and its place."""
        found, names = [], as_text_array(sources).dictionary_encode()
        for number, source in enumerate(names.dictionary.to_pylist()):
            # Behind a mix, two datasets may have files of the same name. The mix has its own check.
            if len(roots := self.roots(source)) == 1 and (known := self._places.get(roots.pop())):
                is_alike = np.isin(to_numpy(table["line"]), [line for _, line in known])
                rows = np.flatnonzero(is_alike & (to_numpy(names.indices) == number))
                places = places_of(table.select(["file", "line"]).take(to_arrow(rows)))
                found += [row for row, place in zip(rows.tolist(), places, strict=True) if place in known]
        return sorted(found)

    def search(self, decoder: "Decoder | None" = None, *, with_roles: bool = False) -> "Search":
        """Return the search for plain texts, or for those of a decoder. A template writes roles into them."""
        if decoder and decoder.is_lossless:
            decoder = None
        key = (decoder.tokenizer.sha256 if decoder else None, with_roles)
        if key not in self._searches:
            texts, strict = (decoder.as_stored(each) if decoder else each for each in self._texts)
            finder = LeakFinder(texts, strict, ROLES if with_roles else ())
            self._searches[key] = Search(finder, self.parts, decoder)
        return self._searches[key]

    @cached_property
    def _places(self) -> dict[str, set[Place]]:
        places: dict[str, set[Place]] = {}
        for part in self.parts:
            if part.snapshot.manifest.get("by_origin"):
                for root in self.roots(part.snapshot.name):
                    places.setdefault(root, set()).update(part.places)
        return places

    @cached_property
    def _texts(self) -> tuple[pa.Array, pa.Array]:
        """The distinct texts of the scored documents, and the passages of the benchmarks among them."""
        texts, strict = dict[str, None](), dict[str, None]()
        for part in self.parts:
            rows = list(rows_of(part.snapshot, "text", "turns"))
            if part.role == "benchmark":
                strict |= dict.fromkeys(text for row in rows for text in reference_texts(row))
            texts |= dict.fromkeys(_whole_texts(rows))
        return as_text_array(list(texts)), as_text_array(list(strict))


class Search:
    """A finder that sets boilerplate aside.

    It counts the boilerplate in the sources, and never reads the stages' list of it, so a wrong list can hide
    nothing. More text can only show more boilerplate, so the count goes on just while a match is in doubt.
    """

    def __init__(self, finder: LeakFinder, parts: Sequence[ScoredPart], decoder: "Decoder | None") -> None:
        self.finder, self._decoder, self._lock = finder, decoder, Lock()
        # A benchmark has no boilerplate, and the rows of the user's own test split come from no source.
        self._parts = [part for part in parts if part.role != "benchmark" and part.set_name != OWN_TEST]
        self._sources = sorted({part.snapshot.name for part in self._parts})
        names = sorted({name for source in self._sources for name in layout.source_names(source)})
        self.absent = [folder for folder in map(layout.snapshot_path, names) if not folder.exists()]
        self._boilerplate: Flags | None = None  # as far as it has been counted
        self._rounds = self._count_in_rounds()

    def leaks(self, words: Ragged) -> list[Leak]:
        """Find the rows that leak. One is in doubt only while a source of scored text is `absent`."""
        boilerplate = self._boilerplate
        found = self.finder.matches(words, boilerplate)
        while not all(leak.is_certain for leak in found):
            if (more := self._count_past(boilerplate)) is boilerplate:
                return found if self.absent else [replace(leak, is_certain=True) for leak in found]
            boilerplate, found = more, self.finder.matches(words, more)
        return found

    def _count_past(self, known: Flags | None) -> Flags | None:
        """Return the boilerplate of a later round than `known`, or `known` itself if that was the last."""
        with self._lock:  # Several threads search at once, and another may have counted on.
            if self._boilerplate is known:
                try:
                    self._boilerplate = next(self._rounds, known)
                except CorpusmillError:
                    self._rounds = self._count_in_rounds()  # or the next check would find the count finished
                    raise
            return self._boilerplate

    def _count_in_rounds(self) -> Iterator[Flags]:
        """Yield the boilerplate of the scored documents, and then that of ever more of their sources."""
        flags = self.finder.counts([]) > 0
        for part in self._parts:
            flags |= self._counts(part.snapshot.pieces) >= _AMONG_SCORED
        yield flags
        sources = [
            open_source(source).pieces
            for source in self._sources
            if not any(layout.snapshot_path(name) in self.absent for name in layout.source_names(source))
        ]
        totals = [self.finder.counts([]) for _ in sources]
        rounds = math.ceil(max(map(len, sources), default=0) / _PIECES_A_ROUND)
        for first in range(rounds):
            for pieces, total in zip(sources, totals, strict=True):
                total += self._counts(pieces[first::rounds])
                flags = flags | (total >= _IN_A_SOURCE)  # a new array, as other threads read the last
            yield flags

    def _counts(self, pieces: Sequence[Piece]) -> Ids:
        def count(piece: Piece) -> Ids:
            texts = piece.texts()
            return self.finder.counts(self._decoder.as_stored(texts) if self._decoder else texts)

        return reduce(np.add, thread_map(count, pieces), self.finder.counts([]))


class Decoder:
    """A decoder that is fast enough for a whole artifact. Markers and unknown tokens become spaces."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        spelling = Spelling(tokenizer)
        silent = spelling.unknown_ids | set(tokenizer.markers.values())
        pieces = [b" " if token in silent else piece for token, piece in enumerate(spelling.pieces)]
        self._bytes = Ragged(np.frombuffer(b"".join(pieces), np.uint8), offsets_of(list(map(len, pieces))))
        self.words_in = TokenWords(self._bytes).words_in
        self.tokenizer, self.is_lossless = tokenizer, is_lossless(tokenizer)

    def texts(self, rows: Ragged) -> pa.Array:
        """Decode each row. A text may be cut inside a character."""
        return as_texts(expanded(rows, self._bytes))

    def as_stored(self, texts: Texts) -> Texts:
        """Return what would be left of the texts in an artifact of this tokenizer."""
        return texts if self.is_lossless or not len(texts) else self.texts(self.tokenizer.encode(texts))


def is_lossless(tokenizer: Tokenizer) -> bool:
    """Tell whether a tokenizer keeps different texts apart."""
    return tokenizer.decode(tokenizer.encode([_EASILY_LOST]).ids) == _EASILY_LOST


def rows_of(snapshot: Snapshot, *columns: str) -> Iterator[dict[str, Any]]:
    return (row for piece in snapshot.pieces for row in piece.read(columns).to_pylist())


def places_of(table: pa.Table) -> list[Place]:
    return list(zip(table["file"].to_pylist(), table["line"].to_pylist(), strict=True))


def reference_texts(row: dict[str, Any]) -> list[str]:
    """Return the passages by which a benchmark's or a reference's document is sought, the whole first.

    A text of its own, such as the one that `text_field` names, goes before the row's chat.
    """
    turns = row["turns"] or ()
    if row["text"] != "\n".join(turn["content"] for turn in turns):
        return [row["text"]]
    spoken = [turn["content"] for turn in turns if turn["role"] != "system"]
    return ["\n".join(spoken), *spoken]


def _whole_texts(rows: list[dict[str, Any]]) -> Iterator[str]:
    """Yield the texts of one source's documents, without any system turn that several of its chats share."""
    prompts = ({turn["content"] for turn in row["turns"] or () if turn["role"] == "system"} for row in rows)
    uses = Counter(prompt for some in prompts for prompt in some)
    for row in rows:
        turns = row["turns"] or ()
        own = [turn["content"] for turn in turns if turn["role"] != "system" or uses[turn["content"]] == 1]
        if own:
            yield "\n".join(own)
        if not own or row["text"] != "\n".join(turn["content"] for turn in turns):
            yield row["text"]
