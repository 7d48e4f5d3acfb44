"""Train the n-gram model or the tiny transformer on a candidate's sample, and measure it on the targets."""

from dataclasses import replace

import numpy as np

from corpusmill.core.arrays import Floats, Ragged
from corpusmill.core.errors import CorpusmillError, warn
from corpusmill.core.parallel import thread_map
from corpusmill.evaluate.intervals import Measurement
from corpusmill.evaluate.ngram_model import NgramModel
from corpusmill.evaluate.targets import Encoding, Sample, Targets, independent_units
from corpusmill.settings.evaluation import FEWEST_TOKENS, Budget

GROUPS = 20  # The jackknife divides the training documents into this many.
_FEWEST_GROUPS = 3
_CURVE_GROUPS = (1, 2, 4, 7, 11, 15)  # The learning curve has a point after each of these counts of groups.
_TRANSFORMER_SCORINGS = 4
_MUCH_LEAKED = 0.3  # With more of a sample left out than this share, the user is told.


def quick_tokens(encoding: Encoding, model: str = "ngram") -> int:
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


def ngram_model(targets: Targets) -> NgramModel:
    return NgramModel.for_scoring(targets.passages, targets.encoding.vocab_size)


def measure_ngrams(name: str, sample: Sample, model: NgramModel, targets: Targets) -> Measurement:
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
    return replace(ngrams, losses=bits[:, -1], curve=curve)


def tokens_to_equal(baseline: Measurement, winner: Measurement, tokens: int, targets: Targets) -> int:
    """Find where the winner's curve crosses the baseline's final score, or the curve's first point."""
    weights = targets.weights()
    points = winner.curve | {tokens: winner.losses.mean(axis=0)}
    scores = np.array([(bits * weights).sum() for bits in points.values()])
    scores = np.maximum.accumulate(scores[::-1])  # Noise must not make fewer tokens look enough.
    goal = (baseline.losses.mean(axis=0) * weights).sum()
    return round(float(np.exp(np.interp(goal, scores, np.log(list(points)[::-1])))))
