"""Remember what came from the Hub: downloads beside Hugging Face's cache, and commits in the project.

A commit's files never change, so projects share the downloads. commits.json holds the commit that each branch
had when the project first read it, so that a rerun reads the same. A stage's metrics can't hold that, since
DVC removes them before it runs the stage.
"""

import hashlib
import os
import re
import uuid
from pathlib import Path

from huggingface_hub import constants

from corpusmill.core.errors import CorpusmillError
from corpusmill.core.files import read_json, write_json

FILE = Path("commits.json")
_VERSION = "v1"  # in the path, so that releases with different layouts can share a disk


def commit_folder(dataset: str, commit: str) -> Path:
    """Return the folder for what was downloaded of a dataset at one commit."""
    return Path(constants.HF_ASSETS_CACHE, "corpusmill", _VERSION, dataset.replace("/", "--"), commit)


def key(*parts: object) -> str:
    """Return a safe file name for names that the Hub chose."""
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


def key_of(repo: str, revision: str, repo_type: str) -> str:
    """Return the key of a branch in commits.json."""
    return f"{repo_type}s/{repo}@{revision}"


def recorded_commit(repo: str, revision: str, *, repo_type: str) -> str | None:
    """Return the commit that this project has read for a branch, if it has read one."""
    return _read().get(key_of(repo, revision, repo_type))


def record_commit(repo: str, revision: str, commit: str, *, repo_type: str) -> None:
    """Note the commit that a branch stood for. A revision that is a commit needs no note."""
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
