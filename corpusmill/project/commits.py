"""The commit that each branch on the Hub had when this project first read it, so that a rerun reads the same.

DVC removes a stage's metrics before it runs the stage, so they can't hold this.
"""

import re
from pathlib import Path

from corpusmill.core.errors import CorpusmillError
from corpusmill.core.files import read_json, write_json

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
