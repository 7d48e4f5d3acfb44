"""What a mix took from each source."""

from collections.abc import Mapping
from fractions import Fraction
from typing import Any

import numpy as np

from corpusmill.core.counts import Tally
from corpusmill.core.errors import warn
from corpusmill.mix.plan import Phase, Plan, overall_shares
from corpusmill.mix.survey import KEPT, VERDICTS, Survey

_TOLERANCE = 0.005  # of a share


def source_tally(survey: Survey, plan: Plan) -> Tally:
    """Each of the source's documents once, however often the mix has it."""
    is_taken = np.zeros(len(survey.verdicts), bool)
    is_taken[plan.rows_of(survey.name)] = True
    tally = Tally(read=len(is_taken), kept=int(is_taken.sum()))
    for verdict, count in enumerate(np.bincount(survey.verdicts[~is_taken]).tolist()):
        tally.drop("not_sampled" if verdict == KEPT else VERDICTS[verdict], count)
    return tally


def total_tally(surveys: Mapping[str, Survey], plan: Plan) -> Tally:
    """Of the whole mix, where a repeat counts as read and kept again."""
    tally = Tally()
    for survey in surveys.values():
        tally.add(source_tally(survey, plan))
    tally.note("repeats", len(plan.rows) - tally.kept)
    tally.read += tally.noted["repeats"]
    return tally


def mix_metrics(surveys: Mapping[str, Survey], plan: Plan, phases: list[Phase], unit: str) -> dict[str, Any]:
    whole = _amounts(surveys, plan, 0, overall_shares(phases), unit)
    sources = {}
    for name, survey in surveys.items():
        available = int(survey.text_bytes[survey.verdicts == KEPT].sum())
        sources[name] = {
            "sha256": survey.source.manifest["sha256"],
            **source_tally(survey, plan).as_metrics(),
            **whole[name],
            "available_bytes": available,
            "passes": round(whole[name]["bytes"] / available, 6),
        }
    metrics: dict[str, Any] = {unit: sum(source[unit] for source in sources.values()), "sources": sources}
    if len(phases) > 1:
        first = plan.phase_ends[0]
        last = _amounts(surveys, plan, first, phases[-1].shares, unit)
        share = sum(source[unit] for source in last.values()) / metrics[unit]
        metrics["anneal"] = {"first_document": first, "share": round(share, 6), "sources": last}
    return metrics


def warn_of_missed_shares(metrics: Mapping[str, Any], setting: str) -> None:
    sources = metrics["sources"]
    name = max(sources, key=lambda name: sources[name]["share"] - sources[name]["target"])
    if any(abs(source["share"] - source["target"]) > _TOLERANCE for source in sources.values()):
        share, target = sources[name]["share"], sources[name]["target"]
        warn(
            f"{setting}: {name} has {share:.1%} of the mix and not {target:.1%}, since documents are taken "
            "whole. Raise the budget, or cut long ones with `section_chars`."
        )


def _amounts(
    surveys: Mapping[str, Survey], plan: Plan, first: int, targets: Mapping[str, Fraction], unit: str
) -> dict[str, dict[str, Any]]:
    """Each source's part of the mix from document `first` on."""
    amounts: dict[str, dict[str, Any]] = {}
    for name, target in targets.items():
        rows = plan.rows[first:][plan.sources[first:] == plan.names.index(name)]
        amounts[name] = {
            "documents": len(rows),
            "bytes": int(surveys[name].text_bytes[rows].sum()),
            unit: int(surveys[name].sizes[rows].sum()),
            "target": round(float(target), 6),
        }
    total = sum(amount[unit] for amount in amounts.values())
    return {
        name: amount | {"share": round(amount[unit] / max(1, total), 6)} for name, amount in amounts.items()
    }
