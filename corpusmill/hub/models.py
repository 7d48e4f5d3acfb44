"""Download a published tokenizer or classifier at one commit."""

import glob
import shutil
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from huggingface_hub import HfApi, constants, errors, get_cached_repo_tree, snapshot_download
from huggingface_hub.utils.tqdm import disable_progress_bars

from corpusmill.core.errors import CorpusmillError
from corpusmill.core.files import atomic_folder
from corpusmill.hub import cache
from corpusmill.hub.cache import cached_model
from corpusmill.hub.client import explained, hub_client, is_commit, resolve_revision
from corpusmill.tokens.definitions import TWO_PARTS

# MERGED Download the chosen files of a model at one commit, into the Hugging Face cache.


def download_model(
    repo: str,
    revision: str,
    choose: Callable[[list[str]], Iterable[str]],
    *,
    setting: str,
    commit: str | None = None,
) -> tuple[Path, str]:
    """The folder that holds the files, and their commit. It may hold others from earlier downloads.

    `choose` picks among all the paths in the repository. `commit` is what an earlier run found for
    `revision`, which is then not resolved again.
    """
    disable_progress_bars()
    revision = commit or revision
    with hub_client(), explained(setting, repo, revision):
        commit = _resolve(repo, revision, setting)
        chosen = [glob.escape(name) for name in choose(_file_names(repo, commit))]
        folder = Path(
            snapshot_download(repo, revision=commit, allow_patterns=chosen, endpoint=constants.ENDPOINT)
        )
    if not is_commit(revision):
        with suppress(OSError):  # a shared cache may be read-only
            cache.store(folder.parents[1] / "refs" / revision, commit.encode())  # for offline mode
    return folder, commit


def _resolve(repo: str, revision: str, setting: str) -> str:
    # Not left to `snapshot_download`: when the Hub fails, it silently takes the branch's last known commit.
    if is_commit(revision):
        return revision
    if constants.HF_HUB_OFFLINE:
        return _cached_folder(repo, revision).name
    return resolve_revision(repo, revision, repo_type="model", setting=setting)[1]


def _file_names(repo: str, commit: str) -> list[str]:
    with suppress(errors.CachedRepoTreeNotFoundError):
        return sorted(file.path for file in get_cached_repo_tree(repo, revision=commit))
    if constants.HF_HUB_OFFLINE:  # `from_pretrained` leaves files in the cache, but no listing
        folder = _cached_folder(repo, commit)
        return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    return sorted(HfApi(endpoint=constants.ENDPOINT).list_repo_files(repo, revision=commit))


def _cached_folder(repo: str, revision: str) -> Path:
    return Path(snapshot_download(repo, revision=revision, allow_patterns=[], local_files_only=True))


# MERGED Fetch a published tokenizer's files, and none of the model's weights or code.

_DEFINITIONS = ("tokenizer.json", "tokenizer.model", "spiece.model", "sentencepiece.bpe.model")
_CONFIGURATION = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "additional_chat_templates/tool_use.jinja",
    "config.json",  # `AutoTokenizer` finds the tokenizer's class by it
)


def download_tokenizer(
    repo: str, revision: str, folder: Path, *, setting: str, commit: str | None = None
) -> str:
    """Copy the files to `folder`, through the Hugging Face cache. Return the commit they came from.

    `commit` is what an earlier run found for `revision`, which is then not resolved again.
    """
    chosen: list[str] = []

    def choose(names: list[str]) -> list[str]:
        if any(name in names for name in _DEFINITIONS):
            wanted = [*_DEFINITIONS, *_CONFIGURATION]
        elif all(name in names for name in TWO_PARTS):
            wanted = [*TWO_PARTS, "added_tokens.json", *_CONFIGURATION]
        else:
            raise CorpusmillError(
                f"params.yaml: {setting}: {repo} has no tokenizer.json, no SentencePiece model, and no "
                f"vocab.json with merges.txt. Choose another {setting}.repo."
            )
        chosen[:] = (name for name in wanted if name in names)
        return chosen

    if cached := cached_model(repo, commit or revision, choose):  # which lists no branch, only commits
        commit = commit or revision
    else:
        cached, commit = download_model(repo, revision, choose, setting=setting, commit=commit)
    with atomic_folder(folder) as unfinished:
        for name in chosen:
            (unfinished / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(cached / name, unfinished / name)
    return commit
