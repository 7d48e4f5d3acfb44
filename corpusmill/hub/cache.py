"""Downloads live beside Hugging Face's own cache, outside the project. A commit's files never change."""

import hashlib
import os
import uuid
from pathlib import Path

from huggingface_hub import constants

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
