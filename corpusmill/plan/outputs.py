"""Estimate each output's size, time and disk from the samples of its sources, and check its budgets."""

import time
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from corpusmill.artifacts.chat_sets import build_chat_set
from corpusmill.artifacts.validation import ValidationChats
from corpusmill.chat.encoder import chat_encoder
from corpusmill.core import layout
from corpusmill.core.errors import CorpusmillError
from corpusmill.matching.held_out import NOTHING_HELD_OUT
from corpusmill.plan.samples import Amount, new_folder
from corpusmill.plan.sources import Budget, Estimator, Unknown
from corpusmill.settings.artifacts import (
    CommunicationSettings,
    CorpusSettings,
    HoldoutSettings,
    QualitySettings,
    SFTSettings,
    ShardSettings,
)
from corpusmill.settings.mixed import MixedSource
from corpusmill.settings.params import Output
from corpusmill.settings.scored import is_downstream
from corpusmill.settings.selected import SelectedSource
from corpusmill.settings.tokenizers import TokenizerSettings
from corpusmill.sft.store import group_size

_START_SECONDS = 1.0  # of any stage, DVC's share included
# The megabytes of its sources' text that a stage takes in a CPU second, beside any step that is timed.
_MEGABYTES_A_SECOND = {
    **{"ingest": 80, "download": 80, "fetch": 80, "curate": 300, "custom": 300, "selected": 10, "mix": 30},
    **{"tokenizer": 30, "vocab_bundle": 20, "shards": 40, "communication": 40, "quality": 40},
}
_USUAL_SPEED = 150
_UNTIMED = ("compare", "probe")  # They train models.
_OVERLAPPING_ROWS = 0.1  # the share of windows that may go as repeats, or as like the test split


@dataclass(frozen=True)
class Estimate:
    """What an output will hold and cost, as far as that is known."""

    tokens: Amount | None = None
    documents: Amount | None = None  # or rows, or examples
    disk_bytes: float = 0
    cpu_seconds: float | None = 0


def estimate(output: Output, estimator: Estimator) -> Estimate:
    """Estimate one output, and give the estimator its budgets."""
    entry, found = output.entry, Estimate()
    match entry.settings:
        case _ if output.reader == "snapshot":
            found = _source(str(entry.name), estimator)
        case ShardSettings() as settings:
            found = _shards(settings, estimator)
        case HoldoutSettings() | CorpusSettings():
            found = _windows(output, estimator)
        case SFTSettings() as settings:
            found = _chat_set(settings, estimator)
        case CommunicationSettings(sources=repeats) | QualitySettings(sources=repeats):
            text_bytes = sum(count * estimator.sample(name).text_bytes for name, count in repeats.items())
            found = Estimate(disk_bytes=2 * text_bytes)  # A token has about 4 bytes of text, and 8 here.
        case TokenizerSettings(documents=int(wanted), frozen=False) as settings:
            text = estimator.tokenizer_text(settings.source)
            fits = text.amount(text.documents * (1 - text.held))
            estimator.budgets.append(Budget("tokenizer.documents", wanted, fits, "documents"))
    stage = output.stage.partition("@")[0]
    if stage in _UNTIMED or getattr(entry.settings, "model", None):
        return replace(found, cpu_seconds=None)
    read = {each.value for each in entry.inputs() if each.role == "source"}
    if not read and output.reader == "snapshot":
        read = {str(entry.name)}
    megabytes = sum(estimator.sample(name).text_bytes for name in read) / 1e6
    speed = _MEGABYTES_A_SECOND.get(stage, _USUAL_SPEED)
    seconds = _START_SECONDS * len(entry.settings.STAGES) + megabytes / speed
    return replace(found, cpu_seconds=seconds + (found.cpu_seconds or 0))


def tokenizer_of(name: str, estimator: Estimator) -> str | None:
    """Return the tokenizer that counts a source: its own, or else the project's likeliest, if it has any."""
    settings = estimator.params.sources.named(name)
    if isinstance(settings, MixedSource | SelectedSource) and settings.tokenizer:
        return settings.tokenizer
    *paths, _ = estimator.params.usual_tokenizers(list(estimator.params.sources.mixed))
    named = (each.value for each in estimator.params.inputs() if each.role == "tokenizer")
    return next(iter(paths or named), None)


def _source(name: str, estimator: Estimator) -> Estimate:
    sample, settings = estimator.sample(name), estimator.params.sources.named(name)
    packed = sum(piece.path.stat().st_size for piece in sample.snapshot.pieces) / sample.lengths.sum().item()
    tokens = estimator.tokens(sample, tokenizer_of(name, estimator) or layout.TOKENIZER.as_posix())
    disk_bytes = sample.text_bytes * packed
    if isinstance(settings, MixedSource):
        disk_bytes = disk_bytes if settings.compress else sample.text_bytes
        disk_bytes += tokens.likely * _id_bytes(settings.tokenizer, estimator) if settings.tokenizer else 0
    return Estimate(tokens, sample.amount(sample.documents), disk_bytes, estimator.seconds.get(name, 0))


def _id_bytes(path: str, estimator: Estimator) -> int:
    tokenizer, _ = estimator.tokenizer(Path(path))
    return tokenizer.id_dtype.itemsize if tokenizer else 2


def _shards(settings: ShardSettings, estimator: Estimator) -> Estimate:
    sample, key = estimator.sample(settings.source), settings.key
    tokens = estimator.tokens(sample, settings.tokenizer, settings.chat_template) * (1 - sample.held)
    if wanted := settings.validation_tokens:
        own = settings.validation and estimator.sample(settings.validation)
        fits = estimator.tokens(own, settings.tokenizer, settings.chat_template) if own else tokens
        # A mix or a selection leaves that text out, and takes other text in its place.
        if own or not is_downstream(estimator.params, layout.source_name(settings.source)):
            estimator.budgets.append(Budget(f"{key}.validation_tokens", wanted, fits, "tokens"))
            tokens -= 0 if own else wanted
    if budget := settings.train_tokens:
        estimator.budgets.append(Budget(f"{key}.train_tokens", budget, tokens, "tokens"))
        tokens = tokens.up_to(budget)
    return Estimate(tokens, disk_bytes=_id_bytes(settings.tokenizer, estimator) * (tokens.likely + wanted))


def _windows(output: Output, estimator: Estimator) -> Estimate:
    windows, holdout, corpus = estimator.params.windows, estimator.params.holdout, estimator.params.corpus
    assert windows
    sample = estimator.sample(windows.source)
    # A size includes one delimiter, as a row includes BOS.
    is_long = estimator.sizes(sample, windows.tokenizer, None) >= windows.seq_len
    rows = sample.count(is_long) * (1 - sample.held)
    _, error = estimator.tokenizer(Path(windows.tokenizer))
    rows = replace(rows.widened(error), least=rows.least * (1 - _OVERLAPPING_ROWS))
    if output.name == "corpus":
        setting, wanted = "corpus.rows", corpus and corpus.rows
    else:
        setting, wanted = f"holdout.{output.name}_rows", getattr(holdout, f"{output.name}_rows")
    has_test_rows = not is_downstream(estimator.params, layout.source_name(windows.source))
    if holdout and output.name != "test" and has_test_rows:
        rows -= holdout.test_rows
    if wanted:
        estimator.budgets.append(Budget(setting, wanted, rows, "rows"))
        rows = rows.up_to(wanted)
    return Estimate(rows * windows.seq_len, rows, 4 * rows.likely * windows.seq_len)


def _chat_set(settings: SFTSettings, estimator: Estimator) -> Estimate:
    """Build the set from the sample of each source alone, since each is scaled up by its own rate."""
    tokenizer, error = estimator.tokenizer(Path(settings.tokenizer))
    if not tokenizer:
        raise Unknown(f"{settings.key} needs {settings.tokenizer}, which is not here yet.")
    samples = {name: estimator.sample(name) for name, weight in settings.sources.items() if weight}
    trial = settings.model_copy(
        update={"tokenizer": tokenizer.path, "examples": None, "validation_fraction": 0}
    )
    encoder = chat_encoder(trial, [each.snapshot for each in samples.values()])
    sums, no_validation = np.zeros(4), ValidationChats({}, np.zeros(0, np.uint64))
    for name, sample in samples.items():
        folder, start = new_folder(estimator.scratch), time.process_time()
        alone = trial.model_copy(update={"sources": {name: 1.0}})
        try:
            built = build_chat_set(
                alone, {name: sample.snapshot}, encoder, folder, NOTHING_HELD_OUT, no_validation
            )
        except CorpusmillError as fault:
            raise fault if sample.rate == 1 else Unknown(f"On a sample: {fault}") from None
        size = sum(file.stat().st_size for file in folder.rglob("*"))
        weight = settings.sources[name] * (1 - sample.held)
        made = weight * np.array([built["train"]["tokens"], built["train"]["examples"], size])
        sums += np.append(made, time.process_time() - start) / sample.rate
    tokens, examples, disk_bytes, seconds = sums.tolist()
    error += max(each.error for each in samples.values()) + 0.05  # Which chats are drawn is not known.
    kept = 1 if settings.validation else 1 - settings.validation_fraction
    tokens_kept, examples_kept = (
        Amount(each, each, each).widened(error) * kept for each in (tokens, examples)
    )
    if settings.examples:
        size = group_size(getattr(settings, "kind", "sft"))
        fits = examples_kept * (1 / size / max(settings.sources.values()))
        estimator.budgets.append(Budget(f"{settings.key}.examples", settings.examples, fits, "examples"))
        examples_kept = fits.up_to(settings.examples) * size
        tokens_kept = (examples_kept * (tokens / examples)).widened(error)
    return Estimate(tokens_kept, examples_kept, disk_bytes, seconds)
