"""`corpusmill verify`: a line for each check of each artifact, and status 1 if one fails."""

import argparse
import json
from collections import Counter
from dataclasses import asdict

from corpusmill.audit.terminal import one_line, paint, prepare_output, wants_color
from corpusmill.audit.verify.run import Status, verify
from corpusmill.project.settings.params import load_params

_LABELS: dict[Status, tuple[str, str]] = {
    "passed": ("ok", "32"),
    "failed": ("FAILED", "1;31"),
    "skipped": ("skipped", "33"),
}
_WARNING = ("WARNING", "1;33")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "artifacts",
        nargs="*",
        metavar="ARTIFACT",
        help="a name, such as corpus, sft or shards/NAME, or its path (default: all that are here)",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(arguments: argparse.Namespace) -> int:
    prepare_output()
    results = []
    for result in verify(load_params(), arguments.artifacts):
        results.append(result)
        if not arguments.json:
            label, style = _WARNING if result.warning else _LABELS[result.status]
            label = paint(f"{label:7}", style) if wants_color() else f"{label:7}"
            print(f"{label} {result.artifact:16} {result.check:12} {one_line(result.detail)}", flush=True)
    tally = Counter(result.status for result in results)
    counts: dict[str, int] = {status: tally[status] for status in _LABELS}
    is_sound = tally["passed"] > 0 and tally["failed"] == 0
    if arguments.json:
        report = {"format_version": 1, "ok": is_sound, **counts, "checks": list(map(asdict, results))}
        print(json.dumps(report, indent=2))
    elif tally["skipped"] == len(results):
        print("There is nothing to check. Get the artifacts with `dvc pull`, or build them with `dvc repro`.")
    else:
        summary = ", ".join(f"{count} {status}" for status, count in counts.items())
        warnings = sum(result.warning for result in results)
        print(f"{summary}, {warnings} of them with a warning" if warnings else summary)
    return 0 if is_sound else 1
