"""Tell from a dataset's names and its card which files are notes, and which are of a split."""

import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from corpusmill.readers.formats import holds_rows, is_crawl, suffix_of
from corpusmill.readers.rows import SPLITS

_FRONT_MATTER = re.compile(r"---\n(.*?)\n---", re.DOTALL)
_CARD_KEY = re.compile(
    r"^(configs|dataset_info|task_categories|size_categories|pretty_name|license|language):", re.M
)
_NOTE = re.compile(r"(?i)(readme|licen[sc]e(-\w+)?|citation|notice)(\.\w+)?|dataset_infos\.json")
_SPLIT_WORD = re.compile(f"(?<![a-z])({'|'.join(SPLITS)})(?![a-z])")
# Under another suffix, as in test_parser.py or evaluation.md, such a word names a subject and no split.
_TEXT_SUFFIXES = ("", ".txt", ".text", ".raw", ".tokens")
_NUMBERING = re.compile(r"(?<![a-z])(?:of|part|shard|chunk)(?![a-z])|[0-9a-f]{16}|[\W\d_]")


def notes_among(top: Path, names: list[str]) -> set[str]:
    """Find the files that describe a dataset: its card, and a README, a licence or a script beside it."""
    found: set[str] = set()
    for card in (name for name in names if name.rpartition("/")[2] == "README.md"):
        if not _CARD_KEY.search(front_matter := _front_matter(top / card)):
            continue
        folder = card.removesuffix("README.md")
        inside = [name.removeprefix(folder) for name in names if name.startswith(folder)]
        if any(holds_rows(name) or name.startswith(("data/", "train.txt")) for name in inside):
            scripts = (".py",) if "dataset_info:" in front_matter else ()
            beside = (name for name in inside if _NOTE.fullmatch(name) or name.endswith(scripts))
            found.update(folder + name for name in beside if "/" not in name)
    # Without a card, they are known by the rows around them. Among other text they are documents too.
    notes = {name for name in names if _NOTE.fullmatch(name.rpartition("/")[2]) and not holds_rows(name)}
    others = set(names) - notes - found
    return found | notes if others and all(map(_is_data, others)) else found


def splits_of(top: Path, names: list[str], wanted: str) -> dict[str, str]:
    """Find each file's split, if it has one: by the card, else by the last such word in its path."""
    known = SPLITS | {wanted.lower(): canonical_split(wanted)}
    word = re.compile(f".*(?<![a-z])({'|'.join(map(re.escape, known))})(?![a-z])", re.DOTALL)
    named = {name: known[found[1]] for name in names if (found := word.match(name.lower()))}
    return named | _splits_by_card(top, names)


def evaluation_files(top: Path, names: list[str]) -> set[str]:
    """Find the test and validation files that lie beside other data. A benchmark's folder has no other.

    Nobody has said that the folder has splits, so a word in a path is not enough: `the-acid-test.txt` is a
    book. A file counts by the card, by a bare name such as `val.txt`, or by a twin that says `train` in the
    same place. A table also counts beside any training table, or among tables if its name ends in the word.
    """
    by_card = _splits_by_card(top, names)
    words = {name: list(_split_words(name)) for name in names if name not in by_card}
    training = {name for name, found in words.items() if any(split == "train" for split, _ in found)}
    twins = {place for name in training for split, place in words[name] if split == "train"}
    has_training_table, all_tables = any(map(_is_data, training)), all(map(_is_data, names))

    def is_evaluation(name: str) -> bool:
        places = [place for split, place in words[name] if split != "train"]
        if not places or not twins.isdisjoint(places) or ("/" not in name and ("", "", "") in places):
            return bool(places)
        is_clear = has_training_table or (all_tables and not places[-1][2])
        return is_clear and _is_data(name) and words[name][-1][0] != "train"

    found = {name for name, split in by_card.items() if split in ("validation", "test")}
    found.update(filter(is_evaluation, words))
    return found if len(found) < len(names) else set()


def canonical_split(split: str) -> str:
    """Return one name for the spellings of a split: `dev` -> `validation`."""
    return SPLITS.get(split.lower(), split)


def _split_words(name: str) -> Iterator[tuple[str, tuple[str, str, str]]]:
    """Yield each split that a path names, with its place: the folder, and the letters before and after it."""
    if not _SPLIT_WORD.search(path := name.lower()):
        return
    if not _is_data(name) and suffix_of(name) not in _TEXT_SUFFIXES:
        return
    if suffix := suffix_of(name):
        path = path[: path.rindex(suffix)]
    for found in _SPLIT_WORD.finditer(path):
        folder, _, before = path[: found.start()].rpartition("/")
        after = path[found.end() :].partition("/")[0]
        yield SPLITS[found[1]], (folder, _NUMBERING.sub("", before), _NUMBERING.sub("", after))


def _is_data(name: str) -> bool:
    return holds_rows(name) or is_crawl(name)


def _splits_by_card(top: Path, names: list[str]) -> dict[str, str]:
    """Give each file the split of the first pattern in the card that it fits."""
    listed = reversed(_card_patterns(top / "README.md"))
    return {
        name: canonical_split(split)
        for pattern, split in listed
        for name in names
        if fnmatchcase(name, pattern)
    }


def _front_matter(card: Path) -> str:
    found = _FRONT_MATTER.match(card.read_text("utf-8-sig", "replace")) if card.is_file() else None
    return found[1] if found else ""


def _card_patterns(card: Path) -> list[tuple[str, str]]:
    """Return each (pattern, split) under the card's `configs`. A card that can't be understood has none."""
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
