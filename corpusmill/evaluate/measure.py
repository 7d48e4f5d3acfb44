"""Train either model on a candidate's sample, measure it on the targets, and give an interval.

The interval covers all that was left to chance. Three variances add up: that of the scored documents, that of
the training documents, and that of the seeds. The second comes from a jackknife, which leaves out one group
of documents at a time. It needs no spare text, so it holds for a candidate that is used whole. A document is
in the same group in every candidate, so what the candidates share cancels.
"""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from corpusmill.core.arrays import Floats, Ids, Ragged, earlier_copies, offsets_of, ranks_within, scramble
from corpusmill.core.errors import CorpusmillError, warn
from corpusmill.core.parallel import thread_map
from corpusmill.evaluate.targets import Encoding, Sample, Targets, independent_units
from corpusmill.matching.ngrams import Hashes, ngram_hashes
from corpusmill.settings.evaluation import FEWEST_TOKENS, Budget

Model = Literal["ngram", "transformer"]
Verdict = Literal["baseline", "better", "worse", "within_noise"]
Counts = NDArray[np.int32]  # one for each token, then one for each entry of the table, then a 0

CONFIDENCE = 0.95
GROUPS = 20  # The jackknife divides the training documents into this many.
_FEWEST_GROUPS = 3
_CURVE_GROUPS = (1, 2, 4, 7, 11, 15)  # The learning curve has a point after each of these counts of groups.
_TRANSFORMER_SCORINGS = 4
_MUCH_LEAKED = 0.3  # With more of a sample left out than this share, the user is told.

_PRIOR_SCALE = 3  # This is near the best for bytes and for vocabularies of 2,000 to 50,000 alike.
_TOKEN_PRIOR = 0.5
_COPIED_SHARE = 0.15  # This much probability goes to what followed the same context in the passage.
_TOKENS_AT_ONCE = 1 << 16


@dataclass(frozen=True)
class Measurement:
    """The bits that a trained model needs. The last axis of each array is the scored units."""

    bits: Floats  # a row for each seed
    shifts: Floats  # a row for each group of training documents: what replacing it by others would change
    filled_groups: int
    curve: dict[int, Floats]  # the bits after fewer tokens


@dataclass(frozen=True)
class Difference:
    """A difference in bits per byte, with its interval. Below 0, the candidate beats the baseline."""

    value: float
    low: float
    high: float

    @property
    def verdict(self) -> Verdict:
        return "better" if self.high < 0 else "worse" if self.low > 0 else "within_noise"


def quick_tokens(encoding: Encoding, model: Model = "ngram") -> int:
    """Return the default budget, which takes seconds for n-grams and minutes for the transformer."""
    if model == "transformer":
        return 1_000_000
    return 5_000_000 if encoding.tokenizer else 10_000_000


def require_text(name: str, sample: Sample) -> None:
    """Refuse a sample that is too small to train on, and warn if much of it was scored text."""
    share = sample.leaked_bytes / max(sample.drawn_bytes, 1)
    leaked = f"{share:.0%} of its text is scored, or is a copy of scored text, and is not trained on"
    mend = "Hold out fewer of its documents, or score another source."
    if sample.tokens < FEWEST_TOKENS:
        cause = f"{leaked}. {mend}" if share > _MUCH_LEAKED else "give it more text."
        raise CorpusmillError(
            f"{name} has {sample.tokens} tokens to train on, and needs {FEWEST_TOKENS}: {cause}"
        )
    if share > _MUCH_LEAKED:
        warn(f"{name}: {leaked}. {mend}")


def ngram_model(targets: Targets) -> "NgramModel":
    return NgramModel.for_scoring(targets.passages, targets.encoding.vocab_size)


def measure_ngrams(name: str, sample: Sample, model: "NgramModel", targets: Targets) -> Measurement:
    """Train the n-gram model on a sample and score it, with a jackknife and a learning curve."""
    group_of = independent_units(sample.documents, sample.hashes) % np.uint64(GROUPS)
    sizes = np.bincount(group_of.astype(np.int64), sample.passages.lengths, GROUPS)
    if np.count_nonzero(sizes) < _FEWEST_GROUPS:
        raise CorpusmillError(
            f"{name} has too few documents in its {sample.tokens:,} tokens for an interval. Train on more."
        )
    groups = (sample.passages.take(np.flatnonzero(group_of == group)).ids for group in range(GROUPS))
    counts = list(thread_map(model.count, groups))
    total = sum(counts[1:], counts[0])

    def bits_without(left_out: range) -> Floats:
        return targets.by_unit(model.bits(total - sum(counts[group] for group in left_out)))

    whole = bits_without(range(0))
    changes = np.array(list(thread_map(bits_without, (range(n, n + 1) for n in range(GROUPS))))) - whole
    # Leaving a group out also costs tokens. A real run has a fixed budget, so that is not sampling noise.
    # Subtract that cost, which is proportional to the log of the share of tokens that remain.
    shrinkage = -np.log1p(-sizes / sample.tokens)
    shifts = changes - np.outer(shrinkage, changes.sum(axis=0) / shrinkage.sum())
    firsts = {int(sizes[:count].sum()): range(count, GROUPS) for count in _CURVE_GROUPS}
    firsts = {tokens: rest for tokens, rest in firsts.items() if 0 < tokens < sample.tokens}
    curve = dict(zip(firsts, thread_map(bits_without, firsts.values()), strict=True))
    return Measurement(whole[None], shifts, int(np.count_nonzero(sizes)), curve)


def measure_transformer(name: str, sample: Sample, ngrams: Measurement, targets: Targets) -> Measurement:
    """Train transformers on a sample and score them.

    The result keeps the n-gram model's jackknife. One of its own would take twenty runs, and drown in their
    noise.
    """
    from corpusmill.evaluate.transformer import pick_device, train_and_score

    budget = Budget.for_one_pass(sample.tokens)
    passages = targets.passages
    texts = Ragged(
        np.delete(passages.ids, passages.offsets[:-1]), passages.offsets - np.arange(len(passages) + 1)
    )
    scorings = min(_TRANSFORMER_SCORINGS, budget.steps)
    runs = train_and_score(
        sample.passages.ids,
        texts,
        start_id=targets.encoding.delimiter,
        vocab_size=targets.encoding.vocab_size,
        budget=budget,
        device=pick_device(),
        setting=name,
        scorings=scorings,
    )
    bits = np.array([[targets.by_unit(row) for row in run.document_bits] for run in runs])
    curve = {sample.tokens * n // scorings: bits[:, n - 1].mean(axis=0) for n in range(1, scorings)}
    return replace(ngrams, bits=bits[:, -1], curve=curve)


def difference(
    baseline: Measurement, candidate: Measurement, targets: Targets, target: int | None = None
) -> Difference:
    """Compare two models on one target, or by default on the mean of all."""
    weights = targets.weights(target)
    by_seed, shifts = candidate.bits - baseline.bits, candidate.shifts - baseline.shifts
    by_unit, groups = by_seed.mean(axis=0), len(shifts)
    jackknife, seeds = (groups - 1) / groups, len(by_seed)
    scored = _scored_variances(by_unit, weights, targets)
    trained = jackknife * float(np.square((shifts * weights).sum(axis=1)).sum())
    if seeds == 1:
        # A chance likeness of a training document to a scored one adds to both variances, so count it once.
        # A transformer borrows the n-gram model's shifts, so its own overlap is unknown and stays in.
        in_both = jackknife * sum(_scored_variances(row, weights, targets) for row in shifts)
        scored, trained = np.maximum(scored - in_both, 0), max(trained, float(np.sum(in_both)))
    # Each part is a variance with its degrees of freedom.
    parts = [*zip(scored, np.bincount(targets.target_of_unit) - 1, strict=True)]
    parts.append((trained, min(baseline.filled_groups, candidate.filled_groups) - 1))
    if seeds > 1:
        parts.append(((by_seed * weights).sum(axis=1).var(ddof=1) / seeds, seeds - 1))
    value, variance = float((by_unit * weights).sum()), float(sum(part for part, _ in parts))
    if variance == 0:
        return Difference(value, value, value)
    # This is the Welch-Satterthwaite equation.
    freedom = variance**2 / sum(part**2 / degrees for part, degrees in parts)
    margin = student_quantile(freedom) * variance**0.5
    return Difference(value, value - margin, value + margin)


def student_quantile(freedom: float) -> float:
    """Return how many standard errors the interval reaches, by Student's t distribution."""
    # With t = √freedom × tan(angle), the density is a power of the angle's cosine.
    angles = np.linspace(0, np.pi / 2, 20_001)
    mass = np.cumsum(np.cos((angles[:-1] + angles[1:]) / 2) ** (freedom - 1))
    return float(freedom**0.5 * np.tan(np.interp(CONFIDENCE * mass[-1], mass, angles[1:])))


def tokens_to_equal(baseline: Measurement, winner: Measurement, tokens: int, targets: Targets) -> int:
    """Find where the winner's curve crosses the baseline's final score, or the curve's first point."""
    weights = targets.weights()
    points = winner.curve | {tokens: winner.bits.mean(axis=0)}
    scores = np.array([(bits * weights).sum() for bits in points.values()])
    scores = np.maximum.accumulate(scores[::-1])  # Noise must not make fewer tokens look enough.
    goal = (baseline.bits.mean(axis=0) * weights).sum()
    return round(float(np.exp(np.interp(goal, scores, np.log(list(points)[::-1])))))


def _scored_variances(by_unit: Floats, weights: Floats, targets: Targets) -> Floats:
    """Estimate each target's variance as that of a ratio of two sums, bits over bytes."""
    target_of = targets.target_of_unit
    units = np.bincount(target_of)
    ratios = np.bincount(target_of, by_unit) / np.bincount(target_of, targets.unit_bytes)
    residuals = (by_unit - targets.unit_bytes * ratios[target_of]) * weights
    variances: Floats = np.bincount(target_of, np.square(residuals)) * units / (units - 1)
    return variances


@dataclass(frozen=True)
class NgramModel:
    """The default model: interpolated n-grams, counted only where the scored text needs them.

    P(token | context) = (count(context, token) + prior × P(token | less context)) / (count(context) + prior)

    The prior grows as count(context) ** 0.75, about as the number of distinct tokens after a context does.
    That is close to Witten-Bell smoothing, but needs nothing except counts. Counts add up, so the model of
    any mix of documents, or of all but some, is a sum or a difference, and needs no training of its own. The
    counts are therefore kept apart from this object.

    Like a transformer, it also copies from earlier in the scored passage. Without that, a name that recurs
    there is paid for each time, and the luck of having trained on it makes every interval a third wider.
    """

    table: "_Table"  # the scored n-grams of two tokens or more
    token_hashes: Hashes
    places: Ids  # [n - 1, position]: where `Counts` has the n-gram that ends at this scored position
    starts: Ids  # the position of each scored passage's delimiter
    copied: NDArray[np.float32]  # the chance that copying gives each scored token
    uncopied_share: NDArray[np.float32]  # the weight that copying leaves to the counts, at each token

    @classmethod
    def for_scoring(cls, passages: Ragged, vocab_size: int) -> "NgramModel":
        """Index the n-grams of these passages.

        Each passage starts with a delimiter, which is not scored. `vocab_size` includes the delimiter.
        """
        token_hashes = scramble(np.arange(1, vocab_size + 1, dtype=np.uint64))
        items, depths = token_hashes[passages.ids], ranks_within(passages.lengths)
        order = 3 if vocab_size > 1000 else 5  # A small vocabulary's tokens are nearly letters.
        sizes = range(2, order + 1)
        ends = [np.flatnonzero(depths >= size - 1) for size in sizes]
        hashes = [ngram_hashes(items, size)[at - size + 1] for size, at in zip(sizes, ends, strict=True)]
        distinct, entries = np.unique(np.concatenate(hashes), return_inverse=True)
        places = np.full((1 + len(sizes), len(items)), vocab_size + len(distinct))
        places[0] = passages.ids
        rows = np.repeat(np.arange(1, len(places)), [len(at) for at in ends])
        places[rows, np.concatenate(ends)] = vocab_size + entries
        return cls(
            _Table.of(distinct), token_hashes, places, passages.offsets[:-1], *_copying(passages, places)
        )

    def untrained(self) -> Counts:
        """Return the counts of a model that has read nothing."""
        return np.zeros(len(self.token_hashes) + len(self.table.hashes), np.int32)

    def count(self, ids: Ids, start: int = 0, stop: int | None = None) -> Counts:
        """Train on `ids[start:stop]` by counting the scored n-grams that end there."""
        vocab_size, stop = len(self.token_hashes), len(ids) if stop is None else stop
        counts = self.untrained()
        for first in range(start, stop, _TOKENS_AT_ONCE):
            last, before = min(first + _TOKENS_AT_ONCE, stop), min(first, len(self.places) - 1)
            counts[:vocab_size] += np.bincount(ids[first:last], minlength=vocab_size)
            items = self.token_hashes.take(ids[first - before : last])
            sizes = range(2, len(self.places) + 1)
            hashes = np.concatenate([ngram_hashes(items[max(before - n + 1, 0) :], n) for n in sizes])
            np.add.at(counts[vocab_size:], self.table.entries(hashes), np.int32(1))
        return counts

    def bits(self, counts: Counts) -> Floats:
        """Return the bits that a model with these counts needs for each scored passage."""
        vocab_size, weights = len(self.token_hashes), counts.astype(np.float32)
        seen = weights.take(self.places[0])
        total = int(counts[:vocab_size].sum()) + _TOKEN_PRIOR * vocab_size
        chances = (seen + _TOKEN_PRIOR) / total
        for places in self.places[1:]:
            contexts, seen = seen[:-1], weights.take(places)
            prior = np.sqrt(np.maximum(contexts, 1))
            prior *= np.sqrt(prior)
            prior *= _PRIOR_SCALE
            chances[1:] *= prior
            chances[1:] += seen[1:]
            chances[1:] /= contexts + prior
        chances *= self.uncopied_share
        chances += self.copied
        chances[self.starts] = 1
        # The steps above round alike on every processor. A logarithm does not, so it gets more digits.
        bits: Floats = -np.add.reduceat(np.log2(chances, dtype=np.float64), self.starts)
        return bits


def _copying(passages: Ragged, places: Ids) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """Compute `copied` and `uncopied_share` from the repeats within each passage.

    The two n-gram lengths below the longest take part, the shorter first.
    """
    depths, order = ranks_within(passages.lengths), len(places)
    passage_keys = np.repeat(np.arange(len(passages)) << 32, passages.lengths)
    seen = {size: earlier_copies(passage_keys + places[size - 1]) for size in range(max(order - 3, 1), order)}
    copied, left = np.zeros(len(depths)), np.ones(len(depths))
    for size in (order - 2, order - 1):
        contexts = np.roll(seen[size - 1], 1) if size > 1 else depths - 1
        share = np.where((contexts > 0) & (depths >= size), _COPIED_SHARE, 0.0)
        copied, left = (1 - share) * copied + share * seen[size] / np.maximum(contexts, 1), (1 - share) * left
    return copied.astype(np.float32), left.astype(np.float32)


@dataclass(frozen=True)
class _Table:
    """A hash table of n-grams. Half of the lookups are hits, and `NgramIndex` would bisect for each."""

    hashes: Hashes  # sorted, then the largest value, at which every walk stops
    firsts: NDArray[np.int32]  # by a hash's top bits: the first entry that may equal it
    shift: np.uint64

    @classmethod
    def of(cls, distinct: Hashes) -> "_Table":
        bits = len(distinct).bit_length() + 1
        shift = np.uint64(64 - bits)
        firsts = offsets_of(np.bincount((distinct >> shift).view(np.int64), minlength=1 << bits))
        return cls(np.append(distinct, ~np.uint64(0)), firsts.astype(np.int32), shift)

    def entries(self, hashes: Hashes) -> Ids:
        """Return the entry of each hash that is in the table, and skip the others."""
        entries = self.firsts.take((hashes >> self.shift).view(np.int64)).astype(np.intp)
        nearest = self.hashes.take(entries)
        behind = np.flatnonzero(nearest < hashes)
        while len(behind):
            entries[behind] += 1
            nearest[behind] = self.hashes.take(entries[behind])
            behind = behind[nearest[behind] < hashes[behind]]
        return entries.take(np.flatnonzero(nearest == hashes))
