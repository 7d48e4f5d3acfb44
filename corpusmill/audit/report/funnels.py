"""For each source, the rows that its snapshot read and kept, and those of each stage that uses it."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from corpusmill.audit.report.facts import Facts
from corpusmill.core.held_out import REASONS
from corpusmill.project import layout
from corpusmill.project.kinds.base import Output

Metrics = Mapping[str, Any]
# Reasons that only mean that a budget or a weight had no need of the document.
_NOT_NEEDED = ("not_sampled", "past_max_documents", "left_out_by_weight")


@dataclass(frozen=True)
class Step:
    name: str
    read: int
    kept: int
    dropped: Mapping[str, int]
    has_cuts: bool = False  # the page lists its reasons in full elsewhere

    @property
    def not_needed(self) -> dict[str, int]:
        return {reason: count for reason in _NOT_NEEDED if (count := self.dropped.get(reason))}

    @property
    def rejected(self) -> dict[str, int]:
        return {
            reason: count for reason, count in self.dropped.items() if count and reason not in _NOT_NEEDED
        }


def funnel(facts: Facts, source: str) -> list[Step]:
    """The snapshot, then each reader of it."""
    return [_step("snapshot", facts.sources[source].manifest), *_readers(facts, source)]


def held_out_drops(facts: Facts) -> dict[str, list[int]]:
    """For each output that keeps held-out text out, its drops under each of the rule's reasons."""
    drops = {}
    for name, output in facts.outputs.items():
        is_scored = output.reader == "metrics" or output.path == layout.TEST_SPLIT
        if output.entry.settings.STAGES[-1].trains and not is_scored:
            dropped = _dropped(facts.metrics[name])
            drops[name] = [dropped.get(reason, 0) for reason in REASONS.values()]
    return drops


def _readers(facts: Facts, source: str) -> Iterator[Step]:
    for name, output in facts.outputs.items():
        metrics, label = facts.metrics[name], _label(output)
        if isinstance(tally := metrics.get("sources", {}).get(source), dict):
            if "read" in tally:
                yield (
                    _weighted_step(label, tally, metrics.get("kind"))
                    if output.reader == "sft"
                    else _step(label, tally)
                )
        elif any(each.key.endswith(".source") and each.value == source for each in output.entry.inputs()):
            if "documents_pulled" in metrics:
                yield Step(label, metrics["documents_pulled"], metrics["sequences"], _dropped(metrics))
            elif "read" in metrics and output.reader != "tokenizer":
                yield _step(label, metrics)


def _label(output: Output) -> str:
    if output.reader != "snapshot":
        return output.name
    return f"{output.entry.section.removeprefix('sources.')} as {output.entry.name}"


def _dropped(metrics: Metrics) -> Mapping[str, int]:
    if "documents_pulled" in metrics:  # the corpus's metrics have flat `dropped_*` keys, and no tally
        dropped = {
            key.removeprefix("dropped_"): n for key, n in metrics.items() if key.startswith("dropped_")
        }
        return dropped | {"too_short": metrics["documents_too_short"]}
    tallies = (
        [metrics] if "dropped" in metrics else [*metrics.get("sources", {}).values(), metrics.get("base", {})]
    )
    return sum((Counter(tally.get("dropped", {})) for tally in tallies), Counter[str]())


def _weighted_step(name: str, tally: Metrics, kind: str | None) -> Step:
    """The tally counts usable chats, of which a weight under 1 takes only some."""
    examples = tally["train"]["examples"] + tally["validation"]["examples"]
    taken = min(tally["kept"], examples // 2 if kind == "dpo" else examples)
    return Step(name, tally["read"], taken, {**tally["dropped"], "left_out_by_weight": tally["kept"] - taken})


def _step(name: str, tally: Metrics) -> Step:
    is_cleaned_source = "pieces" in tally and "source" in tally
    return Step(name, tally["read"], tally["kept"], tally["dropped"], is_cleaned_source)
