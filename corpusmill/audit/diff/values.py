"""Changes in settings and metrics. These need git alone, so they are there when the data is not."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

from pydantic import BaseModel

Settings: TypeAlias = BaseModel | dict  # type: ignore[type-arg]  # `isinstance` takes no parameters

# Hashes say nothing that the other lines don't, and a chat source's splits repeat the whole's.
_NOT_SHOWN = re.compile(r"sha256$|^listed\.|\.files$|^sources\.[^.]+\.(train|validation)\.")
_COUNTED_FROM_ZERO = re.compile(r"(^|\.)(dropped|noted)\.")


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """{"a": {"b": 1}} -> {"a.b": 1}"""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
    return flat


def setting_changes(old: Settings, new: Settings, prefix: str = "") -> Iterator[str]:
    """A new or removed entry, such as a source, takes one line and leaves its defaults out."""
    old, new = dict(old), dict(new)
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
    return json.dumps(setting, ensure_ascii=False, default=lambda part: part.model_dump(exclude_unset=True))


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
