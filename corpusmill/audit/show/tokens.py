"""Excerpts of a token artifact, by row or position, or by the text that they hold."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from corpusmill.audit.show.excerpts import Excerpt
from corpusmill.audit.show.pattern import Pattern
from corpusmill.audit.spelling import Spelling
from corpusmill.core.arrays import Ragged, offsets_of
from corpusmill.core.errors import CorpusmillError, warn
from corpusmill.core.origins import read_about
from corpusmill.core.parallel import thread_map
from corpusmill.core.progress import progress
from corpusmill.corpora.streams import token_permutation
from corpusmill.outputs.artifacts import Contents, Split, open_artifact
from corpusmill.outputs.tracing import Origin
from corpusmill.sft.store import open_split
from corpusmill.tokens.tokenizer import load_tokenizer

_UNITS = {"windows": "row", "sft": "example", "stream": "position", "shards": "position"}


@dataclass(frozen=True)
class TokenView:
    name: str
    path: Path
    kind: str
    tokenizer: Path
    has_origins: bool = True  # the user's own files have none

    @cached_property
    def contents(self) -> Contents:
        return open_artifact(self.path)

    @property
    def unit(self) -> str:
        return "pair" if self._set_kind == "dpo" else _UNITS[self.kind]

    def count(self, split: str) -> int:
        """How many rows, examples, pairs or positions there are."""
        if split not in self.contents.splits:
            choices = " or ".join(self.contents.splits)
            raise CorpusmillError(f"{self.name} has no split {split!r}. Choose {choices}.")
        ids = self.contents.splits[split]
        return (
            len(ids) if ids.offsets is None else (len(ids.offsets) - 1) // (2 if self.unit == "pair" else 1)
        )

    def show(self, split: str, indices: Sequence[int], context: int) -> list[Excerpt]:
        """Whole rows or examples, or the document at each position, within `context` tokens of it."""
        offsets = self.contents.splits[split].offsets
        if offsets is None:
            return self._excerpts(split, [range(index, index + 1) for index in indices], context)
        if self.unit == "pair":
            indices = [2 * index + side for index in indices for side in (0, 1)]
        starts = [int(offsets[index]) for index in indices]
        return self._excerpts(split, [range(start, start) for start in starts], int(offsets[-1]))

    def find(self, text: str, *, ignore_case: bool, limit: int, context: int) -> tuple[int, list[Excerpt]]:
        """Search the spelled-out ids, so that it doesn't matter how the text was cut into tokens."""
        pattern = Pattern.of(self._as_stored(text), ignore_case=ignore_case)
        if self._about.get("shuffle") == "tokens":
            warn(f"{self.name} has shuffled tokens, so a text that went into it won't be found.")
        total, excerpts = 0, list[Excerpt]()
        for name, split in self.contents.splits.items() if pattern.regex else ():
            places: list[range] = []
            with progress(self.name, total=len(split), unit="token") as bar:
                for size, count, found in thread_map(
                    partial(self._search, pattern, limit), self._parts(split)
                ):
                    total, places = total + count, [*places, *found][: limit - len(excerpts)]
                    bar.update(size)
            excerpts += self._excerpts(name, places, context)
        return total, excerpts

    def _as_stored(self, text: str) -> str:
        """The text, folded or normalized as the tokenizer did the data. Empty if nothing is left of it."""
        tokenizer, unknown = self._spelling.tokenizer, self._spelling.unknown_ids
        ids = tokenizer.encode([text]).ids
        # Unknown tokens alone would match any other text in a script that the tokenizer lacks.
        if b"".join(self._spelling.of(ids[~np.isin(ids, list(unknown))])).strip():
            return b"".join(self._spelling.of(ids)).decode(errors="ignore")
        warn(f"{self.name} can't hold this text: {tokenizer.path} has no tokens for it.")
        return ""

    def _parts(self, split: Split) -> Iterator[tuple[int, Ragged]]:
        start = 0
        for batch in split.batches(self._delimiter):
            yield start, batch
            start += len(batch.ids)

    def _search(self, pattern: Pattern, limit: int, part: tuple[int, Ragged]) -> tuple[int, int, list[range]]:
        first, batch = part
        try:
            count, spans = pattern.search(self._spelling.of_rows(batch), limit)
        except IndexError:
            raise CorpusmillError(
                f"{self.name} has ids that {self.tokenizer.as_posix()} lacks. Run `corpusmill verify`."
            ) from None
        places, bounds = [], {}
        for row, start, stop in spans:
            if row not in bounds:
                bounds[row] = offsets_of(self._spelling.widths[batch.rows(row, row + 1).ids])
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
                self._spelling.of(ids),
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
        """What each example of a DPO or KTO set is an example of."""
        if self._set_kind not in ("dpo", "kto"):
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
    def _set_kind(self) -> str | None:
        return self.contents.manifest.get("kind") if self.kind == "sft" else None

    def _origins(self, split: Split, positions: list[int]) -> Sequence[Origin | None]:
        if not (self.has_origins and split.origins and positions):
            return [None] * len(positions)
        if not (path := split.origins.path).exists():
            warn(f"{path.as_posix()} has the origins. Get it with `dvc pull {path.as_posix()}`.")
            return [None] * len(positions)
        if self._about.get("shuffle") == "tokens":
            positions = token_permutation(len(split), self._about["seed"])[positions].tolist()
        return split.origins.at(positions)

    @cached_property
    def _about(self) -> dict[str, Any]:
        origins = self.contents.splits["train"].origins if self.has_origins else None
        return self.contents.manifest or (
            read_about(origins.path) if origins and origins.path.exists() else {}
        )

    @cached_property
    def _delimiter(self) -> int | None:
        return self._spelling.tokenizer.roles.get("eos")

    @cached_property
    def _spelling(self) -> Spelling:
        path = self.tokenizer
        if not path.exists():
            raise CorpusmillError(
                f"{self.name} can't be decoded without its tokenizer. Get it with "
                f"`dvc pull {path.as_posix()}`."
            )
        tokenizer = load_tokenizer(path, fast=False)
        if self._about.get("tokenizer_sha256", tokenizer.sha256) != tokenizer.sha256:
            raise CorpusmillError(
                f"{self.name} was made with another tokenizer than that at {path.as_posix()}. "
                "Run `dvc repro`, or restore the tokenizer."
            )
        return Spelling(tokenizer)
