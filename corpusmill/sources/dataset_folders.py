"""What a folder's own files say about it: which are a dataset's data, and of which split."""

import json
import re
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from corpusmill.core.errors import CorpusmillError
from corpusmill.sources.formats import holds_rows, suffix_of

_SPLITS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["validation", "valid", "val", "dev"], "validation"),
    **dict.fromkeys(["test", "testing", "eval", "evaluation"], "test"),
}
_FRONT_MATTER = re.compile(r"---\n(.*?)\n---", re.DOTALL)
_CARD_KEY = re.compile(
    r"^(configs|dataset_info|task_categories|size_categories|pretty_name|license|language):", re.M
)
_BESIDE_CARD = re.compile(r"(?i)(readme|licen[sc]e|citation|notice)(\.\w+)?|dataset_infos\.json")


def saved_dataset_files(folder: Path, name: str) -> set[str] | None:
    """The data files of a `save_to_disk` folder, which may also hold caches of the same rows."""
    is_dict = (folder / "dataset_dict.json").is_file()
    if not is_dict and not ((folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()):
        return None
    index = "dataset_dict.json" if is_dict else "state.json"
    try:
        state = json.loads((folder / index).read_bytes())
        if is_dict:
            files = {f"{split}/state.json" for split in state["splits"]}
        else:
            files = {entry["filename"] for entry in state["_data_files"]}
        missing = sorted(file for file in files if not (folder / file).is_file())
    except (ValueError, KeyError, TypeError, RecursionError):
        raise CorpusmillError(f"{name}/{index} lists no data files. Save the dataset again.") from None
    if missing:
        raise CorpusmillError(f"{name}/{missing[0]} is missing, though {index} lists it. Copy it again.")
    return files


def card_files(top: Path, names: list[str]) -> set[str]:
    """Of these files, each dataset's card, and the licence and the script beside it."""
    found: set[str] = set()
    for card in (name for name in names if name.rpartition("/")[2] == "README.md"):
        if not _CARD_KEY.search(front_matter := _front_matter(top / card)):
            continue
        folder = card.removesuffix("README.md")
        inside = [name.removeprefix(folder) for name in names if name.startswith(folder)]
        if any(holds_rows(name) or name.startswith(("data/", "train.txt")) for name in inside):
            scripts = (".py",) if "dataset_info:" in front_matter else ()
            beside = (name for name in inside if _BESIDE_CARD.fullmatch(name) or name.endswith(scripts))
            found.update(folder + name for name in beside if "/" not in name)
    return found


def notes_beside_rows(names: list[str]) -> list[str]:
    """A README, a licence and the like, if all the other files are tables."""
    notes = [name for name in names if _BESIDE_CARD.fullmatch(name) and not holds_rows(name)]
    others = [name for name in names if name not in notes]
    return notes if others and all(map(holds_rows, others)) else []


def splits_of(top: Path, names: list[str], wanted: str | None) -> dict[str, str]:
    """The split of each file that has one: by the folder's card, else by the last such word in its path."""
    known = _SPLITS | ({wanted.lower(): canonical_split(wanted)} if wanted else {})
    word = re.compile(f".*(?<![a-z])({'|'.join(map(re.escape, known))})(?![a-z])", re.DOTALL)
    listed, splits = _card_patterns(top / "README.md"), {}
    for name in names:
        if split := next((split for pattern, split in listed if fnmatchcase(name, pattern)), None):
            splits[name] = canonical_split(split)
        elif (found := word.match(name.lower())) and (
            wanted or holds_rows(name) or suffix_of(name) in (".txt", ".raw", ".tokens")
        ):
            splits[name] = known[found[1]]
    return splits


def canonical_split(split: str) -> str:
    return _SPLITS.get(split.lower(), split)


def _front_matter(card: Path) -> str:
    found = _FRONT_MATTER.match(card.read_text("utf-8-sig", "replace")) if card.is_file() else None
    return found[1] if found else ""


def _card_patterns(card: Path) -> list[tuple[str, str]]:
    """Each (pattern, split) under the card's `configs`. A card that can't be understood has none."""
    if "data_files" not in (text := _front_matter(card)):
        return []
    import yaml

    try:
        configs: Any = yaml.load(text, yaml.BaseLoader)["configs"]
        entries = [
            entry for config in configs for entry in config.get("data_files", []) if isinstance(entry, dict)
        ]
        paths = [(entry["path"], str(entry["split"])) for entry in entries]
        return [
            (str(one), split) for path, split in paths for one in (path if isinstance(path, list) else [path])
        ]
    except (yaml.YAMLError, KeyError, TypeError, AttributeError, RecursionError):
        return []
