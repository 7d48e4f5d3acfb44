"""Which checks each output gets, and running them so that nothing in a file can stop the audit."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from corpusmill.audit.names import names_meant
from corpusmill.audit.verify import (
    bundle,
    chats,
    curated,
    held_out,
    leaks,
    mixes,
    shards,
    snapshots,
    streams,
    tokenizers,
    windows,
)
from corpusmill.audit.verify.outcome import Failed, NotAsked, Skipped, Warned, pulled
from corpusmill.audit.verify.record import Record
from corpusmill.audit.verify.subject import Check, Subject
from corpusmill.core.errors import CorpusmillError
from corpusmill.outputs.artifacts import describe_damage
from corpusmill.project.kinds.base import Output
from corpusmill.project.table import Params

Status = Literal["passed", "failed", "skipped"]

# A list of data starts with `intact`. The other checks run only if that passes.
BY_READER: dict[str, dict[str, Check]] = {
    "snapshot": snapshots.CHECKS,
    "held_out": held_out.CHECKS,
    "tokenizer": tokenizers.PRETRAINED,
    "bundle": bundle.CHECKS,
    "windows": windows.ROWS,
    "stream": streams.CHECKS,
    "sft": chats.CHECKS | {"held_out": leaks.held_out_of_tokens},
    "shards": shards.CHECKS,
    "metrics": {},
}
# What a kind promises beyond that, by its section of params.yaml or its output's name.
BY_KIND: dict[str, dict[str, Check]] = {
    "sources.curated": curated.CURATED,
    "sources.custom": snapshots.DERIVED,
    "sources.selected": curated.SELECTED,
    "sources.mixed": mixes.CHECKS,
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
