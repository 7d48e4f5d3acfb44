"""WARC and WET files on the Hub. `datasets` has no builder for them, but its rules for splits still hold."""

from collections.abc import Iterable
from typing import Any

from huggingface_hub import DatasetCard, HfFileSystem

from corpusmill.sources.formats import FORMATS, suffix_of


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
