"""Resolve a dataset's revision, config and split to its files."""

import csv
import json
import re
import tempfile
from collections import defaultdict
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from huggingface_hub import DatasetCard, HfFileSystem, constants, errors

from corpusmill.core.errors import CorpusmillError, warn
from corpusmill.hub import cache
from corpusmill.hub.client import HubClient, explain_gate, explained, is_commit, resolve_revision
from corpusmill.readers.files import ReadOptions
from corpusmill.readers.formats import FORMATS, suffix_of

# MERGED The reading options in a dataset's card, such as a CSV's column names, as our own.

_SEPARATORS = {"line": "\n", "paragraph": "\n\n"}
# Those that decide which rows and cells a file has. The rest are about types and speed.
_FOLLOWED = {"encoding": "encoding", "names": "header", "sep": "delimiter", "field": "rows_field"}
_NOT_FOLLOWED = (
    *("skiprows", "skipfooter", "nrows", "comment", "filters"),
    *("quotechar", "escapechar", "doublequote", "lineterminator", "dialect"),
)


def card_options(config: Any) -> dict[str, Any]:
    """What a builder's config of `datasets` says about reading, as plain values."""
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


def with_card_options(options: ReadOptions, card: dict[str, Any]) -> ReadOptions:
    """A setting that the user gave wins over the card."""
    if ignored := [f"{name}: {value}" for name, value in card.items() if name in (*_NOT_FOLLOWED, "header")]:
        warn(
            f"{options.setting}: its card has options that are not followed ({', '.join(ignored)}). "
            "Check the documents with `corpusmill show`, or use `revision: refs/convert/parquet`."
        )
    if options.separator is None and options.section_chars is None and options.format == "auto":
        options = replace(options, separator=_SEPARATORS.get(card.get("sample_by", "")))
    if options.quoting == "auto":
        options = replace(options, quoting=card.get("quoting", "auto"))
    given = {ours: card[name] for name, ours in _FOLLOWED.items() if name in card}
    if given.get("delimiter") == r"\t":  # as YAML's single quotes leave it; pandas takes it for a pattern
        given["delimiter"] = "\t"
    try:
        "a".encode(options.encoding or str(given.get("encoding", "utf-8")))
    except (LookupError, ValueError):
        raise CorpusmillError(
            f"params.yaml: {options.setting}: its card names the encoding {given['encoding']!r}, which is "
            f"not known. Set {options.setting}.encoding."
        ) from None
    if len(given.get("delimiter", ",")) != 1 and not options.delimiter:
        raise CorpusmillError(
            f"params.yaml: {options.setting}: its card separates cells by {given['delimiter']!r}, and only "
            f"one character can. Use `revision: refs/convert/parquet`, or set {options.setting}.delimiter."
        )
    return replace(options, **{name: value for name, value in given.items() if not getattr(options, name)})


# MERGED The Hub's own parquet copy of a dataset, on the branch refs/convert/parquet.
#
# It has no card, so `datasets` would join all its configs into one. It is known by its layout, not by the
# branch's name, which `corpusmill pin` replaces with a commit.

# CONFIG/SPLIT/0000.parquet. A split of over 10,000 files continues in SPLIT-part1, and so on.
_PATH = re.compile(r"(?P<config>[^/]+)/(?P<split>[^/]+?)(-part\d+)?/\d{4,}\.parquet")
PARTIAL = "partial-"  # before a split of which only the first 5 GB were converted


def converted_files(paths: Iterable[str]) -> dict[str, dict[str, list[str]]]:
    """The paths of each config and split, or nothing if these are not the files of a conversion."""
    configs: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for path in paths:
        if found := _PATH.fullmatch(path):
            configs[found["config"]][found["split"]].append(path)
        elif not path.startswith(".") and not path.endswith(".duckdb"):  # the viewer's search index
            return {}
    return {config: dict(splits) for config, splits in sorted(configs.items())}


# MERGED WARC and WET files on the Hub. `datasets` has no builder for them, but its rules for splits still
# hold.


def is_crawl(name: str) -> bool:
    return suffix_of(name) in FORMATS["WARC"].suffixes.split()


def asks_for_crawls(include: Iterable[str] | None) -> bool:
    return any(".warc" in pattern or ".wet" in pattern for pattern in include or ())


def crawl_configs(files: HfFileSystem, root: str) -> dict[str, dict[str, list[str]]]:
    """The crawl files of each config and split that has any, by their paths from `root`."""
    from datasets.data_files import DataFilesDict, get_data_patterns, sanitize_patterns

    readme, configs = f"{root}README.md", {}
    listed: Any = (
        DatasetCard(files.read_text(readme, "utf-8")).data.get("configs") if files.exists(readme) else None
    )
    for config in listed or [{"config_name": "default"}]:
        base = f"hf://{root}{config.get('data_dir', '')}".rstrip("/")
        given = config.get("data_files")
        splits = DataFilesDict.from_patterns(
            sanitize_patterns(given) if given else get_data_patterns(base), base
        )
        inside = {
            str(split): [url.removeprefix(f"hf://{root}") for url in urls if url.startswith(f"hf://{root}")]
            for split, urls in splits.items()
        }
        if found := {
            split: crawls for split, paths in inside.items() if (crawls := [*filter(is_crawl, paths)])
        }:
            configs[str(config["config_name"])] = found
    return configs


# MERGED Resolve a revision to its commit, and a config and split to files. `datasets` knows the rules.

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
