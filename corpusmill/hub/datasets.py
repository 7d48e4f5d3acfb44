"""Resolve a dataset's revision, config and split to its files, and to its card's options for reading them.

`datasets` knows the rules, with two exceptions: the Hub's own parquet conversions, and WARC and WET files.
"""

import csv
import json
import re
import tempfile
from collections import defaultdict
from collections.abc import Collection, Iterable
from contextlib import chdir, suppress
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from huggingface_hub import DatasetCard, HfFileSystem, constants, errors

from corpusmill.core.errors import CorpusmillError
from corpusmill.hub import cache
from corpusmill.hub.client import HubClient, explain_gate, explained, is_commit, resolve_revision
from corpusmill.readers.formats import is_crawl
from corpusmill.settings.inputs import HubSource

_LISTING_VERSION = 3  # Raise it when the same settings would give another listing.
_READABLE = ("parquet", "json", "csv", "text", "arrow")  # These are builders of `datasets`.
# A conversion has CONFIG/SPLIT/0000.parquet. A split of over 10,000 files continues in SPLIT-part1.
_CONVERTED_PATH = re.compile(r"(?P<config>[^/]+)/(?P<split>[^/]+?)(-part\d+)?/\d{4,}\.parquet")
PARTIAL = "partial-"  # It stands before a split of which only the first 5 GB were converted.

_SEPARATORS = {"line": "\n", "paragraph": "\n\n"}
# These options of a card decide which rows and cells a file has. The rest are about types and speed.
_FOLLOWED = {"encoding": "encoding", "names": "header", "sep": "delimiter", "field": "rows_field"}
_NOT_FOLLOWED = (
    *("skiprows", "skipfooter", "nrows", "comment", "filters"),
    *("quotechar", "escapechar", "doublequote", "lineterminator", "dialect"),
)

_Configs = dict[str, dict[str, list[str]]]  # The paths of each config and split.


@dataclass(frozen=True)
class Listing:
    """The files of one split, at one commit."""

    repo: str  # It differs from the setting if the dataset was renamed.
    commit: str
    config: str
    sizes: dict[str, int]  # By path in the repository.
    card_options: dict[str, Any] = field(default_factory=dict)  # How the card says to read the files.
    is_partial: bool = False  # Whether the files hold only the start of the split.
    unread_crawls: int = 0  # The number of WARC and WET files beside them.


class _NoBuilder(CorpusmillError):
    """A dataset with no files in a format that both `datasets` and the readers know."""


def list_files(settings: HubSource, revision: str, client: HubClient) -> Listing:
    """List the source's files at a revision. A commit that was listed before needs no request."""
    if is_commit(revision) and (listing := _cached_listing(settings, revision)):
        return listing
    repo, commit = resolve_revision(settings.dataset, revision, repo_type="dataset", setting=settings.key)
    if listing := _cached_listing(settings, commit):
        return listing
    try:
        with explained(settings.key, repo, revision):
            listing = _list(settings, repo, commit)
    finally:
        if client.failure:  # Whatever was found may be only a part.
            raise client.failure
    cache.store(_listing_path(settings, commit), json.dumps(asdict(listing)).encode())
    return listing


def with_card_options(settings: HubSource, card: dict[str, Any]) -> HubSource:
    """Return the settings with a card's options filled in. A setting that the user gave wins."""
    ignored = [f"{name}: {value}" for name, value in card.items() if name in (*_NOT_FOLLOWED, "header")]
    if ignored and not settings.ignore_card_options:
        raise CorpusmillError(
            f"params.yaml: {settings.key}: its card has options that can't be followed "
            f"({', '.join(ignored)}), so the rows would not be the dataset's. Use `revision: "
            "refs/convert/parquet`, or read the files without them, with `ignore_card_options: true`."
        )
    given = {ours: card[name] for name, ours in _FOLLOWED.items() if name in card}
    if given.get("delimiter") == r"\t":  # YAML's single quotes leave it so, and pandas reads it as a tab.
        given["delimiter"] = "\t"
    try:
        "a".encode(settings.encoding or str(given.get("encoding", "utf-8")))
    except (LookupError, ValueError):
        raise CorpusmillError(
            f"params.yaml: {settings.key}: its card names the encoding {given['encoding']!r}, which is "
            f"not known. Set {settings.key}.encoding."
        ) from None
    if len(given.get("delimiter", ",")) != 1 and not settings.delimiter:
        raise CorpusmillError(
            f"params.yaml: {settings.key}: its card separates cells by {given['delimiter']!r}, and only "
            f"one character can. Use `revision: refs/convert/parquet`, or set {settings.key}.delimiter."
        )
    changes = {name: value for name, value in given.items() if not getattr(settings, name)}
    if settings.separator is None and settings.section_chars is None and settings.format == "auto":
        changes["separator"] = _SEPARATORS.get(card.get("sample_by", ""))
    if settings.quoting == "auto":
        changes["quoting"] = card.get("quoting", "auto")
    return settings.model_copy(update=changes)


def _asks_for_crawls(settings: HubSource) -> bool:
    return any(".warc" in pattern or ".wet" in pattern for pattern in settings.include or ())


def _listing_path(settings: HubSource, commit: str) -> Path:
    name = cache.key(settings.config, settings.split, _asks_for_crawls(settings), _LISTING_VERSION)
    return cache.commit_folder(settings.dataset, commit) / f"{name}.json"


def _cached_listing(settings: HubSource, commit: str) -> Listing | None:
    with suppress(OSError, ValueError, TypeError):
        return Listing(**json.loads(_listing_path(settings, commit).read_bytes()))
    return None


def _list(settings: HubSource, repo: str, commit: str) -> Listing:
    # `datasets` gets this same instance, which keeps its listings, so no request is repeated.
    files, root = HfFileSystem(endpoint=constants.ENDPOINT, token=None), f"datasets/{repo}@{commit}/"

    def chosen_among(configs: _Configs) -> Listing:
        config, split = _choose(settings, repo, configs)
        sizes = {path: files.info(root + path)["size"] for path in configs[config][split]}
        return Listing(repo, commit, config, sizes, is_partial=split.startswith(PARTIAL))

    top: Any = files.ls(root, detail=True)
    has_folders_only = all(each["type"] != "file" or each["name"].startswith(f"{root}.") for each in top)
    if has_folders_only and (
        configs := _converted_files(path.removeprefix(root) for path in files.find(root))
    ):
        return chosen_among(configs)
    if not _asks_for_crawls(settings):
        try:
            return _list_by_builder(settings, repo, commit, files)
        except _NoBuilder:
            if not _crawls_seen(files, root):
                raise
    try:
        configs = _crawl_configs(files, root)
    except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError) as error:  # A bad card.
        raise CorpusmillError(f"params.yaml: {_explain(error, settings, repo)}") from None
    if not configs:
        raise CorpusmillError(
            f"params.yaml: {settings.key} names {repo}, but no split of it has WARC or WET files. "
            "Check `include`."
        )
    return chosen_among(configs)


def _crawls_seen(files: HfFileSystem, root: str) -> int:
    """Count the crawl files in the folders that were listed so far, which takes no request."""
    folders = (entries for folder, entries in files.dircache.items() if f"{folder}/".startswith(root))
    return sum(is_crawl(entry["name"]) for entries in folders for entry in entries)


def _list_by_builder(settings: HubSource, repo: str, commit: str, files: HfFileSystem) -> Listing:
    builder, root = _builder(settings, repo, commit), f"datasets/{repo}@{commit}/"
    splits = {str(split): urls for split, urls in builder.config.data_files.items()}
    if settings.split not in splits:
        raise _no_such_split(settings, repo, splits)
    if builder.name not in _READABLE:
        raise _NoBuilder(
            f"params.yaml: {settings.key} names {repo}, whose format is {builder.name}. "
            f"Use a dataset in one of these: {', '.join(_READABLE)}."
        )
    prefix, urls = f"hf://{root}", sorted(set(splits[settings.split]))
    if not all(url.startswith(prefix) and "::" not in url for url in urls):
        raise CorpusmillError(
            f"params.yaml: {settings.key} names {repo}, whose card points to files outside it, which no "
            "commit pins. Download them, and list them under sources.local."
        )
    sizes = {url.removeprefix(prefix): files.info(url)["size"] for url in urls}
    options, crawls = _card_options(builder.config), _crawls_seen(files, root)
    return Listing(repo, commit, builder.config.name, sizes, options, unread_crawls=crawls)


def _choose(settings: HubSource, repo: str, configs: _Configs) -> tuple[str, str]:
    """Choose the config and the split, where `datasets` can't."""
    config = settings.config or "default"
    if config == "default" and len(configs) == 1:
        (config,) = configs
    elif settings.config not in configs:
        raise CorpusmillError(f"params.yaml: {_explain_configs(settings, repo, ', '.join(configs))}")
    for split in (settings.split, PARTIAL + settings.split):
        if split in configs[config]:
            return config, split
    raise _no_such_split(settings, repo, [name.removeprefix(PARTIAL) for name in configs[config]])


def _no_such_split(settings: HubSource, repo: str, splits: Collection[str]) -> CorpusmillError:
    return CorpusmillError(
        f"params.yaml: {settings.key}.split is {settings.split}, but {repo} has no such split. "
        f"Use one of: {', '.join(splits)}."
    )


def _explain_configs(settings: HubSource, repo: str, names: str) -> str:
    return f"{settings.key}.config is {settings.config or 'not set'}, but {repo} needs one of: {names}."


def _builder(settings: HubSource, repo: str, commit: str) -> Any:
    import datasets

    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # It would send a request to a third host.
    datasets.disable_progress_bars()
    try:
        # With a cache of its own, `datasets` would answer a failure with some other revision that it has.
        with tempfile.TemporaryDirectory() as empty:
            if int(datasets.__version__.partition(".")[0]) < 5:
                # It takes no hf:// address, and would read a local folder of the dataset's name instead.
                with chdir(empty):
                    return datasets.load_dataset_builder(
                        repo, settings.config, revision=commit, cache_dir=empty
                    )
            return datasets.load_dataset_builder(
                f"hf://datasets/{repo}", settings.config, revision=commit, cache_dir=empty
            )
    except (CorpusmillError, ModuleNotFoundError):
        raise
    except Exception as error:  # A card is anyone's YAML, and `datasets` raises many kinds of error.
        for cause in (error, error.__cause__):
            if isinstance(cause, errors.HfHubHTTPError | errors.OfflineModeIsEnabled):
                raise cause from None
        kind = (
            _NoBuilder if isinstance(error, datasets.exceptions.DataFilesNotFoundError) else CorpusmillError
        )
        raise kind(f"params.yaml: {_explain(error, settings, repo)}") from None


def _explain(error: Exception, settings: HubSource, repo: str) -> str:
    message = str(error)
    if "is a gated dataset" in message:
        return explain_gate(settings.key, repo)
    if message.startswith("Dataset scripts"):
        return (
            f"{settings.key} names {repo}, which needs its loader script, and remote code is never run. "
            "Try `revision: refs/convert/parquet`, the Hub's own conversion."
        )
    if configs := re.search(r"Available: \[(.*)\]|available configs: \[(.*)\]", message):
        return _explain_configs(settings, repo, (configs[1] or configs[2]).replace("'", ""))
    detail = message.partition("\n")[0][:300] or type(error).__name__
    return (
        f"{settings.key} names {repo}, which has no usable data files ({detail}). Check its page on the Hub."
    )


def _card_options(config: Any) -> dict[str, Any]:
    """Return what a builder's config of `datasets` says about reading, as plain values."""
    defaults = {field.name: field.default for field in fields(config)}
    changed = [name for name, default in defaults.items() if getattr(config, name) != default]
    options = {name: getattr(config, name) for name in changed if name in _FOLLOWED}
    options |= {name: str(getattr(config, name)) for name in changed if name in _NOT_FOLLOWED}
    # A header that is there but is to be replaced, or is absent with no names given, or is further down.
    if "header" in changed and config.header != (None if config.names else 0):
        options["header"] = str(config.header)
    if "quoting" in changed:
        options["quoting"] = "none" if config.quoting == csv.QUOTE_NONE else "double"
    return options | ({"sample_by": config.sample_by} if "sample_by" in defaults else {})


def _converted_files(paths: Iterable[str]) -> _Configs:
    """Group the files of the branch refs/convert/parquet, or return nothing if these are others.

    A conversion has no card, so `datasets` would join all its configs into one. It is known by its layout,
    since `corpusmill pin` replaces the branch's name with a commit.
    """
    configs: _Configs = defaultdict(lambda: defaultdict(list))
    for path in paths:
        if found := _CONVERTED_PATH.fullmatch(path):
            configs[found["config"]][found["split"]].append(path)
        elif not path.startswith(".") and not path.endswith(".duckdb"):  # That is the viewer's search index.
            return {}
    return {config: dict(splits) for config, splits in sorted(configs.items())}


def _crawl_configs(files: HfFileSystem, root: str) -> _Configs:
    """Group the WARC and WET files. `datasets` has no builder for them, but its rules for splits hold."""
    from datasets.data_files import DataFilesDict, get_data_patterns, sanitize_patterns

    readme, prefix = f"{root}README.md", f"hf://{root}"
    listed: Any = None
    if files.exists(readme):
        listed = DatasetCard(files.read_text(readme, "utf-8")).data.get("configs")
    configs: _Configs = {}
    for config in listed or [{"config_name": "default"}]:
        base = f"{prefix}{config.get('data_dir', '')}".rstrip("/")
        given = config.get("data_files")
        patterns = sanitize_patterns(given) if given else get_data_patterns(base)
        for split, urls in DataFilesDict.from_patterns(patterns, base).items():
            if crawls := [
                url.removeprefix(prefix) for url in urls if url.startswith(prefix) and is_crawl(url)
            ]:
                configs.setdefault(str(config["config_name"]), {})[str(split)] = crawls
    return configs
