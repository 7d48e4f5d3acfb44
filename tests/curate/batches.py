"""Run one rule on some texts, with no snapshot."""

import numpy as np

from corpusmill.core.documents import documents
from corpusmill.curate.step import Batch, Failure, Rewrite


def batch_of(texts, turns=None):
    return Batch(
        documents(texts, "input.jsonl", range(1, len(texts) + 1), turns), np.arange(len(texts)), None
    )


def verdicts(rule, texts):
    """For each text, its first reason in brackets, or else the text as the rule leaves it."""
    results, reasons = list(texts), {}
    for finding in rule(batch_of(texts)):
        if isinstance(finding, Rewrite):
            results = finding.table["text"].to_pylist()
        elif isinstance(finding, Failure):
            reasons = dict.fromkeys(np.flatnonzero(finding.failed), f"[{finding.reason}]") | reasons
    return [reasons.get(place, text) for place, text in enumerate(results)]
