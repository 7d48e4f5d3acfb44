"""Remember what came from the Hub: downloads beside Hugging Face's cache, and commits in the project."""

import hashlib
import json
import os
import re
import uuid
from collections.abc import Callable, Iterable
from pathlib import Path

from huggingface_hub import constants

from corpusmill.core.errors import CorpusmillError
from corpusmill.core.files import read_json, write_json

# MERGED Downloads live beside Hugging Face's own cache, outside the project. A commit's files never change.

_VERSION = "v1"  # in the path, so that releases with different layouts can share a disk


def commit_folder(dataset: str, commit: str) -> Path:
    return Path(constants.HF_ASSETS_CACHE, "corpusmill", _VERSION, dataset.replace("/", "--"), commit)


def key(*parts: object) -> str:
    """A safe file name for names that the Hub chose."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]


def store(path: Path, content: bytes) -> None:
    """Write atomically, under a name of its own: several projects may be fetching the same bytes."""
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_name(f".{uuid.uuid4().hex}")
    try:
        unfinished.write_bytes(content)
        os.replace(unfinished, path)
    finally:
        unfinished.unlink(missing_ok=True)


# MERGED Find a model's files in the Hugging Face cache, without the Hub's client, which takes 0.2 s to start.


def cached_model(repo: str, commit: str, choose: Callable[[list[str]], Iterable[str]]) -> Path | None:
    """The commit's folder, if the cache has its list of files and each one that `choose` picks from it."""
    root = Path(constants.HF_HUB_CACHE, f"models--{repo.replace('/', '--')}")
    try:
        names = sorted(json.loads((root / "trees" / f"{commit}.json").read_bytes())["files"].keys())
        folder = root / "snapshots" / commit
        return folder if all((folder / name).is_file() for name in choose(names)) else None
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return None


# MERGED The commit that each branch on the Hub had when this project first read it, so that a rerun reads the
# same.
#
# DVC removes a stage's metrics before it runs the stage, so they can't hold this.

FILE = Path("commits.json")


def key_of(repo: str, revision: str, repo_type: str) -> str:
    return f"{repo_type}s/{repo}@{revision}"


def recorded_commit(repo: str, revision: str, *, repo_type: str) -> str | None:
    return _read().get(key_of(repo, revision, repo_type))


def record_commit(repo: str, revision: str, commit: str, *, repo_type: str) -> None:
    commits, key = _read(), key_of(repo, revision, repo_type)
    if revision != commit and commits.get(key) != commit:
        write_json(FILE, dict(sorted((commits | {key: commit}).items())))


def _read() -> dict[str, str]:
    commits = read_json(FILE) if FILE.exists() else {}
    if not isinstance(commits, dict) or not all(
        re.fullmatch("[0-9a-f]{40}", str(each)) for each in commits.values()
    ):
        raise CorpusmillError(
            f"{FILE} must map each branch to a whole commit. Fix it, or restore it from git."
        )
    return commits
