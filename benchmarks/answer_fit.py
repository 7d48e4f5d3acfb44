"""Whether each `by`, and `compare --model`, tell 100 good chats from 100 whose answers are swapped."""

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
from corpusmill.core.files import read_json
from corpusmill.curate.filters import auc
from corpusmill.curate.select import read_scores

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_SIGNS = {"answer_fit": 1, "answer_loss": -1}
_GOOD = 100  # chats, and as many are swapped


def run(inputs: Inputs) -> None:
    pairs = list(_first_exchanges(inputs).items())
    if len(pairs) < 3 * _GOOD:
        raise CorpusmillError(f"--chats has {len(pairs)} different questions, and {3 * _GOOD} are needed.")
    drawn = [pairs[row] for row in permutation(len(pairs), 0, "drawn")[: 3 * _GOOD]]
    good, others, more = (drawn[first : first + _GOOD] for first in range(0, len(drawn), _GOOD))
    swapped = [(question, others[row - 1][1]) for row, (question, _) in enumerate(others)]
    order = permutation(2 * _GOOD, 0, "mixed")

    shutil.rmtree(folder := inputs.work / "answer_fit", ignore_errors=True)
    measure(folder.parent, "corpusmill", "init", folder)
    mixed = [(good + swapped)[row] for row in order]
    for name, exchanges in {"chats": mixed, "good": good, "swapped": swapped, "more": more}.items():
        rows = ({"prompt": question, "completion": answer} for question, answer in exchanges)
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    corpusmill_in = partial(measure, folder, "corpusmill", env={"HF_HUB_OFFLINE": "0"})
    is_good, local = order < _GOOD, {"chats": {"path": "chats.jsonl"}}
    for by, sign in _SIGNS.items():
        best = {"source": "chats", "by": by, "model": _MODEL, "count": _GOOD}
        bare_project(folder, sources={"local": local, "selected": {"best": best}})
        build = in_cpu_time(partial(corpusmill_in, "build"))
        found = sum(is_good[each.line - 1] for each in corpusmill.Project(folder).documents("best"))
        area = auc(read_scores(folder / "data/scores/best", sign=sign), np.array(is_good))
        task = f"`{by}` on `{inputs.chats.name}`"
        report_fact(f"{task}: good chats among the best {_GOOD}", found, "AUC", f"{area:.3f}")
        report_fact(f"{task}: CPU seconds", f"{build.seconds:.0f}", "MB", f"{build.peak_mb:,.0f}")

    names = ["good", "swapped", "more"]
    local = {name: {"path": f"{name}.jsonl"} for name in names}
    bare_project(folder, sources={"local": local}, compare={"trial": {"candidates": names, "model": _MODEL}})
    build = corpusmill_in("build")
    comparison = read_json(folder / "metrics/compare_trial_info.json")
    for name in names[1:]:
        score = comparison["candidates"][name]
        interval = f"{score['difference']:+.3f} ({score['low']:+.3f} to {score['high']:+.3f})"
        report_fact(f"`compare --model`, {name} against good", score["verdict"], "loss", interval)
    report_fact("`compare --model`: seconds", f"{build.seconds:.0f}", "MB", f"{build.peak_mb:,.0f}")


def _first_exchanges(inputs: Inputs) -> dict[str, str]:
    """Return the first answer to each different question that opens a chat."""
    exchanges: dict[str, str] = {}
    for document in corpusmill.read(inputs.chats):
        turns = [turn for turn in document.turns or () if turn["role"] != "system"]
        if [turn["role"] for turn in turns[:2]] == ["user", "assistant"]:
            exchanges.setdefault(turns[0]["content"], turns[1]["content"])
    return exchanges
