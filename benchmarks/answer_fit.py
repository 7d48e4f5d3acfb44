"""How well each `by` finds 100 good chats among 100 whose answers are swapped, in a whole build."""

import json
import shutil
from functools import partial

import numpy as np

import corpusmill
from benchmarks.harness import in_cpu_time, measure
from benchmarks.inputs import Inputs
from benchmarks.steps import bare_project, report_fact
from corpusmill.core.arrays import permutation
from corpusmill.core.errors import CorpusmillError
from corpusmill.curate.filters import auc
from corpusmill.curate.select import read_scores

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_SIGNS = {"answer_fit": 1, "answer_loss": -1}
_GOOD = 100  # chats, and as many are swapped


def run(inputs: Inputs) -> None:
    pairs = list(_first_exchanges(inputs).items())
    if len(pairs) < 2 * _GOOD:
        raise CorpusmillError(f"--chats has {len(pairs)} different questions, and {2 * _GOOD} are needed.")
    drawn = [pairs[row] for row in permutation(len(pairs), 0, "drawn")[: 2 * _GOOD]]
    questions, answers = zip(*drawn, strict=True)
    answers = (*answers[:_GOOD], *answers[_GOOD + 1 :], answers[_GOOD])
    order = permutation(2 * _GOOD, 0, "mixed")

    shutil.rmtree(folder := inputs.work / "answer_fit", ignore_errors=True)
    measure(folder.parent, "corpusmill", "init", folder)
    rows = ({"prompt": questions[row], "completion": answers[row]} for row in order)
    (folder / "chats.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    is_good, local = order < _GOOD, {"chats": {"path": "chats.jsonl"}}
    for by, sign in _SIGNS.items():
        best = {"source": "chats", "by": by, "model": _MODEL, "count": _GOOD}
        bare_project(folder, sources={"local": local, "selected": {"best": best}})
        build = in_cpu_time(partial(measure, folder, "corpusmill", "build", env={"HF_HUB_OFFLINE": "0"}))
        found = sum(is_good[each.line - 1] for each in corpusmill.Project(folder).documents("best"))
        area = auc(read_scores(folder / "data/scores/best", sign=sign), np.array(is_good))
        task = f"`{by}` on `{inputs.chats.name}`"
        report_fact(f"{task}: good chats among the best {_GOOD}", found, "AUC", f"{area:.3f}")
        report_fact(f"{task}: CPU seconds", f"{build.seconds:.0f}", "MB", f"{build.peak_mb:,.0f}")


def _first_exchanges(inputs: Inputs) -> dict[str, str]:
    """Return the first answer to each different question that opens a chat."""
    exchanges: dict[str, str] = {}
    for document in corpusmill.read(inputs.chats):
        turns = [turn for turn in document.turns or () if turn["role"] != "system"]
        if [turn["role"] for turn in turns[:2]] == ["user", "assistant"]:
            exchanges.setdefault(turns[0]["content"], turns[1]["content"])
    return exchanges
