"""How often `compare` is wrong: on random halves of one source, and on harm planted in one of them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.inputs import reorder_words
from benchmarks.proxy.texts import Texts, shuffled, snapshot_of
from corpusmill.core.arrays import as_text_array, permutation
from corpusmill.evaluate.intervals import Difference, difference
from corpusmill.evaluate.measure import measure_ngrams, ngram_model
from corpusmill.evaluate.targets import (
    Encoding,
    Sample,
    TargetSource,
    choose_targets,
    draw,
    training_passages,
)
from corpusmill.tokens.tokenizer import load_tokenizer

# A domain, how many of its documents, the splits and the plantings. The last shows what more text can tell.
_ROWS = (("web", 1000, 100, 5), ("code", None, 100, 5), ("web", 8000, 10, 3))
_SENTENCES = 40  # to a document in another language


def calibrate(texts: Texts, tokenizer: Path, work: Path) -> None:
    encoding = Encoding(load_tokenizer(tokenizer))
    print(f"| Source | Tokens | False verdicts | Margin / spread | {' | '.join(_harms([]))} |\n{'|---' * 7}|")
    for domain, documents, splits, plantings in _ROWS:
        _print_row(texts, domain, texts.read(domain)[:documents], encoding, work, splits, plantings)


def _harms(sentences: Sequence[str]) -> dict[str, Callable[[list[str]], list[str]]]:
    """Each changes the first of the texts, which are in random order."""
    starts = range(0, len(sentences), _SENTENCES)
    foreign = shuffled([" ".join(sentences[start : start + _SENTENCES]) for start in starts], "foreign")

    def jumble(texts: list[str]) -> list[str]:
        count = len(texts) // 10
        return [*reorder_words(as_text_array(texts[:count]), 1).to_pylist(), *texts[count:]]

    def replace_by_foreign(texts: list[str]) -> list[str]:
        count = len(texts) * 3 // 10
        return [*foreign[:count], *texts[count:]]

    return {
        "10% with shuffled words": jumble,
        "30% in other languages": replace_by_foreign,
        "A third, ten times": lambda texts: texts + 9 * texts[: len(texts) // 3],
    }


def _print_row(
    texts: Texts, domain: str, source: list[str], encoding: Encoding, work: Path, splits: int, plantings: int
) -> None:
    scored = snapshot_of([*texts.read(f"{domain}_examples"), *texts.read(f"{domain}_test")], work / "scored")
    targets = choose_targets({domain: TargetSource(scored)}, encoding)
    model = ngram_model(targets)

    def drawn(texts: list[str], tokens: int = 10**9) -> Sample:
        return draw(training_passages(snapshot_of(texts, work / "trained")), targets, tokens)

    def compared(first: Sample, second: Sample) -> Difference:
        """As `compare` does by default: the smaller is used whole."""
        tokens = min(first.tokens, second.tokens)
        baseline, other = (
            measure_ngrams(domain, each.head(tokens), model, targets) for each in (first, second)
        )
        return difference(baseline, other, targets)

    whole = drawn(source)
    nulls = [compared(*_halves(whole, split)) for split in range(splits)]
    spread = np.sqrt(np.mean([each.value**2 for each in nulls]))
    margin = np.mean([each.high - each.value for each in nulls])
    wrong = sum(each.verdict != "within_noise" for each in nulls)

    harms = _harms(texts.read("languages"))
    caught = np.zeros((len(harms), 2), int)
    for planting in range(plantings):
        order = shuffled(source, f"planting {planting}")
        baseline = drawn(order[::2])
        for row, harm in enumerate(harms.values()):
            # In the baseline's own documents, as a bad step would do, and in those of the other half.
            found = (
                compared(baseline, drawn(harm(half), baseline.tokens)) for half in (order[::2], order[1::2])
            )
            caught[row] += [each.verdict == "worse" for each in found]
    cells = [domain, f"{whole.tokens / 2e6:.1f} million", f"{wrong} of {splits}", f"{margin / spread:.1f}"]
    print(
        "|",
        " | ".join(cells + [f"{own} and {other} of {plantings}" for own, other in caught]),
        "|",
        flush=True,
    )


def _halves(sample: Sample, split: int) -> tuple[Sample, Sample]:
    """By document. They are what `draw` would give for each half, without reading it again."""
    distinct, document_of = np.unique(sample.documents, return_inverse=True)
    is_odd = (permutation(len(distinct), split, "halves") % 2 == 1)[document_of]
    first, second = (
        replace(
            sample,
            passages=sample.passages.take(rows),
            documents=sample.documents[rows],
            hashes=sample.hashes[rows],
        )
        for rows in (np.flatnonzero(is_odd), np.flatnonzero(~is_odd))
    )
    return first, second
