"""Changes in settings and metrics. These need git alone, so they are there when the data is not."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

from pydantic import BaseModel

Settings: TypeAlias = BaseModel | dict  # type: ignore[type-arg]  # `isinstance` takes no parameters

# These say nothing that the other lines don't: hashes, a chat source's splits, the bars behind a threshold.
_NOT_SHOWN = re.compile(
    r"sha256$|^sha256\.|^score_histogram\.|^listed\.|\.files$|^sources\.[^.]+\.(train|validation)\.|^candidates\.[^.]+\.verdict$"
)
_COUNTED_FROM_ZERO = re.compile(r"(^|\.)((dropped|noted|languages)\.|dropped_|unknown_tokens$)")


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """{"a": {"b": 1}} -> {"a.b": 1}"""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
    return flat


def setting_changes(old: Settings, new: Settings, prefix: str = "") -> Iterator[str]:
    """A new or removed entry, such as a source, takes one line and leaves its defaults out."""
    old, new = dict(old), dict(new)
    if not prefix:  # a section that is left out
        old, new = ({key: value for key, value in side.items() if value is not None} for side in (old, new))
    for key in {**old, **new}:
        before, after = old.get(key), new.get(key)
        if isinstance(before, Settings) and isinstance(after, Settings):
            yield from setting_changes(before, after, f"{prefix}{key}.")
        elif before != after:
            sides = (_as_written(side[key]) if key in side else "(none)" for side in (old, new))
            yield f"{prefix}{key}: {' -> '.join(sides)}"
    orders = [key for key in old if key in new], [key for key in new if key in old]
    if prefix.endswith(".sources.") and orders[0] != orders[1]:  # only in a mix does the order count
        yield f"order of {prefix[:-1]}: {' -> '.join(map(', '.join, orders))}"


def _as_written(setting: Any) -> str:
    def plain(part: Any) -> Any:  # `user` may hold whatever YAML has, such as dates
        return part.model_dump(exclude_unset=True) if isinstance(part, BaseModel) else str(part)

    return json.dumps(setting, ensure_ascii=False, default=plain)


def verdict_changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> Iterator[str]:
    """Of a `compare` stage. A verdict is about the baseline too, so a new baseline is a change."""

    def verdict(metrics: Mapping[str, Any], name: str) -> str:
        if name not in metrics.get("candidates", {}):
            return "(none)"
        verdict: str = metrics["candidates"][name]["verdict"]
        has_moved = old.get("baseline") != new.get("baseline") and verdict != "baseline"
        return f"{verdict} (against {metrics['baseline']})" if has_moved else verdict

    for name in {**old.get("candidates", {}), **new.get("candidates", {})}:
        if verdict(old, name) != verdict(new, name):
            yield f"verdict on {name}: {verdict(old, name)} -> {verdict(new, name)}"


def metric_changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> Iterator[str]:
    before, after = flatten(old), flatten(new)
    for key in {**before, **after}:
        absent = 0 if _COUNTED_FROM_ZERO.search(key) else None
        pair = before.get(key, absent), after.get(key, absent)
        if pair[0] != pair[1] and not _NOT_SHOWN.search(key):
            yield f"{key}: {' -> '.join(map(_shown, pair))}"
    shares = _shares(old), _shares(new)
    for source in {**shares[0], **shares[1]}:
        first, second = (f"{side.get(source, 0):.1%}" for side in shares)
        if first != second:
            yield f"share of tokens from {source}: {first} -> {second}"


def _shares(metrics: Mapping[str, Any]) -> dict[str, float]:
    """Of the train split, for chat data. A mix has its shares among its metrics."""
    counted = {name: counts.get("train", counts) for name, counts in metrics.get("sources", {}).items()}
    parts = {
        name: each["tokens"] for name, each in counted.items() if "tokens" in each and "share" not in each
    }
    if "base" in metrics:
        parts["the base"] = metrics["base"]["tokens"]
    return {name: tokens / max(1, sum(parts.values())) for name, tokens in parts.items()}


def _shown(value: Any) -> str:
    return "(none)" if value is None else f"{value:,}" if type(value) is int else str(value)
