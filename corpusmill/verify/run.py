"""Choose and run the checks of each output, so that nothing in a file can stop the others."""

import argparse
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Literal

from corpusmill.artifacts.open import describe_damage
from corpusmill.core.errors import CorpusmillError
from corpusmill.core.terminal import one_line, paint, prepare_output, wants_color
from corpusmill.settings.params import Output, Params, load_params, names_meant
from corpusmill.verify import Failed, NotAsked, Skipped, Warned, chats, leaks, pulled, shards, tokenizers
from corpusmill.verify import corpora as streams
from corpusmill.verify import corpora as windows
from corpusmill.verify import sources as curated
from corpusmill.verify import sources as held_out
from corpusmill.verify import sources as mixes
from corpusmill.verify import sources as snapshots
from corpusmill.verify import tokenizers as bundle
from corpusmill.verify.record import Record
from corpusmill.verify.subject import Check, Subject

# MERGED Which checks each output gets, and running them so that nothing in a file can stop the audit.

Status = Literal["passed", "failed", "skipped"]

# A list of data starts with `intact`. The other checks run only if that passes.
BY_READER: dict[str, dict[str, Check]] = {
    "snapshot": snapshots.SNAPSHOT,
    "held_out": held_out.HELD_OUT,
    "tokenizer": tokenizers.PRETRAINED,
    "bundle": bundle.BUNDLE,
    "windows": windows.ROWS,
    "stream": streams.STREAM,
    "sft": chats.CHECKS | {"held_out": leaks.held_out_of_tokens},
    "shards": shards.CHECKS,
    "metrics": {},
}
# What a kind promises beyond that, by its section of params.yaml or its output's name.
BY_KIND: dict[str, dict[str, Check]] = {
    "sources.curated": curated.CURATED,
    "sources.custom": snapshots.DERIVED,
    "sources.selected": curated.SELECTED,
    "sources.mixed": mixes.MIXED,
    "tokenizer": tokenizers.TRAINED,
    "train": windows.TRAIN,
    "corpus": windows.CORPUS,
    "communication": streams.COMMUNICATION,
}
RECORDED: dict[str, Check] = {
    "checksum": lambda subject: subject.record.checksum(subject.output),
    "settings": lambda subject: subject.record.settings(subject.output),
    "inputs": lambda subject: subject.record.inputs(subject.output),
}


@dataclass(frozen=True)
class Result:
    artifact: str
    check: str
    status: Status
    detail: str
    warning: bool = False  # its status is then `skipped`


def verify(params: Params, names: Sequence[str] = ()) -> Iterator[Result]:
    """Check the named outputs, which must be here, or else all that are."""
    outputs = {output.name: output for output in params.outputs()}
    data = {name: output for name, output in outputs.items() if output.reader != "metrics"}
    if not names and not any(output.path.exists() for output in data.values()):
        outputs = data  # metrics come with git, and must not make an empty clone pass
    paths, record = {name: output.path for name, output in outputs.items()}, Record(params)
    for name in dict.fromkeys(name for word in names for name in names_meant(word, paths)) or paths:
        subject = Subject(outputs[name], record)
        try:
            pulled(subject.path)
        except Skipped as absent:
            unbuilt = f"{subject.path.as_posix()} has not been built. Run `dvc repro`."
            detail = unbuilt if record.is_unbuilt(subject.output) else str(absent)
            yield Result(name, "intact", "failed" if names else "skipped", detail)
            continue
        for title, check in checks_of(subject.output).items():
            if result := run_check(subject, title, check):
                yield result
                if title == "intact" and result.status != "passed":
                    break


def checks_of(output: Output) -> dict[str, Check]:
    own = BY_KIND.get(output.entry.section) or BY_KIND.get(output.name, {})
    return BY_READER[output.reader] | own | RECORDED


def run_check(subject: Subject, title: str, check: Check) -> Result | None:
    try:
        return Result(subject.name, title, "passed", check(subject))
    except NotAsked:
        return None
    except Skipped as skipped:
        return Result(subject.name, title, "skipped", str(skipped), isinstance(skipped, Warned))
    except (Failed, CorpusmillError) as problem:
        return Result(subject.name, title, "failed", str(problem))
    except Exception as error:  # a damaged file can trip a check anywhere
        reason = f"{type(error).__name__}: {describe_damage(error)}"
        return Result(
            subject.name, title, "failed", f"It, or a file that describes it, is damaged ({reason})."
        )


# MERGED `corpusmill verify`: a line for each check of each artifact, and status 1 if one fails.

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
