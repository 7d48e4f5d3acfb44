"""Resolve a revision to its commit, and a config and split to files. `datasets` knows the rules."""

import json
import re
import tempfile
from collections.abc import Collection
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from huggingface_hub import HfFileSystem, constants, errors

from corpusmill.core.errors import CorpusmillError
from corpusmill.hub import cache
from corpusmill.hub.client import HubClient
from corpusmill.hub.failures import explain_gate, explained
from corpusmill.hub.revisions import is_commit, resolve_revision
from corpusmill.sources.hub.cards import card_options
from corpusmill.sources.hub.conversions import PARTIAL, converted_files
from corpusmill.sources.hub.crawls import crawl_configs, is_crawl

_LISTING_VERSION = 3  # raise it when the same request would give another listing
_READABLE = ("parquet", "json", "csv", "text", "arrow")  # the builders of `datasets`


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
    card_options: dict[str, Any] = field(default_factory=dict)  # how its card says to read the files
    is_partial: bool = False  # whether the files hold only the start of the split
    unread_crawls: int = 0  # WARC and WET files beside them


class _NoBuilder(CorpusmillError):
    """`datasets` finds no files in a format that both it and we read."""


def list_files(request: Request, client: HubClient, setting: str, *, crawls: bool = False) -> Listing:
    """A pinned revision that was listed before needs no request. `crawls` asks for its WARC and WET files."""
    if is_commit(request.revision) and (
        listing := _remembered(_listing_path(request, request.revision, crawls))
    ):
        return listing
    repo, commit = resolve_revision(request.dataset, request.revision, repo_type="dataset", setting=setting)
    if listing := _remembered(path := _listing_path(request, commit, crawls)):
        return listing
    try:
        with explained(setting, repo, request.revision):
            listing = _list(request, repo, commit, setting, crawls)
    finally:
        if client.failure:  # whatever was found may be only a part
            raise client.failure
    cache.store(path, json.dumps(asdict(listing)).encode())
    return listing


def _listing_path(request: Request, commit: str, crawls: bool) -> Path:
    name = cache.key(request.config, request.split, crawls, _LISTING_VERSION)
    return cache.commit_folder(request.dataset, commit) / f"{name}.json"


def _remembered(path: Path) -> Listing | None:
    with suppress(OSError, ValueError, TypeError):
        return Listing(**json.loads(path.read_bytes()))
    return None


def _list(request: Request, repo: str, commit: str, setting: str, crawls: bool) -> Listing:
    # `datasets` gets this same instance, which keeps its listings, so no request is repeated.
    files, root = HfFileSystem(endpoint=constants.ENDPOINT, token=None), f"datasets/{repo}@{commit}/"

    def chosen_among(configs: dict[str, dict[str, list[str]]]) -> Listing:
        config, split = _choose(request, repo, configs, setting)
        sizes = {path: files.info(root + path)["size"] for path in configs[config][split]}
        return Listing(repo, commit, config, sizes, is_partial=split.startswith(PARTIAL))

    top: Any = files.ls(root, detail=True)
    has_folders_only = all(each["type"] != "file" or each["name"].startswith(f"{root}.") for each in top)
    if has_folders_only and (
        configs := converted_files(path.removeprefix(root) for path in files.find(root))
    ):
        return chosen_among(configs)
    if not crawls:
        try:
            return _list_by_builder(request, repo, commit, setting, files)
        except _NoBuilder:
            if not _crawls_seen(files, root):
                raise
    try:
        configs = crawl_configs(files, root)
    except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError) as error:  # from its card
        raise CorpusmillError(f"params.yaml: {_explain(error, request, repo, setting)}") from None
    if not configs:
        raise CorpusmillError(
            f"params.yaml: {setting} names {repo}, but no split of it has WARC or WET files. Check `include`."
        )
    return chosen_among(configs)


def _crawls_seen(files: HfFileSystem, root: str) -> int:
    """In the folders that were listed so far, which takes no request."""
    entries = (
        entry
        for folder, listed in files.dircache.items()
        if f"{folder}/".startswith(root)
        for entry in listed
    )
    return sum(is_crawl(entry["name"]) for entry in entries)


def _list_by_builder(request: Request, repo: str, commit: str, setting: str, files: HfFileSystem) -> Listing:
    builder, root = _builder(request, repo, commit, setting), f"datasets/{repo}@{commit}/"
    splits = {str(split): urls for split, urls in builder.config.data_files.items()}
    if request.split not in splits:
        raise _no_such_split(request, repo, splits, setting)
    if builder.name not in _READABLE:
        raise _NoBuilder(
            f"params.yaml: {setting} names {repo}, whose format is {builder.name}. "
            f"Use a dataset in one of these: {', '.join(_READABLE)}."
        )
    prefix, urls = f"hf://{root}", sorted(set(splits[request.split]))
    if not all(url.startswith(prefix) and "::" not in url for url in urls):
        raise CorpusmillError(
            f"params.yaml: {setting} names {repo}, whose card points to files outside it, which no commit "
            "pins. Download them, and list them under sources.local."
        )
    sizes = {url.removeprefix(prefix): files.info(url)["size"] for url in urls}
    return Listing(
        repo,
        commit,
        builder.config.name,
        sizes,
        card_options(builder.config),
        unread_crawls=_crawls_seen(files, root),
    )


def _choose(
    request: Request, repo: str, configs: dict[str, dict[str, list[str]]], setting: str
) -> tuple[str, str]:
    """The config and the split, where `datasets` can't choose them."""
    config = request.config or "default"
    if config == "default" and len(configs) == 1:
        (config,) = configs
    elif request.config not in configs:
        raise CorpusmillError(f"params.yaml: {_explain_configs(request, repo, ', '.join(configs), setting)}")
    for split in (request.split, PARTIAL + request.split):
        if split in configs[config]:
            return config, split
    raise _no_such_split(request, repo, [name.removeprefix(PARTIAL) for name in configs[config]], setting)


def _no_such_split(request: Request, repo: str, splits: Collection[str], setting: str) -> CorpusmillError:
    return CorpusmillError(
        f"params.yaml: {setting}.split is {request.split}, but {repo} has no such split. "
        f"Use one of: {', '.join(splits)}."
    )


def _explain_configs(request: Request, repo: str, names: str, setting: str) -> str:
    return f"{setting}.config is {request.config or 'not set'}, but {repo} needs one of: {names}."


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
        kind = (
            _NoBuilder if isinstance(error, datasets.exceptions.DataFilesNotFoundError) else CorpusmillError
        )
        raise kind(f"params.yaml: {_explain(error, request, repo, setting)}") from None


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
        return _explain_configs(request, repo, (configs[1] or configs[2]).replace("'", ""), setting)
    detail = message.partition("\n")[0][:300] or type(error).__name__
    return f"{setting} names {repo}, which has no usable data files ({detail}). Check its page on the Hub."
