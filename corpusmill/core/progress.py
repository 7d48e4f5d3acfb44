"""Progress bars that appear only on a terminal, and only once the work turns out to be long."""

from typing import Any

from tqdm import tqdm


def progress(label: str, *, total: int | None = None, unit: str = "doc") -> "tqdm[Any]":
    return tqdm(desc=label, total=total, unit=unit, unit_scale=True, delay=2, disable=None, leave=False)
