"""Read params.yaml as DVC does (YAML 1.2), and check every section and the links between them."""

import difflib
import json
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any, get_args, get_origin

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from corpusmill.core import layout
from corpusmill.core.errors import CorpusmillError
from corpusmill.settings.artifacts import (
    ChatSetSettings,
    CommunicationSettings,
    CorpusSettings,
    HoldoutSettings,
    QualitySettings,
    SFTSettings,
    ShardSettings,
    WindowSettings,
)
from corpusmill.settings.base import Entry, Input, Kind, Name, Output, Section
from corpusmill.settings.evaluation import CompareSettings, ProbeSettings
from corpusmill.settings.inputs import HubSource, LocalSource
from corpusmill.settings.sources import (
    CuratedSource,
    CustomSource,
    HeldOutCount,
    HeldOutSettings,
    MixedSource,
    SelectedSource,
)
from corpusmill.settings.tokenizers import PretrainedSettings, TokenizerSettings, VocabBundleSettings

# MERGED The table of kinds: a line for each section of params.yaml, in the order that data flows.
#
# Every section is optional. A mapping of names is a stage for each of its entries.


class Sources(Section):
    hub: dict[Name, HubSource] = {}
    """A dataset on the Hugging Face Hub, saved to `data/raw/NAME`. See [Hub datasets](hub.md)."""
    local: dict[Name, LocalSource] = {}
    """Your own file or folder, saved to `data/raw/NAME`. See [file formats](formats.md)."""
    curated: dict[Name, CuratedSource] = {}
    """A cleaned copy of a source. Every rule is off by default. See [cleaning rules](curate.md)."""
    custom: dict[Name, CustomSource] = {}
    """A source that your own script makes from another. See [your own code](custom.md)."""
    selected: dict[Name, SelectedSource] = {}
    """The documents that a classifier scores highest. Give `like` or `model`, and `keep` or `min_score`.
    See [the learned filter](select.md)."""
    mixed: dict[Name, MixedSource] = {}
    """A source that draws on several, by shares of tokens. See [mixes](mixing.md)."""

    def names(self) -> list[str]:
        return [name for _, group in self for name in group]


class Params(Section):
    sources: Sources = Sources.model_construct()
    """Lists of documents. A setting that asks for a source takes the name of one of any kind."""
    held_out: dict[Name, HeldOutCount] = {}
    """For each source named, how many of its first distinct documents to keep out of all training data. A
    source with fewer is an error. `null` takes all, as for a benchmark. `auto` takes a twentieth, from 1 to
    200, and nothing from a source of one document. See [held-out text](mixing.md#held-out-text)."""
    pretrained: dict[Name, PretrainedSettings] = {}
    """A published tokenizer, saved to `data/pretrained/NAME`. If one is named `gpt2`, the metrics of
    `tokenizer` compare with it."""
    tokenizer: TokenizerSettings | None = None
    """The byte-level BPE to train, saved to `data/tokenizer`. See [the tokenizer](artifacts.md#tokenizer)."""
    vocab_bundle: VocabBundleSettings | None = None
    """A lower-case ASCII vocabulary with priors, saved to `data/vocab_bundle`.
    See [the vocab bundle](vocab-bundle.md)."""
    windows: WindowSettings | None = None
    """What `holdout` and `corpus` share. It builds nothing by itself. See [windows](artifacts.md#windows)."""
    holdout: HoldoutSettings | None = None
    """A test split and a small train split of windows: `data/test_tokens.npz` and `data/train_tokens.npz`."""
    corpus: CorpusSettings | None = None
    """Training windows that avoid the test split: `data/corpus_300k.npz`."""
    communication: CommunicationSettings | None = None
    """Sources joined into one tensor, `data/communication_corpus.pt`. See [streams](artifacts.md#streams)."""
    quality: QualitySettings | None = None
    """A stream with more sources added, `data/quality_corpus.pt`."""
    sft: SFTSettings | None = None
    """Chats as token ids with loss masks, saved to `data/sft`. See [chats](chat.md)."""
    chat_sets: dict[Name, ChatSetSettings] = {}
    """More chat data, for SFT, DPO or KTO, saved to `data/chat_sets/NAME`.
    See [preferences](chat.md#preferences)."""
    shards: dict[Name, ShardSettings] = {}
    """Token files in one trainer's layout, saved to `data/shards/NAME`.
    See [trainers](../guides/trainers.md)."""
    compare: dict[Name, CompareSettings] = {}
    """`corpusmill compare` as a stage, so that git tracks its verdicts.
    See [compare and tune](compare.md)."""
    probe: dict[Name, ProbeSettings] = {}
    """Tiny training runs that score a finished artifact. See [the probe](probe.md)."""
    user: Any = None
    """Anything, for [your own stages](custom.md#a-stage-of-your-own)."""

    def model_post_init(self, _: Any) -> None:
        for entry in self.entries():
            entry.settings.at(entry.key)

    def sections(self) -> Iterator[tuple[str, type[Kind], list[Entry]]]:
        """Each section that params.yaml has: its dotted key, its kind and its entries."""
        for prefix, parent in (("sources.", self.sources), ("", self)):
            for name, value in parent:
                key, annotation = prefix + name, type(parent).model_fields[name].annotation
                if key == "held_out":
                    yield from [(key, HeldOutSettings, [Entry(key, None, HeldOutSettings(), self)])] * bool(
                        value
                    )
                elif isinstance(value, Kind):
                    yield key, type(value), [Entry(key, None, value, self)]
                elif get_origin(annotation) is dict and name in parent.model_fields_set:
                    entries = [Entry(key, each, settings, self) for each, settings in value.items()]
                    yield key, get_args(annotation)[1], entries

    def entries(self) -> list[Entry]:
        return [entry for _, _, entries in self.sections() for entry in entries]

    def inputs(self) -> list[Input]:
        return list(dict.fromkeys(each for entry in self.entries() for each in entry.inputs()))

    def outputs(self) -> list[Output]:
        """All that the settings name, whether or not it is on disk."""
        return [output for entry in self.entries() for output in entry.settings.outputs(entry)]

    def source(self, name: str) -> Entry | None:
        groups = ((kind, group) for kind, group in self.sources if name in group)
        return next((Entry(f"sources.{kind}", name, group[name], self) for kind, group in groups), None)

    def made_from(self, name: str) -> set[str]:
        """A source, and every source whose documents can reach it."""
        found, pending = set(), {name}
        while pending:
            found.add(name := pending.pop())
            if entry := self.source(name):
                feeds = (f"{entry.key}.source", f"{entry.key}.anneal.")
                pending |= {each.value for each in entry.inputs() if each.key.startswith(feeds)} - found
        return found


# MERGED Turn pydantic's findings into sentences that give the dotted key and the fix.

_FIXES = {
    "greater_than": "Set it above {gt:.15g}.",
    "greater_than_equal": "Set it to {ge:.15g} or more.",
    "less_than": "Set it below {lt:.15g}.",
    "less_than_equal": "Set it to {le:.15g} or less.",
    "literal_error": "Set it to {expected}.",
    "int_type": "Set it to a whole number, without quotes or separators.",
    "float_type": "Set it to a number, without quotes.",
    "finite_number": "Set it to a finite number.",
    "bool_type": "Set it to true or false.",
    "string_type": "Set it to text, in quotes if it looks like a number.",
    "list_type": "Write it as a list: [a, b].",
    "dict_type": "Write it as a mapping: {{name: value}}, or {{}} for none.",
    "model_type": "Write it as a mapping: {{setting: value}}.",
    "too_short": "Give it at least one entry.",
}


def explain(detail: ErrorDetails, root: type[BaseModel]) -> str:
    location, kind, context = detail["loc"], detail["type"], detail.get("ctx", {})
    key = ".".join(str(part) for part in location if part != "[key]") or "the file"
    if kind == "missing":
        return f"{key} is missing. Add it."
    if kind == "extra_forbidden":
        own = (
            " Settings for your own stages go under `user`."
            if len(location) == 1 and "sources" in root.model_fields
            else ""
        )
        return (
            f"{key} is not a setting. {suggestion(str(location[-1]), _settings_at(root, location[:-1]))}{own}"
        )
    value = textwrap.shorten(json.dumps(detail["input"], default=str, ensure_ascii=False, skipkeys=True), 120)
    if kind == "value_error":
        return f"{key} is {value}, but {context['error']}"
    return f"{key} is {value}. " + (_FIXES[kind].format(**context) if kind in _FIXES else f"{detail['msg']}.")


def suggestion(word: str, choices: Iterable[str]) -> str:
    choices = list(choices)
    if close := difflib.get_close_matches(word, choices, 1):
        return f"Did you mean {close[0]}?"
    return f"The choices are: {', '.join(choices)}." if choices else "There are none yet."


def _settings_at(model: type[BaseModel], location: Sequence[str | int]) -> list[str]:
    annotation: Any = model
    for part in location:
        section = model_in(annotation)
        is_mapping = getattr(annotation, "__origin__", None) is dict
        if is_mapping:
            annotation = get_args(annotation)[1]
        elif section and part in section.model_fields:
            annotation = section.model_fields[str(part)].annotation
    section = model_in(annotation)
    return list(section.model_fields) if section else []


def model_in(annotation: Any) -> type[BaseModel] | None:
    """`Shuffle | None` -> `Shuffle`"""
    options = (annotation, *get_args(annotation))
    return next((kind for kind in options if isinstance(kind, type) and issubclass(kind, BaseModel)), None)


def load_params(path: Path = layout.PARAMS) -> Params:
    if not path.is_file():
        raise CorpusmillError(f"There is no {path} here. Run this in the root of a corpusmill project.")
    return parse_params(path.read_bytes(), path.as_posix())


def parse_params(content: bytes | str, name: str = "params.yaml") -> Params:
    try:
        params = Params.model_validate(YAML(typ="safe").load(content))
        problems = list(_broken_links(params))
    except ValidationError as error:
        problems = [explain(detail, Params) for detail in error.errors()]
    except (YAMLError, ValueError, RecursionError) as error:
        problems = [f"not valid YAML. Fix the line named below.\n{error}"]
    refuse(problems, name)
    return params


def refuse(problems: list[str], name: str = "params.yaml") -> None:
    if problems:
        raise CorpusmillError("\n".join(f"{name}: {problem}" for problem in problems))


def _broken_links(params: Params) -> Iterator[str]:
    taken: dict[str, str] = {}
    for entry in params.entries():
        # Sources of all kinds share a folder, and some file systems ignore letter case.
        place = f"{entry.section.partition('.')[0]}/{entry.name}".lower()
        if (other := taken.setdefault(place, entry.key)) != entry.key:
            yield f"{entry.key} has the same name as {other}. Rename one."
    names = params.sources.names()
    for each in params.inputs():
        if each.role == "source" and each.value not in names:
            advice = suggestion(each.value, names)
            yield f"{each.key} names {each.value!r}, which is not under `sources`. {advice}"
    problems = [problem for entry in params.entries() for problem in entry.settings.problems(entry)]
    yield from problems or _circles(params)


def _circles(params: Params) -> Iterator[str]:
    """Such as a mix that counts with a tokenizer that is trained on it."""
    makers = {output.path: output.entry.key for output in params.outputs()}
    needs: dict[str, dict[str, str]] = {}  # by entry: each entry that it reads, and the setting that says so
    for entry in params.entries():
        trains = any(stage.trains for stage in entry.settings.STAGES)
        needs[entry.key] = {"held_out": entry.key} if params.held_out and trains else {}
        for each in entry.inputs():
            made = (makers[path] for path in (each.path, *each.path.parents) if path in makers)
            needs[entry.key] |= dict.fromkeys(made, each.key)
    try:
        TopologicalSorter(needs).prepare()
    except CycleError as error:
        circle = error.args[1][::-1]
        names = " -> ".join(key.rpartition(".")[2] for key in circle)
        yield f"{needs[circle[0]][circle[1]]} leads back to itself ({names}). Name another source or path."


# MERGED Which of a project's outputs the user means.


def names_meant(word: str, paths: Mapping[str, Path]) -> list[str]:
    """`word` is a name, a stage such as `shards`, a path or a last part of either: `pretrain`."""
    typed = word.replace("@", "/").rstrip("/")
    for is_meant in (
        lambda name, path: typed in (name, name.partition("/")[0]),
        lambda name, path: name in ("test", "train") and typed in ("holdout", f"holdout/{name}"),
        lambda name, path: Path(word).resolve() in (path.resolve(), path.resolve().parent),
        lambda name, path: typed in (path.name, path.stem),
    ):
        if found := [name for name, path in paths.items() if is_meant(name, path)]:
            return found
    raise CorpusmillError(f"params.yaml names no artifact {word!r}. {suggestion(word, paths)}")
