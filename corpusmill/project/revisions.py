"""Make sure that a stage gives the project's bytes, by corpusmill's revisions and by library versions.

DVC can't see into an installed library. So each kind of stage has a revision, a number that stands for its
behaviour. A project records the revisions that built it, its stanzas list them as params, and a stage refuses
to run on a corpusmill that has another. Other libraries are pinned in the project's requirements.txt, and a
stage checks only those that it uses.
"""

import json
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from corpusmill.core import layout
from corpusmill.core.errors import CorpusmillError, extra_of, first_line, needs_extras, project_pins
from corpusmill.core.files import check_version
from corpusmill.project.lock import read_lock
from corpusmill.settings.artifacts import SFTSettings, ShardSettings
from corpusmill.settings.base import OUR_TEMPLATE_START, Stage
from corpusmill.settings.evaluation import CompareSettings
from corpusmill.settings.inputs import LocalSource, ReadSettings, RemoteSource
from corpusmill.settings.mixed import MixedSource
from corpusmill.settings.params import Entry, Params
from corpusmill.settings.selected import SelectedSource
from corpusmill.settings.sources import CuratedSource
from corpusmill.settings.tokenizers import find_definition

# Version 2 has the same keys as 1. It says that the scripts import only `corpusmill.stage` and `.steps`.
FORMAT_VERSION = 2
NEEDS_UPGRADE = (
    "An earlier corpusmill wrote this project's stage scripts. To build with the installed one, run "
    "`corpusmill upgrade`. To stay with the earlier one, run `pip install -r requirements.txt`."
)
RECORD = Path("revisions.yaml")
# Another version of one of these could change an output. That of any other library is not checked.
DECIDE_BYTES = frozenset(
    {"pyarrow", "tokenizers", "gigatoken", "sentencepiece", "rensa", "pycld2"}
    | {"fastwarc", "turbohtml", "trafilatura", "pypdf", "mwparserfromhell"}
)

_BPE = ("tokenizers", "gigatoken")
# What a stage uses whatever its settings are. Arrow counts where it writes the output's bytes.
_ALWAYS_USED = {
    **dict.fromkeys(["ingest", "curate", "custom", "score", "selected", "mix", "held_out"], ("pyarrow",)),
    **dict.fromkeys(["holdout", "corpus", "communication", "quality"], ("pyarrow",)),
    **dict.fromkeys(["set_aside", "sft", "chat_sets", "shards"], ("pyarrow",)),
    **dict.fromkeys(["tokenizer", "vocab_bundle"], _BPE),
    "download": ("pyarrow",),
    "fetch": ("pyarrow", "datasets"),
    "probe": ("torch",),
}
# The optional libraries that read a kind of file, by its suffix before any for compression.
_READERS = {
    "pdf": ("pypdf",),
    **dict.fromkeys(["html", "htm", "xhtml", "epub"], ("turbohtml",)),
    "dump": ("mwparserfromhell",),
    **dict.fromkeys(["warc", "wet"], ("fastwarc", "turbohtml")),
}
_CLIENTS = {"s3": "s3fs", "gs": "gcsfs", "gcs": "gcsfs"}
_SUFFIX = re.compile(r"\.(\w+?)(?:\.(?:gz|zst|bz2|xz))?$")
_DUMP = re.compile(r"wik\w+-\w+-pages-.*\.xml")  # As Wikimedia names them.
_MOST_FILES_SEEN = 10_000  # of a source, so that a huge folder does not hold every stage up
_IN_LIBRARY = Path("corpusmill/project/revisions.yaml")
_NOTHING_LOST = "`dvc checkout` brings back any output that DVC has just removed."
_HEADING = """\
# Written by `corpusmill sync` and `corpusmill upgrade`. Commit it.
# DVC reruns a stage when its revision rises. `scripts` tells our stage scripts from your edits of them.
"""


def holds_library() -> bool:
    """Return whether this project is corpusmill's own repository with the original scripts and revisions."""
    return _IN_LIBRARY.is_file()


def project_file() -> Path:
    """Return the file that holds this project's revisions."""
    return _IN_LIBRARY if holds_library() else RECORD


@cache
def installed() -> dict[str, int]:
    """Return the revision of each kind of stage in the installed corpusmill."""
    return dict(_parse(Path(__file__).with_name(_IN_LIBRARY.name).read_bytes()))


def read_record() -> tuple[dict[str, int], dict[str, str]]:
    """Return the project's revisions, and the hash of each script as we wrote it."""
    if not (path := project_file()).is_file():
        return {}, {}
    try:
        record: dict[str, Any] = dict(_parse(path.read_bytes()))
        check_version(path, record.pop("format_version", FORMAT_VERSION), FORMAT_VERSION)
        scripts = dict(record.pop("scripts", None) or {})
        return {stage: int(revision) for stage, revision in record.items()}, scripts
    except (YAMLError, TypeError, ValueError) as error:
        raise CorpusmillError(
            f"{path.as_posix()} can't be read ({first_line(error)}). Restore it from git."
        ) from None


@cache  # Every stage reads the revisions several times, and ruamel is slow.
def _parse(content: bytes) -> Any:
    return YAML(typ="safe").load(content)


def record_bytes(stages: Collection[str], scripts: Mapping[str, str]) -> bytes:
    """Return the record of a project that has these stages, at the installed revisions."""
    lines = [f"format_version: {FORMAT_VERSION}"]
    lines += [f"{stage}: {number}" for stage, number in installed().items() if stage in stages]
    lines += ["scripts:", *(f'  {name}: "{digest}"' for name, digest in sorted(scripts.items()))]
    return (_HEADING + "\n".join(lines) + "\n").encode()


def has_old_scripts() -> bool:
    """Return whether release 0.2.0 wrote the project's scripts. A merge conflict in the record is no bar."""
    return RECORD.is_file() and bool(re.search(rb"^format_version: 1\s", RECORD.read_bytes(), re.MULTILINE))


def refuse_old_scripts() -> None:
    """Stop before anything is written in a project whose scripts can't run on this corpusmill."""
    if has_old_scripts():
        raise CorpusmillError(NEEDS_UPGRADE)


def refuse_other_behaviour(stages: Iterable[str]) -> None:
    """Stop if the installed library would give these stages other bytes than the project's."""
    refuse_old_scripts()
    recorded, ours = read_record()[0], installed()
    stages = [stage for stage in dict.fromkeys(stages) if stage in recorded]
    if differing := [stage for stage in stages if recorded[stage] != ours.get(stage)]:
        changes = ", ".join(
            f"{stage} ({recorded[stage]} here, {ours.get(stage)} installed)" for stage in differing
        )
        is_older = any(ours.get(stage, 0) < recorded[stage] for stage in differing)
        upgrade = "" if is_older else " To rebuild with the installed one, run `corpusmill upgrade`."
        raise CorpusmillError(
            f"The installed corpusmill would give other data than this project's. "
            f"It has other revisions: {changes}. "
            f"To keep the data, run `pip install -r requirements.txt`.{upgrade} {_NOTHING_LOST}"
        )


def libraries_used(entry: Entry, stage: Stage, root: Path = Path()) -> list[str]:
    """Return the libraries that an entry's stage uses, of those that are optional or decide its bytes.

    `root` is the project's folder, in which its sources and tokenizers are looked at.
    """
    used = list(_ALWAYS_USED.get(stage.name, ()))
    for each in entry.inputs(stage):
        if each.role == "tokenizer":
            saved_as = find_definition(root / each.path)
            is_sentencepiece = saved_as is not None and saved_as[1] == "sentencepiece"
            used += ("sentencepiece", "protobuf") if is_sentencepiece else _BPE
    match stage.name, entry.settings:
        case _, ReadSettings() as source:
            used += _readers(source, root)
        case "curate", CuratedSource(language=language, dedup=dedup):
            used += ["pycld2"] if language else []
            used += ["rensa"] if dedup == "near" else []
        case _, MixedSource(dedup="near"):
            used += ["rensa"]
        case "score", SelectedSource(ranks_passages=True):
            used += _BPE
        case "score", SelectedSource(by=str()):
            used += ["torch", "transformers", *_BPE]
        case "score", SelectedSource(model=str()):
            used += ["torch", "transformers"]
        case _, SFTSettings(template="tokenizer") | ShardSettings(template="tokenizer"):
            used += ["transformers"]
        case _, SFTSettings(template="auto", tokenizer=tokenizer, template_args=args):
            # A published tokenizer that has yet to be fetched is taken to have a template, as most do.
            is_awaited = (
                Path(tokenizer).is_relative_to(layout.pretrained_path("")) and not (root / tokenizer).exists()
            )
            used += (
                ["transformers"] if args or is_awaited or _has_published_template(root / tokenizer) else []
            )
        case _, ShardSettings(chat_template="auto", tokenizer=tokenizer, source=source):
            folders = (root / layout.snapshot_path(name) for name in layout.source_names(source))
            is_used = _has_published_template(root / tokenizer) and any(map(_has_chats, folders))
            used += ["transformers"] if is_used else []
        case _, CompareSettings(model="transformer"):
            used += ["torch"]
        case _, CompareSettings(tunes_model=True):
            used += ["torch", "transformers", *_BPE]
    return list(dict.fromkeys(used))


def missing_extras(params: Params) -> list[str]:
    """Return advice for each stage that has yet to run and needs an extra that is not installed.

    So a stage whose output was pulled needs none.
    """
    return _of_stages_to_run(params, _lacks_extras)


def refuse_other_versions(params: Params) -> None:
    """Stop a build in which a stage would run on another version of a library than the project pins."""
    if advice := _of_stages_to_run(params, _has_other_versions):
        raise CorpusmillError("\n".join(advice))


def refuse_unfit_libraries(entry: Entry, stage: Stage) -> None:
    """Stop a stage that has just started, if a library that it uses is missing or has another version."""
    used = libraries_used(entry, stage)
    if advice := _lacks_extras(entry.key, used) or _has_other_versions(entry.key, used):
        raise CorpusmillError(f"{advice} {_NOTHING_LOST}")


def installed_version(library: str) -> str | None:
    """Return a library's version without a local part such as `+cpu`, or None if it is not installed."""
    from importlib import metadata

    try:
        return metadata.version(library).partition("+")[0]
    except metadata.PackageNotFoundError:
        return None


def _has_published_template(folder: Path) -> bool:
    """Tell whether a tokenizer's folder has a chat template that is not ours."""
    with suppress(OSError):
        return not (folder / "chat_template.jinja").read_bytes().startswith(OUR_TEMPLATE_START.encode())
    template = _entry_of(folder / "tokenizer_config.json", "chat_template")
    return bool(template) and not str(template).startswith(OUR_TEMPLATE_START)


def _has_chats(snapshot: Path) -> bool:
    return bool(_entry_of(snapshot / "_snapshot.json", "chats"))


def _entry_of(path: Path, key: str) -> Any:
    """Return a value of a JSON file, or None. The stage that reads the file reports any damage."""
    with suppress(OSError, ValueError, AttributeError):
        return json.loads(path.read_bytes()).get(key)
    return None


def _readers(source: ReadSettings, root: Path) -> Iterator[str]:
    """Yield the libraries that read a source. Files are judged by name or URL, and the Hub's not at all."""
    if source.html == "careful":
        yield "trafilatura"
    if source.html or source.format == "html":
        yield "turbohtml"
    if isinstance(source, RemoteSource):
        yield from filter(None, (_CLIENTS.get(url.partition(":")[0]) for url in source.urls))
        yield from _readers_of(source.urls) if source.format == "auto" else ()
    # Another `format` reads a page or a crawl as it stands.
    if not isinstance(source, LocalSource) or source.format not in ("auto", "html"):
        return
    if source.include and all(map(_is_for_one_plain_suffix, source.include)):
        return
    for path in (root / path for path, _ in source.each_path()):
        names = (name for _, _, files in os.walk(path) for name in files)
        if _readers_of([path.name, *islice(names, _MOST_FILES_SEEN)]):
            # Only this is worth the readers' imports: `include` or .gitignore may leave those files out.
            from corpusmill.readers.local import file_names

            files = file_names(source.model_copy(update={"path": str(path)}))
            # Pages among other files are skipped where their library is missing, unless the project pins it.
            others = [name for name in files if _readers_of([name]) != list(_READERS["html"])]
            has_library = installed_version("turbohtml") or "turbohtml" in project_pins()
            yield from _readers_of(others if others and not has_library else files)


def _is_for_one_plain_suffix(pattern: str) -> bool:
    """Tell a pattern such as `**/*.py`, which picks no file that needs an optional reader."""
    return bool(re.search(r"\*\.(?!gz|zst|bz2|xz)\w+$", pattern)) and not _readers_of([pattern])


def _readers_of(names: Iterable[str]) -> list[str]:
    suffixes = {
        "dump" if _DUMP.search(name) else found[1]
        for name in names
        if (found := _SUFFIX.search(name.lower()))
    }
    return [library for suffix in _READERS if suffix in suffixes for library in _READERS[suffix]]


def _lacks_extras(key: str, used: list[str]) -> str | None:
    extras = [extra for library in used if (extra := extra_of(library)) and not installed_version(library)]
    return needs_extras(key, extras) if extras else None


def _has_other_versions(key: str, used: list[str]) -> str | None:
    pins = project_pins()
    differing = [
        f"{library} is {version}, not {pins[library]}"
        for library in used
        if library in DECIDE_BYTES and library in pins
        if (version := installed_version(library)) and _release(version) != _release(pins[library])
    ]
    if not differing:
        return None
    return (
        f"{key} could get other data from the installed libraries: {', '.join(differing)}. Run "
        "`pip install -r requirements.txt`, or accept the installed version by pinning it in that file."
    )


def _release(version: str) -> str:
    """Return a version as pip compares it, for which 22.0 is 22.0.0."""
    return re.sub(r"(\.0)+$", "", version.partition("+")[0])


def _of_stages_to_run(params: Params, fault_of: Callable[[str, list[str]], str | None]) -> list[str]:
    """Return what `fault_of` finds in the libraries of each stage that is not built yet."""
    faults = {
        (entry.key, stage.name): fault
        for entry in params.entries()
        for stage in entry.settings.STAGES
        if (fault := fault_of(entry.key, libraries_used(entry, stage)))
    }
    unbuilt = _unbuilt_stages(params) if faults else set()
    return list(dict.fromkeys(fault for stage, fault in faults.items() if stage in unbuilt))


def _unbuilt_stages(params: Params) -> set[tuple[str, str]]:
    """Return each entry and stage that dvc.lock lacks or has at other settings, and all that read them.

    Changed files are not looked at, since DVC alone can hash them quickly. Their stage checks for itself.
    """
    try:
        runs = read_lock()
    except CorpusmillError:
        runs = {}
    waiting = [(entry, stage) for entry in params.entries() for stage in entry.settings.STAGES]
    unbuilt: set[tuple[str, str]] = set()
    changing: list[Path] = []
    while found := [
        (entry, stage)
        for entry, stage in waiting
        if (entry.key, stage.name) not in unbuilt
        if not (run := runs.get(entry.address(stage)))
        or run.changes(params)
        or any(each.path.is_relative_to(out) for each in entry.inputs(stage) for out in changing)
    ]:
        unbuilt |= {(entry.key, stage.name) for entry, stage in found}
        changing += [output.path for entry, _ in found if (output := entry.output())]
    return unbuilt
