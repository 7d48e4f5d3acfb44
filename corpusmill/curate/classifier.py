"""Grade documents with a published sequence classifier, from the Hub or from a folder."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from corpusmill.core.errors import CorpusmillError, first_line
from corpusmill.core.files import read_json, require
from corpusmill.core.memo import Memo
from corpusmill.core.parallel import thread_map
from corpusmill.core.terminal import progress
from corpusmill.curate.linear import Scores
from corpusmill.settings.selected import SelectedSource

_Inputs = tuple[list[int], dict[str, list[list[int]]]]  # the places of some texts, and their inputs

_MOST_TOKENS = 2048  # of a document, if the model takes more
_TEXTS_AT_ONCE = 1024
_BATCH_TOKENS = {"cpu": 2048, "cuda": 32_768, "mps": 8192}
_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_GRADE = re.compile(r"(?:LABEL_)?(-?\d+(?:\.\d+)?)(?: stars?)?")
_BESIDE_WEIGHTS = (".json", ".txt", ".model", ".safetensors")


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

    def grades(self, pieces: Iterable[pa.Array], count: int) -> Scores:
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
            raise CorpusmillError(
                f"params.yaml: {self.setting}.model gave NaN as a grade. Use another model."
            )
        return grades

    def _grade_all(self, texts: list[str]) -> Scores:
        grades = np.zeros(len(texts))
        # Each batch gets one thread, so that the order of its sums does not depend on the worker count.
        run = thread_map if self.model.device.type == "cpu" else map
        for places, values in run(self._grade, self._batches(texts)):
            grades[places] = values
        return grades

    def _batches(self, texts: list[str]) -> Iterator[_Inputs]:
        """Tokenize the texts, and batch those of like length together, which spares padding."""
        pad = self.tokenizer.pad_token_id
        can_pad = pad is not None and pad == self.model.config.get_text_config().pad_token_id
        budget = _BATCH_TOKENS[self.model.device.type] if can_pad else 0
        inputs = self.tokenizer(texts, truncation=True, max_length=self.max_tokens)
        waiting = sorted(range(len(texts)), key=lambda place: -len(inputs["input_ids"][place]))
        while waiting:
            size = max(1, budget // max(1, len(inputs["input_ids"][waiting[0]])))
            places, waiting = waiting[:size], waiting[size:]
            batch = {key: [rows[place] for place in places] for key, rows in inputs.items()}
            yield places, dict(self.tokenizer.pad(batch, padding=can_pad))

    def _grade(self, work: _Inputs) -> tuple[list[int], Scores]:
        import torch

        places, inputs = work
        torch.set_num_threads(1)
        tensors = {key: torch.tensor(rows, device=self.model.device) for key, rows in inputs.items()}
        with torch.inference_mode():
            logits = self.model(**tensors).logits.cpu().double()
        problem = self.model.config.problem_type
        if logits.shape[1] == 1 or problem == "regression":
            return places, logits[:, self.target or 0].numpy()
        chances = logits.sigmoid() if problem == "multi_label_classification" else logits.softmax(1)
        if self.target is not None:
            return places, chances[:, self.target].numpy()
        return places, (chances * torch.tensor(_class_values(self.model.config))).sum(1).numpy()


def fetch_model(settings: SelectedSource) -> tuple[Path, dict[str, Any]]:
    """Return the classifier's folder, and its name for the metrics. A rerun stays on the recorded commit."""
    if folder := settings.model_folder:
        return folder, {"model": settings.model}
    from corpusmill.hub.cache import record_commit, recorded_commit  # they bring the Hub's client
    from corpusmill.hub.models import download_model

    repo, revision, setting = str(settings.model), settings.revision, settings.key
    known = recorded_commit(repo, revision, repo_type="model")
    folder, commit = download_model(
        repo, revision, partial(_model_files, setting), setting=setting, commit=known
    )
    record_commit(repo, revision, commit, repo_type="model")
    return folder, {"model": repo, "commit": commit}


def load_classifier(folder: Path, settings: SelectedSource) -> Classifier:
    """Load the model in `folder` onto the best device, and refuse one that would give noise.

    No pickle is loaded, and none of its code runs.
    """
    setting = settings.key
    _refuse_pickles(require(folder), setting)
    import torch
    import transformers

    device = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    # Processors round differently, and the files are hashed before they are loaded.
    processor = torch.cuda.get_device_name() if device == "cuda" else torch.backends.cpu.get_cpu_capability()
    memo = Memo(Classifier, settings.label, device, processor, files=[folder])
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    safely = {"trust_remote_code": False, "local_files_only": True}
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            folder, split_special_tokens=True, padding_side="right", **safely
        )
        model, loading = transformers.AutoModelForSequenceClassification.from_pretrained(
            folder, use_safetensors=True, dtype=torch.float32, output_loading_info=True, **safely
        )
    except Exception as error:  # transformers, tokenizers and safetensors each raise their own
        raise CorpusmillError(
            f"params.yaml: {setting}.model can't be loaded as a sequence classifier ({first_line(error)}). "
            "Name one that `transformers` loads without remote code."
        ) from None
    # In both cases transformers makes up what is missing, and the grades would be noise.
    if loading["missing_keys"] or len(tokenizer) <= len(tokenizer.all_special_ids):
        lacking = f"weights for {min(loading['missing_keys'])}" if loading["missing_keys"] else "tokenizer"
        raise CorpusmillError(
            f"params.yaml: {setting}.model has no {lacking}. Name a trained sequence classifier."
        )
    positions = getattr(model.config, "max_position_embeddings", None) or _MOST_TOKENS
    if positions % 64 == 2:  # models like RoBERTa spend two of their 514 positions on padding
        positions -= 2
    max_tokens = min(tokenizer.model_max_length, positions if positions > 0 else _MOST_TOKENS, _MOST_TOKENS)
    target = _target(model.config, settings.label, setting)
    return Classifier(model.eval().to(device), tokenizer, max_tokens, target, setting, memo)


def _model_files(setting: str, names: list[str]) -> list[str]:
    """Choose the files of a repository that loading needs. Refuse one without safetensors."""
    if _WEIGHTS not in names and _INDEX not in names:
        raise CorpusmillError(
            f"params.yaml: {setting}.model has no {_WEIGHTS}. Other weights are pickles, which can run code. "
            "Choose another model or revision, or convert it with `save_pretrained` and name that folder."
        )
    return [name for name in names if "/" not in name and name.endswith(_BESIDE_WEIGHTS)]


def _refuse_pickles(folder: Path, setting: str) -> None:
    """Refuse weights of another kind, to which an index or a configuration can point."""
    _model_files(setting, [file.name for file in folder.iterdir()])
    named = [*read_json(folder / _INDEX).get("weight_map", {}).values()] if (folder / _INDEX).exists() else []
    named.append(read_json(folder / "config.json").get("transformers_weights") or _WEIGHTS)
    if not all(str(name).endswith(".safetensors") or name == _INDEX for name in named):
        _model_files(setting, [])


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
