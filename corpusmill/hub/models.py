"""Download a published tokenizer or classifier at one commit, through the Hugging Face cache."""

import glob
import json
import shutil
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import huggingface_hub
from huggingface_hub import constants

from corpusmill.core.errors import CorpusmillError
from corpusmill.core.files import atomic_folder
from corpusmill.hub import cache
from corpusmill.settings.tokenizers import TWO_PARTS, PretrainedSettings

# Picks the files to download from all the paths in a repository.
Choose = Callable[[list[str]], Iterable[str]]

_DEFINITIONS = ("tokenizer.json", "tokenizer.model", "spiece.model", "sentencepiece.bpe.model")
_CONFIGURATION = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "additional_chat_templates/tool_use.jinja",
    "config.json",  # `AutoTokenizer` finds the tokenizer's class by it
)


def download_tokenizer(settings: PretrainedSettings, folder: Path, *, commit: str | None = None) -> str:
    """Copy a tokenizer's files to `folder`, with none of the model's weights or code. Return their commit.

    `commit` is what an earlier run found for the revision, which is then not resolved again.
    """
    chosen: list[str] = []

    def choose(names: list[str]) -> list[str]:
        if any(name in names for name in _DEFINITIONS):
            wanted = [*_DEFINITIONS, *_CONFIGURATION]
        elif all(name in names for name in TWO_PARTS):
            wanted = [*TWO_PARTS, "added_tokens.json", *_CONFIGURATION]
        else:
            raise CorpusmillError(
                f"params.yaml: {settings.key}: {settings.repo} has no tokenizer.json, no SentencePiece "
                f"model, and no vocab.json with merges.txt. Choose another {settings.key}.repo."
            )
        chosen[:] = (name for name in wanted if name in names)
        return chosen

    cached, commit = download_model(
        settings.repo, settings.revision, choose, setting=settings.key, commit=commit
    )
    with atomic_folder(folder) as unfinished:
        for name in chosen:
            (unfinished / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(cached / name, unfinished / name)
    return commit


def download_model(
    repo: str, revision: str, choose: Choose, *, setting: str, commit: str | None = None
) -> tuple[Path, str]:
    """Return the cache's folder with the chosen files, and their commit. The folder may hold other files too.

    `commit` is what an earlier run found for `revision`, which is then not resolved again.
    """
    revision = commit or revision
    # A cached commit needs no HTTP client, whose imports take 0.2 s. The cache lists no branch.
    if names := _cached_listing(repo, revision):
        folder = _cache_root(repo) / "snapshots" / revision
        if all((folder / name).is_file() for name in choose(names)):
            return folder, revision
    return _download(repo, revision, choose, setting)


def _download(repo: str, revision: str, choose: Choose, setting: str) -> tuple[Path, str]:
    from huggingface_hub.utils import disable_progress_bars  # type: ignore[attr-defined]

    from corpusmill.hub.client import explained, hub_client, is_commit, resolve_revision

    disable_progress_bars()
    with hub_client(), explained(setting, repo, revision):
        # `snapshot_download` gets a commit: given a branch, it silently takes an old one when the Hub fails.
        if is_commit(revision):
            commit = revision
        elif constants.HF_HUB_OFFLINE:
            commit = _cached_folder(repo, revision).name
        else:
            _, commit = resolve_revision(repo, revision, repo_type="model", setting=setting)
        chosen = [glob.escape(name) for name in choose(_file_names(repo, commit))]
        folder = huggingface_hub.snapshot_download(
            repo, revision=commit, allow_patterns=chosen, endpoint=constants.ENDPOINT
        )
    if commit != revision:
        with suppress(OSError):  # a shared cache may be read-only
            cache.store(_cache_root(repo) / "refs" / revision, commit.encode())  # for offline mode
    return Path(folder), commit


def _file_names(repo: str, commit: str) -> list[str]:
    if names := _cached_listing(repo, commit):
        return names
    if constants.HF_HUB_OFFLINE:  # `from_pretrained` leaves files in the cache, but no listing
        folder = _cached_folder(repo, commit)
        return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    return sorted(huggingface_hub.HfApi(endpoint=constants.ENDPOINT).list_repo_files(repo, revision=commit))


def _cached_listing(repo: str, commit: str) -> list[str]:
    """Return the paths in a commit, if huggingface_hub has cached their list. Its older releases never do."""
    try:
        return sorted(
            json.loads((_cache_root(repo) / "trees" / f"{commit}.json").read_bytes())["files"].keys()
        )
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return []


def _cached_folder(repo: str, revision: str) -> Path:
    return Path(
        huggingface_hub.snapshot_download(repo, revision=revision, allow_patterns=[], local_files_only=True)
    )


def _cache_root(repo: str) -> Path:
    return Path(constants.HF_HUB_CACHE, f"models--{repo.replace('/', '--')}")
