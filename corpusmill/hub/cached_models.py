"""Find a model's files in the Hugging Face cache, without the Hub's client, which takes 0.2 s to start."""

import json
from collections.abc import Callable, Iterable
from pathlib import Path

from huggingface_hub import constants


def cached_model(repo: str, commit: str, choose: Callable[[list[str]], Iterable[str]]) -> Path | None:
    """The commit's folder, if the cache has its list of files and each one that `choose` picks from it."""
    root = Path(constants.HF_HUB_CACHE, f"models--{repo.replace('/', '--')}")
    try:
        names = sorted(json.loads((root / "trees" / f"{commit}.json").read_bytes())["files"].keys())
        folder = root / "snapshots" / commit
        return folder if all((folder / name).is_file() for name in choose(names)) else None
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return None
