"""Resolve a branch or a tag to its commit."""

import json
import re

from huggingface_hub import HfApi, constants

from corpusmill.core.errors import CorpusmillError
from corpusmill.hub.failures import explained


def is_commit(revision: str) -> bool:
    return re.fullmatch("[0-9a-f]{40}", revision) is not None


def resolve_revision(repo: str, revision: str, *, repo_type: str, setting: str) -> tuple[str, str]:
    """The repository's present name, and the commit that `revision` stands for now."""
    with explained(setting, repo, revision):
        try:
            api = HfApi(endpoint=constants.ENDPOINT)
            ask = api.dataset_info if repo_type == "dataset" else api.model_info
            info = ask(repo, revision=revision, expand=["sha"], timeout=60)
        except (json.JSONDecodeError, KeyError, TypeError):
            info = None
    if info is None or not is_commit(info.sha or ""):
        raise CorpusmillError(
            f"{setting}: the answer about {repo} is not the Hub's. Check HF_ENDPOINT and any proxy."
        )
    return info.id, str(info.sha)
