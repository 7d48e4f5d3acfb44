"""Resolve a revision to its commit, and a config and split to files. `datasets` knows the rules."""

import json
import re
import tempfile
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, HfFileSystem, constants, errors

from corpusmill.core.errors import CorpusmillError
from corpusmill.sources.hub import cache
from corpusmill.sources.hub.client import HubClient, explain_gate, explained

_READABLE = ("parquet", "json", "csv", "text", "arrow")  # the builders of `datasets`
_SEPARATORS = {"line": "\n", "paragraph": "\n\n"}


@dataclass(frozen=True, kw_only=True)
class Request:
    dataset: str
    config: str | None
    split: str
    revision: str


@dataclass(frozen=True)
class Listing:
    repo: str  # differs from the request's if the dataset was renamed
    commit: str
    config: str
    sizes: dict[str, int]  # by path in the repository
    separator: str | None  # how the dataset cuts its text files into rows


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


def list_files(request: Request, client: HubClient, setting: str) -> Listing:
    """A pinned revision that was listed before needs no request."""
    if is_commit(request.revision) and (listing := _remembered(request, request.revision)):
        return listing
    repo, commit = resolve_revision(request.dataset, request.revision, repo_type="dataset", setting=setting)
    if listing := _remembered(request, commit):
        return listing
    try:
        with explained(setting, repo, request.revision):
            listing = _list(request, repo, commit, setting)
    finally:
        if client.failure:  # whatever was found may be only a part
            raise client.failure
    cache.store(_listing_path(request, commit), json.dumps(asdict(listing)).encode())
    return listing


def _listing_path(request: Request, commit: str) -> Path:
    return cache.commit_folder(request.dataset, commit) / f"{cache.key(request.config, request.split)}.json"


def _remembered(request: Request, commit: str) -> Listing | None:
    with suppress(OSError, ValueError, TypeError):
        return Listing(**json.loads(_listing_path(request, commit).read_bytes()))
    return None


def _list(request: Request, repo: str, commit: str, setting: str) -> Listing:
    builder = _builder(request, repo, commit, setting)
    splits = {str(split): files for split, files in builder.config.data_files.items()}
    if request.split not in splits:
        raise CorpusmillError(
            f"params.yaml: {setting}.split is {request.split}, but {repo} has no such split. "
            f"Use one of: {', '.join(splits)}."
        )
    if builder.name not in _READABLE:
        raise CorpusmillError(
            f"params.yaml: {setting} names {repo}, whose format is {builder.name}. "
            f"Use a dataset in one of these: {', '.join(_READABLE)}."
        )
    prefix, urls = f"hf://datasets/{repo}@{commit}/", sorted(set(splits[request.split]))
    if not all(url.startswith(prefix) and "::" not in url for url in urls):
        raise CorpusmillError(
            f"params.yaml: {setting} names {repo}, whose card points to files outside it, which no commit "
            "pins. Download them, and list them under sources.local."
        )
    # `datasets` made this same instance, so its listings are known and no request is repeated.
    files = HfFileSystem(endpoint=constants.ENDPOINT, token=None)
    sizes = {url.removeprefix(prefix): files.info(url)["size"] for url in urls}
    separator = _SEPARATORS.get(getattr(builder.config, "sample_by", ""))
    return Listing(repo, commit, builder.config.name, sizes, separator)


def _builder(request: Request, repo: str, commit: str, setting: str) -> Any:
    import datasets

    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # a request to a third host
    datasets.disable_progress_bars()
    try:
        # With a cache of its own, `datasets` would answer a failure with some other revision that it has.
        with tempfile.TemporaryDirectory() as empty:
            return datasets.load_dataset_builder(
                f"hf://datasets/{repo}", request.config, revision=commit, cache_dir=empty
            )
    except CorpusmillError:
        raise
    except Exception as error:  # a dataset's card is anyone's YAML, and `datasets` raises many kinds
        for cause in (error, error.__cause__):
            if isinstance(cause, errors.HfHubHTTPError | errors.OfflineModeIsEnabled):
                raise cause from None
        raise CorpusmillError(f"params.yaml: {_explain(error, request, repo, setting)}") from None


def _explain(error: Exception, request: Request, repo: str, setting: str) -> str:
    message = str(error)
    if "is a gated dataset" in message:
        return explain_gate(setting, repo)
    if message.startswith("Dataset scripts"):
        return (
            f"{setting} names {repo}, which needs its loader script, and remote code is never run. "
            "Try `revision: refs/convert/parquet`, the Hub's own conversion."
        )
    if configs := re.search(r"Available: \[(.*)\]|available configs: \[(.*)\]", message):
        names = (configs[1] or configs[2]).replace("'", "")
        return f"{setting}.config is {request.config or 'not set'}, but {repo} needs one of: {names}."
    detail = message.partition("\n")[0][:300] or type(error).__name__
    return f"{setting} names {repo}, which has no usable data files ({detail}). Check its page on the Hub."
