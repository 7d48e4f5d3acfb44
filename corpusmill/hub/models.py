"""Download the chosen files of a model at one commit, into the Hugging Face cache."""

import glob
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from huggingface_hub import HfApi, constants, errors, get_cached_repo_tree, snapshot_download
from huggingface_hub.utils.tqdm import disable_progress_bars

from corpusmill.hub import cache
from corpusmill.hub.client import hub_client
from corpusmill.hub.failures import explained
from corpusmill.hub.revisions import is_commit, resolve_revision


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
