"""The probe from end to end: choose the scored text, draw training text without it, train, and sum up."""

import math
import statistics
from pathlib import Path
from typing import Any

import numpy as np

from corpusmill.core.errors import CorpusmillError, warn
from corpusmill.core.snapshots import Snapshot
from corpusmill.evaluate.probe.sample import draw_sample
from corpusmill.evaluate.probe.scored import choose_texts, encode_texts
from corpusmill.evaluate.training import Budget, Run, pick_device, train_and_score
from corpusmill.outputs.artifacts import open_artifact
from corpusmill.tokens.tokenizer import Tokenizer

CURVE_POINTS = 50


def probe(
    artifact: Path,
    tokenizer: Tokenizer,
    source: Snapshot,
    *,
    about: dict[str, Any],
    scored_bytes: int,
    budget: Budget,
    setting: str,
) -> tuple[dict[str, Any], list[dict[str, float]]]:
    """The metrics and the loss curve. `about` is what the origins of a file artifact say of it."""
    contents = open_artifact(artifact)
    if (contents.manifest | about).get("tokenizer_sha256", tokenizer.sha256) != tokenizer.sha256:
        raise CorpusmillError(
            f"params.yaml: {setting}.tokenizer is {tokenizer.path}, but another tokenizer made "
            f"{artifact.as_posix()}. Set it to the one in that artifact's own settings."
        )
    scored = encode_texts(choose_texts(source, scored_bytes, setting), tokenizer, setting)
    if scored.changed:
        warn(
            f"{setting}: {tokenizer.path} changes {scored.changed} of the {len(scored.documents)} scored "
            "documents, and what it drops costs no bits. Compare its score only with like tokenizers."
        )
    sample = draw_sample(
        contents.splits["train"],
        tokenizer,
        scored,
        tokens=budget.seeds * budget.tokens + 1,  # enough for the seeds to differ in their text too
        token_shuffle_seed=about["seed"] if about.get("shuffle") == "tokens" else None,
        setting=setting,
    )
    if len(sample.tokens) <= budget.context:
        raise CorpusmillError(
            f"params.yaml: {setting}.artifact has {len(sample.tokens)} tokens left to train on, as "
            f"{sample.tally.dropped.total()} of its {sample.tally.read} documents share text with the scored "
            f"ones. Lower {setting}.scored_bytes, score another source, or give it more text."
        )
    passes = budget.tokens / (len(sample.tokens) - 1)
    if passes > 1:
        warn(
            f"{setting}: {artifact.as_posix()} is smaller than the budget, so it is read {passes:.1f} times."
        )
    device = pick_device()
    runs = train_and_score(
        sample.tokens,
        scored.documents,
        start_id=tokenizer.bos_id if contents.kind == "windows" else tokenizer.eos_id,
        vocab_size=tokenizer.vocab_size,
        budget=budget,
        device=device,
        setting=setting,
    )
    scores = [run.scored_bits / scored.text_bytes for run in runs]
    bytes_per_token = sample.text_bytes / len(sample.tokens)
    metrics = {
        "bits_per_byte": round(statistics.mean(scores), 4),
        "spread": round(statistics.stdev(scores), 4),
        "by_seed": [round(score, 4) for score in scores],
        "device": device,
        "parameters": runs[0].parameters,
        **tokenizer.as_metrics(),
        "scored": {
            "documents": len(scored.documents),
            "bytes": scored.text_bytes,
            "tokens": len(scored.documents.ids),
            "changed_by_tokenizer": scored.changed,
        },
        "training": {
            "tokens": budget.tokens,
            "bytes_per_token": round(bytes_per_token, 4),
            "passes": round(passes, 4),
            "documents": sample.tally.as_metrics(),
        },
    }
    return metrics, _curve(runs, budget, bytes_per_token)


def _curve(runs: list[Run], budget: Budget, bytes_per_token: float) -> list[dict[str, float]]:
    """The training loss, averaged over the seeds and over the steps since the point before."""
    losses, curve = np.mean([run.losses for run in runs], axis=0), []
    for steps in np.array_split(np.arange(budget.steps), min(CURVE_POINTS, budget.steps)):
        loss = float(losses[steps].mean())
        curve.append(
            {
                "tokens": (int(steps[-1]) + 1) * budget.batch_size * budget.context,
                "loss": round(loss, 4),
                "training_bits_per_byte": round(loss / math.log(2) / bytes_per_token, 4),
            }
        )
    return curve
