"""Say what a build will make and cost, and whether its budgets can be met, for `corpusmill plan`."""

import argparse
import io
import json
import math
import os
import sys
import tempfile
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any

from tqdm import tqdm

from corpusmill.core.errors import CorpusmillError, printable
from corpusmill.core.terminal import one_line, prepare_output, print_table
from corpusmill.plan.outputs import estimate
from corpusmill.plan.samples import Amount
from corpusmill.plan.sources import Budget, Estimator, Unknown
from corpusmill.project.stale import stale_outputs
from corpusmill.settings.params import Params, load_params

FORMAT_VERSION = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(arguments: argparse.Namespace) -> int:
    """Print the plan, and return 1 if the build is bound to fail."""
    prepare_output()
    os.environ.pop("CORPUSMILL_RAY_ADDRESS", None)  # A sample is not worth a cluster.
    sys.dont_write_bytecode = True  # of what a user's script imports
    # The steps' warnings and counts would be those of a sample, and a user's script may print.
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        plan = plan_of(load_params())
    if arguments.json:
        print(json.dumps(plan, indent=2))
    else:
        _print(plan)
    return int(bool(plan["errors"]) or any(each["verdict"] == "cannot" for each in plan["budgets"]))


def plan_of(params: Params) -> dict[str, Any]:
    """Estimate every source, and every other output that is out of date."""
    stale, outputs, errors, unknown = stale_outputs(params), {}, set[str](), set[str]()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        estimator = Estimator(params, stale, Path(scratch))
        for output in params.outputs():
            row: dict[str, Any] = dict.fromkeys(("tokens", "documents", "cpu_seconds", "disk_bytes"))
            outputs[output.name], row["reruns"] = row, stale.get(output.name)
            if not row["reruns"] and output.reader != "snapshot":
                continue
            try:
                found = estimate(output, estimator)
            except CorpusmillError as error:
                (unknown if isinstance(error, Unknown) else errors).add(str(error))
                continue
            row |= {"tokens": _rounded(found.tokens), "documents": _rounded(found.documents)}
            if row["reruns"]:
                seconds = found.cpu_seconds and round(found.cpu_seconds, 1)
                row |= {"cpu_seconds": seconds, "disk_bytes": round(found.disk_bytes)}
    return {
        "format_version": FORMAT_VERSION,
        "outputs": outputs,
        "passes": {
            mix: {name: round(each, 3) for name, each in own.items()} for mix, own in estimator.mixes.items()
        },
        "budgets": list(map(_judged, estimator.budgets)),
        "errors": sorted(errors),
        "unknown": sorted(unknown),
        "cpu_seconds": round(sum(row["cpu_seconds"] or 0 for row in outputs.values())),
        "disk_bytes": _copies() * sum(row["disk_bytes"] or 0 for row in outputs.values()),
    }


def _rounded(amount: Amount | None) -> dict[str, int] | None:
    return {bound: math.floor(count + 1e-6) for bound, count in vars(amount).items()} if amount else None


def _judged(budget: Budget) -> dict[str, Any]:
    fits = _rounded(budget.fits)
    assert fits
    verdict = (
        "fits" if budget.asked <= fits["least"] else "may not" if budget.asked <= fits["most"] else "cannot"
    )
    return vars(budget) | {"fits": fits, "verdict": verdict}


def _print(plan: dict[str, Any]) -> None:
    rows = [["", "documents", "tokens", "CPU time", "disk", ""]]
    for name, row in plan["outputs"].items():
        sizes = [_count(row["documents"]), _count(row["tokens"])]
        costs = [_duration(row["cpu_seconds"]), _bytes(row["disk_bytes"] or None)]
        rows.append([name, *sizes, *costs, one_line(row["reruns"] or "up to date")])
    print_table(rows, right=[1, 2, 3, 4])
    for mix, passes in plan["passes"].items():
        print(f"\nPasses of {mix}: {', '.join(f'{name} {each:.3g}' for name, each in passes.items())}")
    reruns = {name: row for name, row in plan["outputs"].items() if row["reruns"]}
    if not reruns:
        print("\nNothing will rerun.")
    elif plan["cpu_seconds"] and not plan["errors"]:
        print(
            f"\nTo build: {len(reruns)} of {len(plan['outputs'])} outputs, in roughly "
            f"{_duration(plan['cpu_seconds'])} of CPU time and {_bytes(plan['disk_bytes'])} of disk."
        )
        if untimed := [name for name, row in reruns.items() if row["cpu_seconds"] is None]:
            print(f"That leaves out the time of {', '.join(untimed)}.")
    notes = [_shortfall(each) for each in plan["budgets"] if each["verdict"] != "fits"]
    notes += [f"Not estimated: {each}" for each in plan["unknown"]]
    notes += [f"error: {each}" for each in plan["errors"]]
    if plan["budgets"] and not notes:
        notes = ["Every budget fits."]
    for note in notes:
        print(f"\n{printable(note)}")


def _shortfall(budget: dict[str, Any]) -> str:
    fits, verb = budget["fits"], "can't" if budget["verdict"] == "cannot" else "may not"
    largest = f"{fits['likely']}"
    if fits["least"] < fits["most"]:
        largest = f"about {_short(fits['likely'])} ({_short(fits['least'])} to {_short(fits['most'])})"
    return (
        f"{budget['setting']} is {budget['asked']}, which {verb} be met. The most that fits is {largest} "
        f"{budget['unit']}. Lower it, or {budget['remedy']}."
    )


def _count(amount: dict[str, int] | None) -> str:
    if not amount:
        return ""
    return f"{amount['likely']:,}" if amount["least"] == amount["most"] else f"~{_short(amount['likely'])}"


def _short(count: int) -> str:
    """Write a count as params.yaml takes it: 1234567 -> 1.23M."""
    return str(count) if count < 1000 else str(tqdm.format_sizeof(count)).replace("G", "B")


def _bytes(size: int | None) -> str:
    return str(tqdm.format_sizeof(size, "B")) if size is not None else ""


def _duration(seconds: float | None) -> str:
    if not seconds:
        return ""
    unit, length = ("s", 1) if seconds < 120 else ("min", 60) if seconds < 7200 else ("h", 3600)
    return f"{seconds / length:.0f} {unit}"


def _copies() -> int:
    """Count the places of an output on disk: DVC's cache is a second, unless it is set to link."""
    from dvc.config import Config

    return 1 if str(Config(".dvc")["cache"].get("type")).startswith(("hardlink", "symlink")) else 2
