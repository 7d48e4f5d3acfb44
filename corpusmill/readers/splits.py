"""Choose among the files of a folder or an archive: by `include`, by their names and by a dataset's card."""

import re
from collections.abc import Callable, Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Any, TypeVar

from corpusmill.core.errors import CorpusmillError
from corpusmill.readers.fields import SPLITS
from corpusmill.readers.formats import holds_rows, is_archive, is_crawl, suffix_of
from corpusmill.readers.junk import companions_among
from corpusmill.settings.inputs import FileSource

CLUTTER = re.compile(
    r"(?is)\..*|~\$.*|.*\.dvc|__pycache__|__macosx|thumbs\.db|desktop\.ini|_snapshot\.json"
    r"|_success|_(common_|spark_)?metadata|_temporary|_(started|committed)_\d+"  # From Spark and Dask.
)
_FRONT_MATTER = re.compile(r"---\n(.*?)\n---", re.DOTALL)
_CARD_KEY = re.compile(
    r"^(configs|dataset_info|task_categories|size_categories|pretty_name|license|language):", re.M
)
_NOTE = re.compile(r"(?i)(readme|licen[sc]e(-\w+)?|citation|notice)(\.\w+)?|dataset_infos\.json")
_SPLIT_WORD = re.compile(f"(?<![a-z])({'|'.join(SPLITS)})(?![a-z])")
# Under another suffix, as in test_parser.py or evaluation.md, such a word names a subject and no split.
_TEXT_SUFFIXES = ("", ".txt", ".text", ".raw", ".tokens")
_NUMBERING = re.compile(r"(?<![a-z])(?:of|part|shard|chunk)(?![a-z])|[0-9a-f]{16}|[\W\d_]")

_Source = TypeVar("_Source", bound=FileSource)
_Cards = Callable[[str], bytes]  # It gives the content of a README.md by its path.


def include_filter(patterns: Sequence[str] | None) -> Callable[[str], bool]:
    """Return a test of paths against patterns as in .gitignore, in any letter case. The last match wins.

    An archive passes unless a pattern rules it out, since the patterns then choose among its members.
    """
    if not patterns:
        return lambda _: True
    from pathspec import PathSpec

    lines = [pattern.lower().removeprefix("./") for pattern in patterns]
    spec = PathSpec.from_lines("gitignore", ["*", *lines] if lines[0].startswith("!") else lines)
    # A pattern with a folder in it can only match in that folder.
    starts = [
        re.split(r"[*?\[]", line.lstrip("/"))[0] if "/" in line.rstrip("/") else ""
        for line in lines
        if not line.startswith("!")
    ]

    def is_included(path: str) -> bool:
        if spec.match_file(path := path.lower()):
            return True
        if not is_archive(path) or spec.check_file(path).include is False:
            return False
        return any(path.startswith(start) or start.startswith(f"{path}/") for start in starts)

    return is_included


def left_out(
    paths: list[str], read: _Cards, settings: _Source, *, above: str = "", name: str = ""
) -> tuple[dict[str, str], _Source]:
    """Find a dataset's notes and other splits. Return each with its reason, and how to read the rest.

    `above` is the path of the archive that holds the files, which may name their split. A file that
    the user gave by itself has the empty path and a `name`, and is never left out.
    """
    if name and paths == [""]:
        return {}, left_out([name], read, settings)[1]
    asking = [each for each in settings.include or () if each.strip("*/") and each[0] != "!"]
    is_asked_for = include_filter(asking)
    notes = (path for path in _notes_among(read, paths) if not (asking and is_asked_for(path)))
    skipped = dict.fromkeys(notes, "dataset_metadata") | companions_among(paths, settings)
    data = [path for path in paths if path not in skipped]
    if settings.split is None:
        return skipped | dict.fromkeys(_evaluation_files(read, data), "other_split"), settings
    if settings.split == "all":
        return skipped, settings
    splits, split = _splits_of(read, data, settings.split, above), _canonical(settings.split)
    unopened = {path for path in data if is_archive(path) and path not in splits}
    if split not in splits.values() and not unopened:
        if not settings.rows_field and all(suffix_of(path) == ".json" for path in data):
            return skipped, settings.model_copy(update={"rows_field": settings.split})
        if not above:
            found = ", ".join(sorted(set(splits.values()))) or "none"
            raise CorpusmillError(
                f"params.yaml: {settings.key}.split is {settings.split}, but no file's name or folder says "
                f"so (splits found: {found}). If a column holds the split, use `where`."
            )
    others = (path for path in data if splits.get(path) != split and path not in unopened)
    return skipped | dict.fromkeys(others, "other_split"), settings


def agreed(hows: Sequence[_Source]) -> _Source:
    """Return the one way to read all of a source's paths or URLs, from what `left_out` gave for each."""
    if len({how.rows_field for how in hows}) > 1:
        raise CorpusmillError(
            f"params.yaml: {hows[0].key}.split names files in some of its places, and a key of JSON files in "
            "others. Make them two sources."
        )
    return hows[0]


def _notes_among(read: _Cards, names: list[str]) -> set[str]:
    """Find the files that describe a dataset: its card, and a README, a licence or a script beside it."""
    found: set[str] = set()
    for card in (name for name in names if name.rpartition("/")[2] == "README.md"):
        if not _CARD_KEY.search(front_matter := _front_matter(read(card))):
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


def _splits_of(read: _Cards, names: list[str], wanted: str, above: str) -> dict[str, str]:
    """Find each file's split, if it has one: by the card, else by the last such word in its path."""
    known = SPLITS | {wanted.lower(): _canonical(wanted)}
    word = re.compile(f".*(?<![a-z])({'|'.join(map(re.escape, known))})(?![a-z])", re.DOTALL)
    named = {name: known[found[1]] for name in names if (found := word.match((above + name).lower()))}
    return named | _splits_by_card(read, names)


def _evaluation_files(read: _Cards, names: list[str]) -> set[str]:
    """Find the test and validation files that lie beside other data. A benchmark's folder has no other.

    Nobody has said that the folder has splits, so a word in a path is not enough: `the-acid-test.txt` is a
    book. A file counts by the card, by a bare name such as `val.txt`, or by a twin that says `train` in the
    same place. A table also counts beside any training table, or among tables if its name ends in the word.
    """
    by_card = _splits_by_card(read, names)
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


def _canonical(split: str) -> str:
    """Return one name for the spellings of a split: `dev` -> `validation`."""
    return SPLITS.get(split.lower(), split)


def _split_words(name: str) -> Iterator[tuple[str, tuple[str, str, str]]]:
    """Yield each split that a path names, with its place: the folder, and the letters before and after it."""
    if not _SPLIT_WORD.search(path := name.lower()):
        return
    if not _is_data(name) and not is_archive(name) and suffix_of(name) not in _TEXT_SUFFIXES:
        return
    if suffix := suffix_of(name):
        path = path[: path.rindex(suffix)]
    for found in _SPLIT_WORD.finditer(path):
        folder, _, before = path[: found.start()].rpartition("/")
        after = path[found.end() :].partition("/")[0]
        yield SPLITS[found[1]], (folder, _NUMBERING.sub("", before), _NUMBERING.sub("", after))


def _is_data(name: str) -> bool:
    return holds_rows(name) or is_crawl(name)


def _splits_by_card(read: _Cards, names: list[str]) -> dict[str, str]:
    """Give each file the split of the first pattern in the card that it fits."""
    listed = reversed(_card_patterns(read("README.md")))
    return {
        name: _canonical(split) for pattern, split in listed for name in names if fnmatchcase(name, pattern)
    }


def _front_matter(card: bytes) -> str:
    found = _FRONT_MATTER.match(card.decode("utf-8-sig", "replace").replace("\r\n", "\n"))
    return found[1] if found else ""


def _card_patterns(card: bytes) -> list[tuple[str, str]]:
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
