"""Grade documents with a published sequence classifier, from the Hub or from a folder."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import numpy as np
import pyarrow as pa

from corpusmill.core.arrays import Floats, Ids
from corpusmill.core.errors import CorpusmillError, first_line
from corpusmill.core.memo import Memo
from corpusmill.core.terminal import progress
from corpusmill.curate.weights import batches_by_length, infer, load_weights, processor_of, refusal
from corpusmill.settings.selected import SelectedSource

_MOST_TOKENS = 2048  # of a document, if the model takes more
_TEXTS_AT_ONCE = 1024
_GRADE = re.compile(r"(?:LABEL_)?(-?\d+(?:\.\d+)?)(?: stars?)?")


@dataclass(frozen=True)
class Classifier:
    """A Hugging Face sequence classifier, and the way in which its output becomes a grade."""

    model: Any
    tokenizer: Any
    max_tokens: int
    target: int | None  # the class whose probability is the grade
    setting: str
    memo: Memo

    def as_metrics(self) -> dict[str, Any]:
        """Say what a grade means, and how much of a document the model reads."""
        names = self.model.config.id2label
        if self.target is not None:
            return {"grade": f"probability of {names[self.target]}", "max_tokens": self.max_tokens}
        return {"grade": "output" if len(names) == 1 else "expected class", "max_tokens": self.max_tokens}

    def grades(self, pieces: Iterable[pa.Array], count: int) -> Floats:
        parts = [np.zeros(0)]
        with progress("grade", total=count) as bar:
            for piece in pieces:
                for start in range(0, len(piece), _TEXTS_AT_ONCE):
                    parts.append(
                        self.memo.apply(self._grade_all, piece.slice(start, _TEXTS_AT_ONCE).to_pylist())
                    )
                    bar.update(len(parts[-1]))
        grades = np.concatenate(parts)
        if not np.isfinite(grades).all():
            raise refusal(self.setting, "gave NaN as a grade. Use another model.")
        return grades

    def _grade_all(self, texts: list[str]) -> Floats:
        inputs = self.tokenizer(texts, truncation=True, max_length=self.max_tokens)
        batches = batches_by_length(np.array([len(ids) for ids in inputs["input_ids"]]), self.model)
        pad = self.tokenizer.pad_token_id
        can_pad = pad is not None and pad == self.model.config.get_text_config().pad_token_id
        if not can_pad:
            batches = iter(np.arange(len(texts))[:, None])

        def grade(rows: Ids) -> Floats:
            batch = {key: [values[row] for row in rows] for key, values in inputs.items()}
            return self._grade(self.tokenizer.pad(batch, padding=can_pad, return_tensors="pt"))

        grades = np.zeros(len(texts))
        for rows, found in infer(self.model, grade, batches):
            grades[rows] = found
        return grades

    def _grade(self, batch: Any) -> Floats:
        logits = self.model(**batch.to(self.model.device)).logits.cpu().double()
        problem = self.model.config.problem_type
        if logits.shape[1] == 1 or problem == "regression":
            return cast(Floats, logits[:, self.target or 0].numpy())
        chances = logits.sigmoid() if problem == "multi_label_classification" else logits.softmax(1)
        if self.target is not None:
            return cast(Floats, chances[:, self.target].numpy())
        return cast(Floats, (chances * chances.new_tensor(_class_values(self.model.config))).sum(1).numpy())


def load_classifier(folder: Path, settings: SelectedSource) -> Classifier:
    """Load the model in `folder` onto the best device, and refuse one that would give noise."""
    setting = settings.key
    model = load_weights(folder, "AutoModelForSequenceClassification", "sequence classifier", setting)
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(
            folder,
            split_special_tokens=True,
            padding_side="right",
            trust_remote_code=False,
            local_files_only=True,
        )
        if len(tokenizer) <= len(tokenizer.all_special_ids):  # transformers makes one up where there is none
            raise ValueError("it has no entries")
    except Exception as error:  # transformers and tokenizers each raise their own
        raise refusal(setting, f"has no tokenizer ({first_line(error)}). Save it beside the model.") from None
    positions = getattr(model.config, "max_position_embeddings", None) or _MOST_TOKENS
    if positions % 64 == 2:  # models like RoBERTa spend two of their 514 positions on padding
        positions -= 2
    max_tokens = min(tokenizer.model_max_length, positions if positions > 0 else _MOST_TOKENS, _MOST_TOKENS)
    target = _target(model.config, settings.label, setting)
    memo = Memo(Classifier, settings.label, processor_of(model), files=[folder])
    return Classifier(model, tokenizer, max_tokens, target, setting, memo)


def _class_values(config: Any) -> list[float] | None:
    """Return what each class is worth, if their names are grades, such as `3`, `LABEL_3` or `3 stars`."""
    matches = [_GRADE.fullmatch(str(config.id2label[index])) for index in range(config.num_labels)]
    return [float(match[1]) for match in matches if match] if all(matches) else None


def _target(config: Any, label: str | None, setting: str) -> int | None:
    """Choose the class whose probability is the grade, or None where the output is a grade itself."""
    names = [str(config.id2label[index]) for index in range(config.num_labels)]
    exclusive = config.problem_type in (None, "single_label_classification")
    if label in names:
        return names.index(label)
    if label is None and (len(names) == 1 or (exclusive and len(names) > 2 and _class_values(config))):
        return None
    if label is None and exclusive and len(names) == 2:
        return 1
    raise CorpusmillError(
        f"params.yaml: {setting}.label is {label or 'missing'}, and the model's classes are "
        f"{', '.join(names[:30])}. Set it to the class that you want."
    )
