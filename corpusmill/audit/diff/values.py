"""Changes in settings and metrics. These need git alone, so they are there when the data is not."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

# Hashes say nothing that the other lines don't, and a chat source's splits repeat the whole's.
_NOT_SHOWN = re.compile(r"sha256$|^listed\.|\.files$|^sources\.[^.]+\.(train|validation)\.")
_COUNTED_FROM_ZERO = re.compile(r"(^|\.)(dropped|noted)\.")


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """{"a": {"b": 1}} -> {"a.b": 1}"""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
    return flat


def setting_changes(old: Mapping[str, Any], new: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    """A new or removed entry, such as a source, takes one line."""
    for key in {**old, **new}:
        before, after = old.get(key), new.get(key)
        if isinstance(before, dict) and isinstance(after, dict):
            yield from setting_changes(before, after, f"{prefix}{key}.")
        elif before != after:
            sides = (
                json.dumps(side[key], ensure_ascii=False) if key in side else "(none)" for side in (old, new)
            )
            yield f"{prefix}{key}: {' -> '.join(sides)}"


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
    """Of the train split, for chat data."""
    parts = {
        name: counts.get("train", counts)["tokens"] for name, counts in metrics.get("sources", {}).items()
    }
    if "base" in metrics:
        parts["the base"] = metrics["base"]["tokens"]
    return {name: tokens / max(1, sum(parts.values())) for name, tokens in parts.items()}


def _shown(value: Any) -> str:
    return "(none)" if value is None else f"{value:,}" if type(value) is int else str(value)
