"""Turn the paths, URLs and Hub names that a user gives `init` into a project's sources."""

import os
import re
from collections.abc import Collection, Mapping, Sequence
from itertools import count
from pathlib import Path, PurePosixPath
from typing import Any

from corpusmill.core.errors import CorpusmillError
from corpusmill.core.urls import SECRET_ADVICE, holds_secret, is_url
from corpusmill.settings.base import HUB_REPO
from corpusmill.settings.inputs import KIND_OF_PLACE

Place = dict[str, Any]  # a source's settings, with its `path`, its `url` or its `dataset`

_DATA_SUFFIX = re.compile(
    r"\.(jsonl?|ndjson|[ct]sv|txt|md|parquet|arrow|pdf|html?|warc|wet|gz|bz2|xz|zst|zip"
    r"|tar|tgz|epub|docx|xlsx|ipynb|srt|vtt|xml)$",
    re.I,
)
_DATASET_PREFIX = re.compile(r"^(hf://|https://huggingface\.co/)datasets/")
_DATASET_PAGE = re.compile(rf"hf://.*|{_DATASET_PREFIX.pattern}{HUB_REPO.pattern}/?")


def places_of(flag: str, typed: Sequence[str], root: Path) -> list[Place]:
    """Return the place of each distinct value of a flag, for a project at `root`."""
    return [{key: value} for key, value in dict.fromkeys(_place(flag, each, root) for each in typed)]


def named(places: Sequence[Place], ours: Collection[str]) -> dict[str, Place]:
    """Name each source after its file, its folder or its dataset. `ours` are the recipe's own names."""
    found, taken = {}, set[str]()
    for place in places:
        last = PurePosixPath(place.get("path") or place.get("dataset") or place["url"].partition("*")[0]).name
        stem = re.sub(r"[^a-z0-9]+", "_", last.lower().partition(".")[0]).strip("_")[:40]
        stem = stem if re.match("[a-z]", stem) else f"text_{stem}".rstrip("_")
        stem = f"my_{stem}" if stem in ours else stem
        choices = (stem if number == 1 else f"{stem}_{number}" for number in count(1))
        name = next(name for name in choices if not taken & {name, f"{name}_clean"})
        found[name] = place
        taken |= {name, f"{name}_clean"}
    return found


def by_kind(places: Mapping[str, Place]) -> dict[str, dict[str, Place]]:
    """Sort sources into `local`, `remote` and `hub`."""
    return {
        kind: {name: place for name, place in places.items() if key in place}
        for key, kind in KIND_OF_PLACE.items()
    }


def path_in_project(typed: str, root: Path) -> str | None:
    """Return what a project at `root` calls a path that the user typed, or None if nothing is there."""
    path = Path(os.path.abspath(Path(typed).expanduser()))  # noqa: PTH100
    if not typed or not path.exists():
        return None
    if root.is_relative_to(path.resolve()):
        raise CorpusmillError(f"{typed} would hold the project itself. Put the project beside your data.")
    real = path.parent.resolve() / path.name
    return (real.relative_to(root) if real.is_relative_to(root) else path).as_posix()


def hub_name(typed: str, prefix: re.Pattern[str]) -> str | None:
    """Return the OWNER/NAME that was typed, without any prefix, unless it looks like a mistyped path."""
    name = prefix.sub("", typed).rstrip("/")
    has_parent = Path(typed).expanduser().parent.exists()
    is_path = name == typed and ("/" not in typed or _DATA_SUFFIX.search(typed) or has_parent)
    return name if HUB_REPO.fullmatch(name) and not is_path else None


def _place(flag: str, typed: str, root: Path) -> tuple[str, str]:
    if is_url(typed) and holds_secret(typed):
        raise CorpusmillError(f"{flag} is refused, since {SECRET_ADVICE}")
    if is_url(typed) and not _DATASET_PAGE.fullmatch(typed):
        return "url", typed
    if path := path_in_project(typed, root):
        from corpusmill.readers.local import refuse_unread_file  # The readers are slow to import.

        refuse_unread_file(root / path)
        return "path", path
    if dataset := hub_name(typed, _DATASET_PREFIX):
        return "dataset", dataset
    raise CorpusmillError(
        f"{flag} is {typed}, which does not exist. Name a file, a folder, a URL, or a Hub dataset as "
        "OWNER/NAME or hf://datasets/OWNER/NAME."
    )
