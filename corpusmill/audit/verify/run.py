"""Which checks each output gets, and running them so that nothing in a file can stop the audit."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from corpusmill.audit.artifacts import list_artifacts
from corpusmill.audit.names import names_meant
from corpusmill.audit.verify import bundle, chats, shards, snapshots, streams, tokenizers, windows
from corpusmill.audit.verify.subject import Check, Failed, Skipped, Subject, pulled
from corpusmill.core.errors import CorpusmillError
from corpusmill.outputs.artifacts import describe_damage
from corpusmill.project import layout
from corpusmill.project.settings.params import Params

Status = Literal["passed", "failed", "skipped"]

# Each list starts with `intact`. The other checks run only if that passes.
CHECKS: dict[str, dict[str, Check]] = {
    "raw": snapshots.RAW,
    "curated": snapshots.CURATED,
    "pretrained": tokenizers.PRETRAINED,
    "tokenizer": tokenizers.TRAINED,
    "vocab_bundle": bundle.CHECKS,
    "test": windows.TEST,
    "train": windows.TRAIN,
    "corpus": windows.CORPUS,
    "communication": streams.COMMUNICATION,
    "quality": streams.QUALITY,
    "sft": chats.CHECKS,
    "shards": shards.CHECKS,
}


@dataclass(frozen=True)
class Result:
    artifact: str
    check: str
    status: Status
    detail: str


def verify(params: Params, names: Sequence[str] = ()) -> Iterator[Result]:
    """Check the named outputs, which must be here, or else all that are."""
    subjects = {subject.name: subject for subject in _subjects(params)}
    paths = {name: subject.path for name, subject in subjects.items()}
    for name in dict.fromkeys(name for word in names for name in names_meant(word, paths)) or paths:
        subject = subjects.pop(name)  # so that what its checks have loaded goes with it
        if not subject.path.exists():
            absent = _outcome(subject, lambda subject: str(pulled(subject.path)))[1]
            yield Result(name, "intact", "failed" if names else "skipped", absent)
            continue
        is_curated = subject.kind == "snapshot" and subject.path.name in params.sources.curated
        for title, check in CHECKS["curated" if is_curated else name.partition("/")[0]].items():
            result = Result(name, title, *_outcome(subject, check))
            yield result
            if title == "intact" and result.status != "passed":
                break


def _outcome(subject: Subject, check: Check) -> tuple[Status, str]:
    try:
        return "passed", check(subject)
    except Skipped as skipped:
        return "skipped", str(skipped)
    except (Failed, CorpusmillError) as problem:
        return "failed", str(problem)
    except Exception as error:  # a damaged file can trip a check anywhere
        reason = describe_damage(error)
        return "failed", f"It, or a file that describes it, is damaged ({type(error).__name__}: {reason})."


def _subjects(params: Params) -> Iterator[Subject]:
    def other(name: str, path: Path, kind: str, *metrics: str) -> Subject:
        return Subject(name, path, kind, path, layout.metrics_path(*metrics), params)

    for group, stage in {"hub": "fetch", "local": "ingest", "curated": "curate"}.items():
        for name in getattr(params.sources, group):
            yield other(f"raw/{name}", layout.snapshot_path(name), "snapshot", stage, name)
    for name in params.pretrained:
        yield other(f"pretrained/{name}", layout.pretrained_path(name), "tokenizer", "pretrained", name)
    yield other("tokenizer", layout.TOKENIZER, "tokenizer", "tokenizer")
    yield other("vocab_bundle", layout.VOCAB_BUNDLE, "bundle", "vocab_bundle")
    for artifact in list_artifacts(params):
        yield Subject(
            artifact.name, artifact.path, artifact.kind, artifact.tokenizer, artifact.metrics, params
        )
