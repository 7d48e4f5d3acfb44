"""What the searches of `tune` share: a scale model of a large run, and a check on unseen text."""

from dataclasses import dataclass

from corpusmill.evaluate.comparison import Comparison, compare_samples
from corpusmill.evaluate.ngram_model import Counts, NgramModel
from corpusmill.evaluate.passages import Passages
from corpusmill.evaluate.samples import Sample, draw
from corpusmill.evaluate.targets import Targets

PRESENT, TUNED = "present", "tuned"


@dataclass(frozen=True)
class Supply:
    """What a source can give: its first tokens, and the size of all of it."""

    sample: Sample
    size: float  # in the encoding's unit; an estimate, unless the sample is all of it

    @classmethod
    def of(cls, passages: Passages, targets: Targets, tokens: int) -> "Supply":
        sample = draw(passages, targets, tokens)
        # A budget in bytes counts no delimiters.
        kept = sample.drawn_tokens if targets.encoding.tokenizer else sample.drawn_bytes - sample.leaked_bytes
        return cls(sample, int(passages.sizes.sum()) * kept / max(sample.drawn_bytes, 1))

    def scaled(self, scale: float) -> Sample:
        """A trial on part of the budget gets that part of the source, and repeats it as the run would."""
        if scale == 1:
            return self.sample
        return self.sample.head(min(self.sample.tokens, max(1, round(self.size * scale))))


class Judge:
    """Scores trials on one half of the targets, and the outcome on the other."""

    def __init__(self, targets: Targets) -> None:
        self._searched, self._unseen = targets.halves()
        self._weights = self._searched.weights()
        self.model = NgramModel.for_scoring(self._searched.passages, targets.encoding.vocab_size)

    def bits_per_byte(self, counts: Counts) -> float:
        return float((self._searched.by_unit(self.model.bits(counts)) * self._weights).sum())

    def gain(self, present: Sample, tuned: Sample) -> Comparison:
        return compare_samples({PRESENT: present, TUNED: tuned}, self._unseen)
