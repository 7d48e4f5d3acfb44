"""Follow each source from the rows read to those that each artifact kept."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from corpusmill.audit.report.facts import Facts


@dataclass(frozen=True)
class Step:
    name: str
    read: int | None  # None where only the outcome is known
    kept: int
    dropped: Mapping[str, int]


def funnel(facts: Facts, source: str) -> list[Step]:
    """The snapshot, then each reader of it."""
    return [_step("snapshot", facts.sources[source]), *_readers(facts, source)]


def _readers(facts: Facts, source: str) -> Iterator[Step]:
    for name, manifest in facts.sources.items():
        if manifest.get("source") == source:
            yield _step(f"curated as {name}", manifest)
    for name, described in facts.artifacts.items():
        metrics = described.metrics
        if source not in described.source_tokens and source not in metrics.get("sources", {}):
            continue
        if name == "corpus":
            dropped = {
                key.removeprefix("dropped_"): n for key, n in metrics.items() if key.startswith("dropped_")
            }
            dropped["too_short"] = metrics["documents_too_short"]
            yield Step(name, metrics["documents_pulled"], metrics["sequences"], dropped)
        elif described.artifact.kind == "shards":
            yield Step(name, None, described.rows, {})
        elif described.artifact.kind == "windows":
            yield _step(name, metrics)
        elif described.artifact.kind == "sft":
            yield _weighted_step(name, metrics["sources"][source])
        elif source in metrics["sources"]:  # and not just in the base of `quality`
            yield _step(name, metrics["sources"][source])


def _weighted_step(name: str, tally: Mapping[str, Any]) -> Step:
    """The tally counts usable chats, of which a weight under 1 takes only some."""
    taken = min(tally["kept"], tally["train"]["examples"] + tally["validation"]["examples"])
    return Step(name, tally["read"], taken, {**tally["dropped"], "left_out_by_weight": tally["kept"] - taken})


def _step(name: str, tally: Mapping[str, Any]) -> Step:
    return Step(name, tally["read"], tally["kept"], tally["dropped"])
