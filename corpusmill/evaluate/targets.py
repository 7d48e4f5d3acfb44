"""Choose the text that `compare` and `tune` score, and draw each candidate's training text apart from it."""

from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from corpusmill.core.arrays import (
    Floats,
    Ids,
    Ragged,
    Texts,
    scramble,
    text_buffers,
    texts_from,
    to_arrow,
)
from corpusmill.core.errors import CorpusmillError, warn
from corpusmill.core.parallel import thread_map
from corpusmill.core.snapshots import Snapshot
from corpusmill.core.terminal import progress
from corpusmill.evaluate.intervals import ENOUGH_UNITS, FEWEST_UNITS, Units
from corpusmill.evaluate.passages import Passages, shuffled_passages, without_layout
from corpusmill.matching.held_out import NOTHING_HELD_OUT, HeldOut
from corpusmill.matching.leaks import LeakCheck, can_be_checked
from corpusmill.matching.ngrams import NGRAM, Hashes
from corpusmill.settings.evaluation import BYTES
from corpusmill.tokens.tokenizer import Tokenizer

SCORED_BYTES = 1_000_000  # This much of each target is scored.
FEWEST_DOCUMENTS = 10  # With fewer, an interval has to treat their passages as independent.
_SCORED_PASSAGE_BYTES = 2000  # Passages are short so that no one document decides the score.
_TRAINED_PASSAGE_BYTES = 8192
_READ_AHEAD = 1.5  # A source may have more bytes to a token than the scored text has.
_GUARDED_BYTES = 8_000_000  # This much of a target's scored documents is kept out of training.
_ENOUGH_BYTES = 20_000
_PASSAGES_DECODED = 100
_MEASURED_PIECES, _MEASURED_DOCUMENTS = 8, 128  # These tell what a source spends on layout.


@dataclass(frozen=True)
class Encoding:
    """The unit that the models read: a tokenizer's ids, or UTF-8 bytes in a project with no tokenizer."""

    tokenizer: Tokenizer | None

    @property
    def name(self) -> str:
        return self.tokenizer.path if self.tokenizer else BYTES

    @property
    def delimiter(self) -> int:
        """The id that starts a passage. It follows the vocabulary, as a tokenizer need not have one."""
        return self.tokenizer.vocab_size if self.tokenizer else 256

    @property
    def vocab_size(self) -> int:
        return self.delimiter + 1

    def encode(self, texts: Texts) -> Ragged:
        """Encode each text, with the delimiter before its ids."""
        if self.tokenizer:
            return self.tokenizer.encode(texts).delimited(self.delimiter, before=True)
        data, offsets = text_buffers(texts)
        return Ragged(data.astype(np.int32), offsets).delimited(self.delimiter, before=True)

    def growth_by_layout(self, source: Snapshot) -> float:
        """Estimate how many tokens a source has, as it is stored, for each that the models read."""
        pieces = source.pieces[:: -(-len(source.pieces) // _MEASURED_PIECES)]
        texts = [text for piece in pieces for text in source.sample(_MEASURED_DOCUMENTS, start=piece.first)]
        return len(self.encode(texts).ids) / len(self.encode(without_layout(texts)).ids)


def independent_units(documents: Hashes, passages: Hashes) -> Hashes:
    """Return what an interval may treat as independent: documents if there are enough, else passages."""
    return documents if len(np.unique(documents)) >= FEWEST_DOCUMENTS else passages


@dataclass(frozen=True)
class TargetSource:
    """A source to take scored text from."""

    snapshot: Snapshot
    share: float = 1  # At most this share is scored, since a source that is trained on needs the rest.


@dataclass(frozen=True)
class Targets(Units):
    """The scored passages. A unit's size is its bytes without layout, whatever the tokenizer is."""

    encoding: Encoding
    passages: Ragged
    unit_of_passage: Ids
    document_of_unit: Hashes
    reserved: Hashes  # the scored documents of both halves
    kept_out: HeldOut  # all that the project is scored on
    leaks: LeakCheck

    def by_unit(self, passage_bits: Floats) -> Floats:
        return np.bincount(self.unit_of_passage, passage_bits, len(self.unit_sizes)).astype(np.float64)

    def halves(self) -> tuple["Targets", "Targets"]:
        """Split the units of each target into the even and the odd ones."""
        is_odd = np.arange(len(self.unit_sizes)) % 2 == 1
        return self._only(~is_odd), self._only(is_odd)

    def sizes(self) -> list[dict[str, int]]:
        """Count the documents and the bytes of each scored source."""
        return [
            {"documents": len(np.unique(self.document_of_unit[self.target_of_unit == n])), "bytes": int(size)}
            for n, size in enumerate(np.bincount(self.target_of_unit, self.unit_sizes))
        ]

    def _only(self, units: NDArray[np.bool_]) -> "Targets":
        rows = np.flatnonzero(units[self.unit_of_passage])
        return replace(
            self,
            passages=self.passages.take(rows),
            unit_of_passage=(np.cumsum(units) - 1)[self.unit_of_passage[rows]],
            target_of_unit=self.target_of_unit[units],
            document_of_unit=self.document_of_unit[units],
            unit_sizes=self.unit_sizes[units],
        )


def choose_targets(
    sources: Mapping[str, TargetSource],
    encoding: Encoding,
    *,
    kept_out: HeldOut = NOTHING_HELD_OUT,
    others: Sequence[str] = (),
) -> Targets:
    """Choose the passages to score. No model will train on their documents, or on those of `kept_out`."""
    scored, guarded, documents, units = zip(
        *(_choose_passages(name, source, name in others) for name, source in sources.items()), strict=True
    )
    unit_counts = [int(each.max()) + 1 for each in units]
    unit_of_passage = np.concatenate([each + sum(unit_counts[:n]) for n, each in enumerate(units)])
    texts = pa.concat_arrays(scored)
    passages = encoding.encode(texts)
    _warn_if_lossy(encoding, texts, passages)
    return Targets(
        names=list(sources),
        others=list(others),
        target_of_unit=np.repeat(np.arange(len(sources)), unit_counts),
        unit_sizes=np.bincount(unit_of_passage, np.diff(text_buffers(texts)[1])).astype(np.float64),
        encoding=encoding,
        passages=passages,
        unit_of_passage=unit_of_passage,
        document_of_unit=np.concatenate(documents),
        reserved=np.concatenate(documents),
        kept_out=kept_out,
        leaks=LeakCheck.against(pa.concat_arrays(guarded)),
    )


def _choose_passages(
    name: str, source: TargetSource, is_other: bool
) -> tuple[pa.Array, pa.Array, Hashes, Ids]:
    """Return the scored texts, the text of their documents, each unit's document and each text's unit."""
    passages = shuffled_passages(source.snapshot, _SCORED_PASSAGE_BYTES, "scored").distinct()
    if source.share < 1:
        keys = np.unique(scramble(passages.documents))
        passages = passages[np.isin(scramble(passages.documents), keys[: int(source.share * len(keys)) + 1])]
    places, parts, text_bytes, read = [], [], 0, 0
    for batch, texts in passages.batches(2 * SCORED_BYTES):
        usable = np.flatnonzero(can_be_checked(texts))
        usable = usable[: len(batch[usable].reaching(SCORED_BYTES - text_bytes))]
        places.append(read + usable)
        parts.append(texts.take(to_arrow(usable)))
        read, text_bytes = read + len(batch), text_bytes + int(batch.sizes[usable].sum())
        if text_bytes >= SCORED_BYTES:
            break
    scored = passages[np.concatenate(places)] if places else passages
    keys = independent_units(scored.documents, scored.hashes)
    distinct, firsts, units = np.unique(keys, return_index=True, return_inverse=True)
    more = "Hold out more of it, or score a larger source."
    if len(distinct) < FEWEST_UNITS:
        raise CorpusmillError(
            f"{name} has {len(distinct)} passages of {NGRAM} words or more to score, and an interval takes "
            f"{FEWEST_UNITS}. {more}"
        )
    documents = np.unique(scored.documents)
    if not is_other and (len(documents) < ENOUGH_UNITS or text_bytes < _ENOUGH_BYTES):
        warn(
            f"{name} is too small to tell much: {len(documents)} documents, {text_bytes:,} bytes scored. "
            f"A verdict may hold for these documents alone. {more}"
        )
    is_guarded = np.isin(passages.documents, documents)
    is_guarded &= np.cumsum(np.where(is_guarded, passages.sizes, 0)) <= _GUARDED_BYTES
    is_guarded[np.concatenate(places)] = True
    return pa.concat_arrays(parts), _whole_documents(passages[is_guarded]), scored.documents[firsts], units


def _whole_documents(passages: Passages) -> pa.Array:
    """Join the passages of each document into one text, since a run of words can cross a cut."""
    passages = passages[np.lexsort((passages.parts, passages.rows))]
    data, offsets = text_buffers(passages.read())
    return texts_from(data, np.append(offsets[:-1][np.diff(passages.rows, prepend=-1) != 0], offsets[-1]))


def _warn_if_lossy(encoding: Encoding, texts: pa.Array, passages: Ragged) -> None:
    """Warn of a tokenizer that drops text, since what it drops costs no bits."""
    if encoding.tokenizer is None:
        return
    if len(passages.ids) == len(passages):
        raise CorpusmillError(f"{encoding.name} keeps nothing of the scored text. Name another tokenizer.")
    rows = np.arange(0, len(texts), -(-len(texts) // _PASSAGES_DECODED))
    pairs = zip(passages.take(rows).to_lists(), texts.take(to_arrow(rows)).to_pylist(), strict=True)
    if changed := sum(encoding.tokenizer.decode(ids[1:]).strip() != text.strip() for ids, text in pairs):
        warn(
            f"{encoding.name} is lossy: it changes {changed} of {len(rows)} scored passages tried. What it "
            "drops costs no bits, so no difference in that can show. Compare with a byte-level tokenizer too."
        )


@dataclass(frozen=True)
class Sample:
    """The training text of one candidate: its first passages in drawing order, without scored text."""

    passages: Ragged  # each starts with the delimiter
    documents: Hashes  # of each passage
    hashes: Hashes
    # These three count all that was read for the sample, which may be more than it keeps.
    drawn_bytes: int
    leaked_bytes: int  # left out, as they are scored or held out
    drawn_tokens: int

    @classmethod
    def concatenate(cls, parts: Sequence["Sample"]) -> "Sample":
        nothing = np.zeros(0, np.uint64)
        return cls(
            Ragged.concatenate([part.passages for part in parts]),
            np.concatenate([nothing, *(part.documents for part in parts)]),
            np.concatenate([nothing, *(part.hashes for part in parts)]),
            sum(part.drawn_bytes for part in parts),
            sum(part.leaked_bytes for part in parts),
            sum(part.drawn_tokens for part in parts),
        )

    @property
    def tokens(self) -> int:
        return len(self.passages.ids)

    def head(self, tokens: int) -> "Sample":
        """Take exactly this many tokens, starting again from the first if they run out."""
        if tokens > self.tokens:
            passes, rest = divmod(tokens, self.tokens)
            return Sample.concatenate([*[self] * passes, self.head(rest)])
        count = int(np.searchsorted(self.passages.offsets, tokens))
        passages = Ragged(self.passages.ids[:tokens], np.append(self.passages.offsets[:count], tokens))
        return replace(self, passages=passages, documents=self.documents[:count], hashes=self.hashes[:count])


def training_passages(source: Snapshot) -> Passages:
    """List a source's passages in the order that training draws them."""
    return shuffled_passages(source, _TRAINED_PASSAGE_BYTES, "trained")


def draw(passages: Passages, targets: Targets, tokens: int) -> Sample:
    """Draw the first `tokens` tokens of these passages, or all if there are fewer."""
    parts, drawn = [], 0
    with (
        progress(f"draw {passages.source.name}", total=tokens, unit="token") as bar,
        closing(draw_in_parts(passages, targets, tokens)) as encoded,
    ):
        for part in encoded:
            parts.append(part)
            bar.update(part.tokens)
            if (drawn := drawn + part.tokens) >= tokens:
                break
    return Sample.concatenate(parts).head(min(drawn, tokens))


def draw_in_parts(passages: Passages, targets: Targets, tokens: int) -> Generator[Sample, None, None]:
    """Draw all these passages, a small part at a time. The source is read once for about each `tokens`."""
    bytes_per_token = targets.unit_sizes.sum() / len(targets.passages.ids)
    batches = passages.batches(
        tokens * bytes_per_token * _READ_AHEAD, targets.kept_out.screen_for(passages.source)
    )
    return thread_map(partial(_encode, targets), batches)


def _encode(targets: Targets, batch: tuple[Passages, pa.Array]) -> Sample:
    """Encode a batch of passages, leaving out the text that is scored or held out."""
    passages, texts = batch
    sizes = np.diff(text_buffers(texts)[1])
    free: Ids = np.flatnonzero((sizes > 0) & ~np.isin(passages.documents, targets.reserved))
    cleaned, rows = targets.leaks.clean(texts.take(to_arrow(free)))
    kept, drawn_bytes = passages[free[rows]], int(np.where(sizes > 0, sizes, passages.sizes).sum())
    leaked_bytes = drawn_bytes - len(text_buffers(cleaned)[0])
    encoded = targets.encoding.encode(cleaned) if len(cleaned) else Ragged.from_lists([])
    return Sample(encoded, kept.documents, kept.hashes, drawn_bytes, leaked_bytes, len(encoded.ids))
