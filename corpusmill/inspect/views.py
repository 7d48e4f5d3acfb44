"""Take excerpts of a snapshot or an artifact, by row, by position or by the text that they hold."""

import codecs
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cache, cached_property, partial
from itertools import groupby, islice, repeat
from operator import itemgetter
from pathlib import Path
from typing import Any, get_args

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from corpusmill.artifacts.open import ArtifactKind, Contents, TokenSplit, open_artifact
from corpusmill.artifacts.stream_order import token_permutation
from corpusmill.core.arrays import Ragged, offsets_of, to_arrow, to_numpy
from corpusmill.core.errors import CorpusmillError, warn
from corpusmill.core.files import require
from corpusmill.core.origins import Origin, read_about
from corpusmill.core.parallel import thread_map
from corpusmill.core.snapshots import Piece, Snapshot, open_snapshot
from corpusmill.core.terminal import progress
from corpusmill.inspect.documents import FoundDocument, documents_at, documents_in
from corpusmill.settings.params import Params
from corpusmill.sft.store import open_split
from corpusmill.tokens.tokenizer import Spelling, load_tokenizer

Span = tuple[int, int, int]  # a row, and the bytes of it from start to stop

CHARACTERS_PER_TOKEN = 4  # about that of English, to apply `--context` to plain text

_UNITS = {"windows": "row", "sft": "example", "stream": "position", "shards": "position"}

_OWN_FILES = {"split": "windows", "stream": "stream"}  # the reader for each role that a user's file can have


@dataclass(frozen=True)
class Excerpt:
    """A stretch of an artifact or a snapshot."""

    artifact: str
    split: str | None  # where the artifact has several
    unit: str  # what `index` counts: row, example, position or document
    index: int
    origin: Origin | None
    pieces: list[bytes]  # one for each token; a snapshot's text is cut only where it is marked
    ids: list[int] | None = None
    first: int = 0  # where the ids start: in their row or example, or in the stream
    mask: list[int] | None = None
    marked: range = range(0)  # of the pieces: the position or the text asked for
    cut: tuple[bool, bool] = (False, False)  # whether its row or document goes on before it, and after
    columns: Mapping[str, Any] = field(default_factory=dict)  # the user's
    # In a DPO set: `pair`, `answer` and `prompt_tokens`. In a KTO set: `label`.
    preference: Mapping[str, Any] = field(default_factory=dict)

    def as_json(self) -> dict[str, Any]:
        """Return the excerpt as `show --json` prints it."""
        place = {"artifact": self.artifact, "split": self.split, self.unit: self.index}
        tokens = {"first_token": self.first, "ids": self.ids, "tokens": self.texts()} if self.ids else {}
        return {
            **place,
            "origin": self.origin and asdict(self.origin),
            "text": "".join(self.texts()),
            **tokens,
            **({"mask": self.mask} if self.mask else {}),
            **({"columns": self.columns} if self.columns else {}),
            **self.preference,
        }

    def texts(self) -> list[str]:
        """Decode each piece. A character that spans several tokens goes to the last of them."""
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        return [decoder.decode(piece, i == len(self.pieces)) for i, piece in enumerate(self.pieces, 1)]

    def runs(self, start: int = 0, stop: int | None = None) -> list[tuple[str, bool]]:
        """Join the texts of some pieces into runs, and tell which runs are targets."""
        pairs = list(zip(self.mask or repeat(0), self.texts(), strict=False))[start:stop]
        return [("".join(text for _, text in run), bool(bit)) for bit, run in groupby(pairs, itemgetter(0))]


@dataclass(frozen=True)
class TextView:
    """A snapshot, whose documents are as they were before any tokenizer."""

    name: str
    path: Path
    unit = "document"

    @cached_property
    def snapshot(self) -> Snapshot:
        return open_snapshot(require(self.path))

    def count(self, split: str) -> int:
        if split != "train":
            raise CorpusmillError(f"{self.name} has no splits. Leave out --split.")
        return len(self.snapshot)

    def show(self, split: str, indices: Sequence[int], context: int) -> list[Excerpt]:
        """Return whole documents."""
        documents = documents_at(self.snapshot, indices)
        return [self._excerpt(row, document, [document.text]) for row, document in documents.items()]

    def find(self, text: str, *, ignore_case: bool, limit: int, context: int) -> tuple[int, list[Excerpt]]:
        """Count the occurrences of a text, and return the first `limit` with their context."""
        search = partial(self._search, _pattern_for(text, ignore_case=ignore_case), limit, context)
        total, excerpts, pieces = 0, list[Excerpt](), self.snapshot.pieces
        with progress(self.name, total=len(self.snapshot)) as bar:
            for piece, (count, found) in zip(pieces, thread_map(search, pieces), strict=True):
                total, excerpts = total + count, [*excerpts, *found][:limit]
                bar.update(piece.documents)
        return total, excerpts

    def _search(self, pattern: str, limit: int, context: int, piece: Piece) -> tuple[int, list[Excerpt]]:
        reach, excerpts = context * CHARACTERS_PER_TOKEN, []
        count, spans = _matches(pattern, piece.texts().view(pa.large_binary()), limit)
        if not spans:
            return count, []
        documents = documents_in(self.snapshot.name, piece.read().take(to_arrow([row for row, *_ in spans])))
        for (row, start, stop), document in zip(spans, documents, strict=True):
            text = document.text.encode()
            before, match, after = (part.decode() for part in (text[:start], text[start:stop], text[stop:]))
            parts = [before[max(0, len(before) - reach) :], match, after[:reach]]
            cut = len(before) > reach, len(after) > reach
            excerpts.append(replace(self._excerpt(piece.first + row, document, parts), cut=cut))
        return count, excerpts

    def _excerpt(self, row: int, document: FoundDocument, parts: list[str]) -> Excerpt:
        pieces = [part.encode() for part in parts]
        place = self.name, None, self.unit, row
        return Excerpt(*place, document.origin, pieces, marked=range(1, 2), columns=document.columns)


@dataclass(frozen=True)
class TokenView:
    """A token artifact, or a user's own file of tokens."""

    name: str
    path: Path
    kind: str
    tokenizer: Path
    load: Callable[[Path], Spelling]  # which the views share, so that each tokenizer is spelled once
    has_origins: bool = True  # The user's own files have none.

    @cached_property
    def contents(self) -> Contents:
        return open_artifact(self.path)

    @property
    def unit(self) -> str:
        """The name of what an index counts."""
        return "pair" if self.set_kind == "dpo" else _UNITS[self.kind]

    def count(self, split: str) -> int:
        """Count a split's rows, examples, pairs or positions."""
        if split not in self.contents.splits:
            choices = " or ".join(self.contents.splits)
            raise CorpusmillError(f"{self.name} has no split {split!r}. Choose {choices}.")
        ids = self.contents.splits[split]
        if ids.offsets is None:
            return len(ids)
        return (len(ids.offsets) - 1) // (2 if self.unit == "pair" else 1)

    def show(self, split: str, indices: Sequence[int], context: int) -> list[Excerpt]:
        """Return whole rows or examples, or the document within `context` tokens of each position."""
        offsets = self.contents.splits[split].offsets
        if offsets is None:
            return self._excerpts(split, [range(index, index + 1) for index in indices], context)
        if self.unit == "pair":
            indices = [2 * index + side for index in indices for side in (0, 1)]
        starts = [int(offsets[index]) for index in indices]
        return self._excerpts(split, [range(start, start) for start in starts], int(offsets[-1]))

    def find(self, text: str, *, ignore_case: bool, limit: int, context: int) -> tuple[int, list[Excerpt]]:
        """Search the spelled-out ids, so that it doesn't matter how the text was cut into tokens."""
        pattern = _pattern_for(self._as_stored(text), ignore_case=ignore_case)
        if self.about.get("shuffle") == "tokens":
            warn(f"{self.name} has shuffled tokens, so a text that went into it won't be found.")
        if not pattern:
            return 0, []
        total, excerpts = 0, list[Excerpt]()
        search = partial(self._search, pattern, limit)
        for name, split in self.contents.splits.items():
            places: list[range] = []
            with progress(self.name, total=len(split), unit="token") as bar:
                for size, count, found in thread_map(search, split.placed_batches(self._delimiter)):
                    total, places = total + count, [*places, *found][: limit - len(excerpts)]
                    bar.update(size)
            excerpts += self._excerpts(name, places, context)
        return total, excerpts

    def _as_stored(self, text: str) -> str:
        """Fold or normalize a text as the tokenizer did the data. Return "" if nothing is left."""
        tokenizer, unknown = self.spelling.tokenizer, self.spelling.unknown_ids
        ids = tokenizer.encode([text]).ids
        # Unknown tokens alone would match any other text in a script that the tokenizer lacks.
        if b"".join(self.spelling.of(ids[~np.isin(ids, list(unknown))])).strip():
            return b"".join(self.spelling.of(ids)).decode(errors="ignore")
        warn(f"{self.name} can't hold this text: {tokenizer.path} has no tokens for it.")
        return ""

    def _search(self, pattern: str, limit: int, part: tuple[int, Ragged]) -> tuple[int, int, list[range]]:
        first, batch = part
        try:
            count, spans = _matches(pattern, self.spelling.of_rows(batch), limit)
        except IndexError:
            raise CorpusmillError(
                f"{self.name} has ids that {self.tokenizer.as_posix()} lacks. Run `corpusmill verify`."
            ) from None
        places, bounds = [], {}
        for row, start, stop in spans:
            if row not in bounds:
                bounds[row] = offsets_of(self.spelling.widths[batch.rows(row, row + 1).ids])
            at = first + int(batch.offsets[row])
            begin, end = bounds[row].searchsorted(start, side="right") - 1, bounds[row].searchsorted(stop)
            places.append(range(at + int(begin), at + int(end)))
        return len(batch.ids), count, places

    def _excerpts(self, name: str, places: list[range], context: int) -> list[Excerpt]:
        split, excerpts = self.contents.splits[name], []
        preference = self._preferences(name)
        for place, origin in zip(places, self._origins(split, [p.start for p in places]), strict=True):
            index, whole = split.around(place, self._delimiter, context + 1)
            start, stop = max(whole.start, place.start - context), min(whole.stop, place.stop + context)
            ids = split.read(start, stop)
            excerpt = Excerpt(
                self.name,
                name if self.kind in ("sft", "shards") else None,
                _UNITS[self.kind],
                index,
                origin,
                self.spelling.of(ids),
                ids.tolist(),
                first=start if split.offsets is None else start - whole.start,
                mask=None if split.mask is None else split.mask[start:stop].tolist(),
                marked=range(place.start - start, place.stop - start),
                cut=(start > whole.start, stop < whole.stop),
                preference=preference(index),
            )
            excerpts.append(excerpt)
        return excerpts

    def _preferences(self, split: str) -> Callable[[int], dict[str, Any]]:
        """Return a function that gives an example's pair and side in a DPO set, or its KTO label."""
        if self.set_kind not in ("dpo", "kto"):
            return lambda _: {}
        chats = open_split(self.path, split, any_kind=True)
        if (labels := chats.labels) is not None:
            return lambda example: {"label": bool(labels[example])}
        return lambda example: {
            "pair": example // 2,
            "answer": "rejected" if example % 2 else "chosen",
            "prompt_tokens": len(chats.pair(example // 2)[0]),
        }

    @property
    def set_kind(self) -> str | None:
        """The kind of a chat set. The first release recorded none."""
        return self.contents.manifest.get("kind") if self.kind == "sft" else None

    def _origins(self, split: TokenSplit, positions: list[int]) -> Sequence[Origin | None]:
        if not (self.has_origins and split.origins and positions):
            return [None] * len(positions)
        if not (path := split.origins.path).exists():
            warn(f"{path.as_posix()} has the origins. Get it with `dvc pull {path.as_posix()}`.")
            return [None] * len(positions)
        if self.about.get("shuffle") == "tokens":
            positions = token_permutation(len(split), self.about["seed"])[positions].tolist()
        return split.origins.at(positions)

    @cached_property
    def about(self) -> dict[str, Any]:
        """What the artifact records of itself: its manifest, or else the header of its origins."""
        origins = self.contents.splits["train"].origins if self.has_origins else None
        return self.contents.manifest or (
            read_about(origins.path) if origins and origins.path.exists() else {}
        )

    @cached_property
    def _delimiter(self) -> int | None:
        return self.spelling.tokenizer.roles.get("eos")

    @cached_property
    def spelling(self) -> Spelling:
        path = self.tokenizer
        if not path.exists():
            raise CorpusmillError(
                f"{self.name} can't be decoded without its tokenizer. Get it with "
                f"`dvc pull {path.as_posix()}`."
            )
        tokenizer = self.load(path).tokenizer
        if self.about.get("tokenizer_sha256", tokenizer.sha256) != tokenizer.sha256:
            raise CorpusmillError(
                f"{self.name} was made with another tokenizer than that at {path.as_posix()}. "
                "Run `corpusmill build`, or restore the tokenizer."
            )
        return self.load(path)


View = TokenView | TextView


def spelling_at(tokenizer: Path) -> Spelling:
    return Spelling(load_tokenizer(tokenizer, fast=False))


def list_views(params: Params) -> dict[str, View]:
    """Return all that `show` can open, by name: artifacts, the user's own files of tokens, and sources."""
    outputs, views, load = params.outputs(), dict[str, View](), cache(spelling_at)
    artifacts = [
        (each, each.tokenizer) for each in outputs if each.reader in get_args(ArtifactKind) and each.tokenizer
    ]
    for output, tokenizer in artifacts:
        views[output.name] = TokenView(output.name, output.path, output.reader, tokenizer, load)
    for output, tokenizer in artifacts:
        for own in output.entry.inputs():
            if own.role in _OWN_FILES and own.path not in (each.path for each in outputs):
                name = own.key.rpartition(".")[2]
                views[name] = TokenView(
                    name, own.path, _OWN_FILES[own.role], tokenizer, load, has_origins=False
                )
    for output in outputs:
        if output.reader == "snapshot":
            views[output.name] = TextView(output.name, output.path)
        elif output.reader == "held_out":
            folders = {f"{output.name}/{source}": output.path / source for source in params.held_out}
            # `auto` holds nothing out of a source with one document.
            views |= {
                n: TextView(n, each)
                for n, each in folders.items()
                if each.exists() or not output.path.exists()
            }
    return views


def _pattern_for(text: str, *, ignore_case: bool) -> str:
    """Make a pattern over bytes that Arrow's engine and Python's read alike.

    Any run of white space matches any other, and white space at the ends is left out.
    """

    def character(letter: str) -> str:
        forms = sorted({letter, letter.lower(), letter.upper()}) if ignore_case else [letter]
        escaped = ("".join(f"\\x{byte:02x}" for byte in form.encode()) for form in forms)
        return f"(?:{'|'.join(escaped)})"

    # With the spaces of Unicode that pages and word processors use: no-break, en to hair, and CJK.
    space = r"(?:[ \t\n\v\f\r]|\xc2\xa0|\xe2\x80[\x80-\x8a\xa8\xa9\xaf]|\xe3\x80\x80)+"
    words = re.split("[ \t\n\v\f\r\xa0\u2000-\u200a\u2028\u2029\u202f\u3000]+", text)
    return space.join("".join(map(character, word)) for word in words if word)


def _matches(pattern: str, rows: pa.Array, limit: int) -> tuple[int, list[Span]]:
    """Count the matches in an array of bytes, and return the first places too."""
    counts = to_numpy(pc.count_substring_regex(rows, pattern))
    spans = (
        (row, match.start(), match.end())
        for row in np.flatnonzero(counts).tolist()
        for match in re.finditer(pattern.encode(), rows[row].as_py())
    )
    return int(counts.sum()), list(islice(spans, limit))
