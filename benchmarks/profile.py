"""`corpusmill profile`: its time and memory, and how well its topics tell kinds of text apart."""

import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.harness import measure, report
from benchmarks.inputs import Inputs
from benchmarks.steps import report_fact
from corpusmill.core.arrays import Floats, as_text_array
from corpusmill.inspect.topics import find_topics

_MEGABYTES = 150


def run(inputs: Inputs) -> None:
    text = inputs.text(_MEGABYTES)
    ours = measure(inputs.work, sys.executable, "-m", "corpusmill", "profile", text)
    report(f"`profile`, {_MEGABYTES * inputs.scale:,.0f} MB", ours)
    if inputs.domains:
        _topics(inputs.domains)
    else:
        report_fact("`profile`'s topics: skipped, as there is no --domains")


def _topics(folder: Path) -> None:
    parts = [as_text_array(pq.read_table(path)["text"]) for path in sorted(folder.glob("*.parquet"))]
    texts, kinds = pa.concat_arrays(parts), np.repeat(np.arange(len(parts)), list(map(len, parts)))
    joint = np.array([np.bincount(kinds[topic.places], minlength=len(parts)) for topic in find_topics(texts)])
    shares = joint / joint.sum()
    apart = _entropy(shares.sum(axis=0)) + _entropy(shares.sum(axis=1))
    purity, information = shares.max(axis=1).sum(), 2 * (apart - _entropy(shares)) / apart
    report_fact(f"`profile`'s topics, on {len(parts)} kinds", f"purity {purity:.1%}, NMI {information:.2f}")


def _entropy(shares: Floats) -> float:
    return float(-(shares[shares > 0] * np.log(shares[shares > 0])).sum())
