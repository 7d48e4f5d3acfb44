"""Choose and run the checks of each output, and print the results of `corpusmill verify`."""

import argparse
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Literal

from corpusmill.artifacts.open import describe_damage
from corpusmill.core.errors import CorpusmillError, MissingExtraError, naming_extras
from corpusmill.core.terminal import one_line, paint, prepare_output, wants_color
from corpusmill.project.record import LockChecks
from corpusmill.settings.params import Output, Params, load_params, names_meant
from corpusmill.verify import (
    Failed,
    NotAsked,
    Skipped,
    Warned,
    budget,
    chats,
    corpora,
    pulled,
    shards,
    sources,
    tokenizers,
)
from corpusmill.verify.scored import Scored
from corpusmill.verify.subject import Check, Subject

Status = Literal["passed", "failed", "skipped"]

# The checks of each kind of file. The first is always `intact`, and the others run only if that passes.
BY_READER: dict[str, dict[str, Check]] = {
    "snapshot": sources.SNAPSHOT,
    "held_out": sources.SCORED,
    "set_aside": sources.SCORED,
    "tokenizer": tokenizers.PRETRAINED,
    "bundle": tokenizers.BUNDLE,
    "windows": corpora.ROWS,
    "stream": corpora.STREAM,
    "sft": chats.CHECKS,
    "shards": shards.CHECKS,
    "metrics": {},
}
# What a kind promises beyond that, by its section of params.yaml or its output's name.
BY_KIND: dict[str, dict[str, Check]] = {
    "sources.curated": sources.CURATED,
    "sources.custom": sources.DERIVED,
    "sources.selected": budget.CHECKS | sources.SELECTED,
    "sources.mixed": budget.MIXED,
    "tokenizer": tokenizers.TRAINED,
    "test": corpora.TEST,
    "train": corpora.TRAIN,
    "corpus": corpora.CORPUS,
    "communication": corpora.COMMUNICATION,
}
# Every output is also compared with dvc.lock.
RECORDED: dict[str, Check] = {
    "checksum": lambda subject: subject.record.checksum(subject.output),
    "settings": lambda subject: subject.record.settings(subject.output),
    "inputs": lambda subject: subject.record.inputs(subject.output),
}

# The word for each status, and its ANSI colour.
_LABELS: dict[Status, tuple[str, str]] = {
    "passed": ("ok", "32"),
    "failed": ("FAILED", "1;31"),
    "skipped": ("skipped", "33"),
}
_WARNING = ("WARNING", "1;33")


@dataclass(frozen=True)
class Result:
    """The outcome of one check of one output."""

    artifact: str
    check: str
    status: Status
    detail: str
    warning: bool = False  # The status of a warning is `skipped`.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "artifacts",
        nargs="*",
        metavar="ARTIFACT",
        help="a name, such as corpus, sft or shards/NAME, or its path (default: all that are here)",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(arguments: argparse.Namespace) -> int:
    """Print a line for each check, and return the status 1 if one failed or none passed."""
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
        print("There is nothing to check. Get the artifacts with `dvc pull` or `corpusmill build`.")
    else:
        summary = ", ".join(f"{count} {status}" for status, count in counts.items())
        warnings = sum(result.warning for result in results)
        print(f"{summary}, {warnings} of them with a warning" if warnings else summary)
    return 0 if is_sound else 1


def verify(params: Params, names: Sequence[str] = ()) -> Iterator[Result]:
    """Check the named outputs, which must be here, or else all the outputs that are here."""
    outputs = {output.name: output for output in params.outputs()}
    data = {name: output for name, output in outputs.items() if output.reader != "metrics"}
    if not names and not any(output.path.exists() for output in data.values()):
        outputs = data  # Metrics come with git, and must not make an empty clone pass.
    paths, record = {name: output.path for name, output in outputs.items()}, LockChecks(params)
    scored = Scored(params)
    chosen = dict.fromkeys(name for word in names for name in names_meant(word, paths))
    for name in chosen or paths:
        subject = Subject(outputs[name], record, scored)
        try:
            pulled(subject.path)
        except Skipped as absent:
            unbuilt = f"{subject.path.as_posix()} has not been built. Run `corpusmill build`."
            detail = unbuilt if record.is_unbuilt(subject.output) else str(absent)
            yield Result(name, "intact", "failed" if names else "skipped", detail)
            continue
        for title, check in checks_of(subject.output).items():
            if result := run_check(subject, title, check):
                yield result
                if title == "intact" and result.status != "passed":
                    break


def checks_of(output: Output) -> dict[str, Check]:
    """Return an output's checks by name, in the order that they run."""
    own = BY_KIND.get(output.entry.section) or BY_KIND.get(output.name, {})
    return BY_READER[output.reader] | own | RECORDED


def run_check(subject: Subject, title: str, check: Check) -> Result | None:
    """Run one check, so that nothing in a file can stop the others. Return None if it does not apply."""
    try:
        with naming_extras("This check"):
            return Result(subject.name, title, "passed", check(subject))
    except NotAsked:
        return None
    except (Skipped, MissingExtraError) as skipped:
        return Result(subject.name, title, "skipped", str(skipped), isinstance(skipped, Warned))
    except (Failed, CorpusmillError) as problem:
        return Result(subject.name, title, "failed", str(problem))
    except Exception as error:  # A damaged file can trip a check anywhere.
        reason = f"{type(error).__name__}: {describe_damage(error)}"
        return Result(
            subject.name, title, "failed", f"It, or a file that describes it, is damaged ({reason})."
        )
