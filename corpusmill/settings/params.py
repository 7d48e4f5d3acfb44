"""Read params.yaml as DVC does (YAML 1.2), and relate its sections to each other.

sections.py has the table of kinds. What one section needs of another is decided here, so that each kind stays
a plain model.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache, lru_cache
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from corpusmill.core import layout
from corpusmill.core.errors import CorpusmillError
from corpusmill.settings.artifacts import (
    CorpusSettings,
    HoldoutSettings,
    QualitySettings,
    SFTSettings,
    ShardSettings,
    TokenArtifact,
)
from corpusmill.settings.base import (
    OUR_TOKENIZER,
    Input,
    Kind,
    Reader,
    Stage,
    explain,
    model_in,
    refuse,
    suggestion,
)
from corpusmill.settings.evaluation import BYTES, CompareSettings
from corpusmill.settings.inputs import ReadSettings
from corpusmill.settings.mixed import MixedSource
from corpusmill.settings.scored import (
    SetAsideSettings,
    set_aside_inputs,
    set_aside_keys,
    set_aside_remark,
    sets_text_aside,
    validation_problems,
)
from corpusmill.settings.sections import Sections, Sources
from corpusmill.settings.selected import SelectedSource
from corpusmill.settings.sources import CuratedSource, HeldOutSettings
from corpusmill.settings.stand_ins import stand_in_keys, stand_in_problems, tokenizer_inputs, waiting_sources
from corpusmill.settings.tokenizers import TokenizerSettings, VocabBundleSettings


class Params(Sections):
    """All of params.yaml, in the order that data flows. Every section is optional."""

    def model_post_init(self, _: Any) -> None:
        """Tell each kind its key."""
        for entry in self.entries():
            entry.settings.at(entry.key)

    def sections(self) -> Iterator[tuple[str, type[Kind], list["Entry"]]]:
        """Yield the dotted key, the kind and the entries of each section that params.yaml has."""
        for section, kind in kinds().items():
            prefix, _, name = section.rpartition(".")
            parent = self.sources if prefix else self
            value = getattr(parent, name, None)
            if section == "set_aside" and sets_text_aside(self):  # It has no section of its own.
                value = kind().at(section)
            if section == "held_out":  # Its mapping holds counts, and not entries.
                value = kind().at(section) if value else None
            if isinstance(value, Kind):
                splits: list[str | None] = list(kind.PRODUCT.splits) if kind.PRODUCT else []
                yield section, kind, [Entry(section, split, value, self) for split in splits or [None]]
            elif value is not None and name in parent.model_fields_set:
                yield section, kind, [Entry(section, each, value[each], self) for each in value]

    def entries(self) -> list["Entry"]:
        """Return the entries of all sections."""
        return [entry for _, _, entries in self.sections() for entry in entries]

    def inputs(self) -> list[Input]:
        """Return every source and path that a stage reads."""
        return list(dict.fromkeys(each for entry in self.entries() for each in entry.inputs()))

    def outputs(self) -> list["Output"]:
        """Return everything that the settings ask for, whether or not it is on disk."""
        return [output for entry in self.entries() if (output := entry.output())]

    def scored_for(self, stage: Stage) -> list[Path]:
        """Return the folders of scored text that a stage avoids, and so depends on."""
        if getattr(getattr(self, stage.name, None), "frozen", False):
            return []
        folders = [layout.HELD_OUT] if self.held_out and (stage.trains or stage.only_held_out) else []
        has_stand_ins = stage.name == "tokenizer" and waiting_sources(self)
        if stage.trains and (has_stand_ins or not stage.only_held_out) and sets_text_aside(self):
            folders.append(layout.SET_ASIDE)
        return folders

    def source(self, name: str) -> "Entry | None":
        """Return the entry of the source with this name, of whatever kind."""
        groups = ((kind, group) for kind, group in self.sources if name in group)
        return next((Entry(f"sources.{kind}", name, group[name], self) for kind, group in groups), None)

    def chat_set(self, name: str) -> "Output | None":
        """Return the chat set that `sft`, `NAME` or `chat_sets/NAME` means, unless a source has that name."""
        sets = (each for each in self.entries() if isinstance(each.settings, SFTSettings))
        meant = (each for each in sets if name in (each.name or each.section, f"{each.section}/{each.name}"))
        return None if self.source(name) else next((each.output() for each in meant), None)

    def sources_behind(self, names: Iterable[str]) -> set[str]:
        """Return every source whose documents can reach these sources or chat sets."""
        named: list[str] = []
        for name in names:
            chats = self.chat_set(name)
            inputs = chats.entry.inputs() if chats else [Input("", name, "source")]
            named += [each.value for each in inputs if each.role == "source"]
        return {source for name in named for source in self.made_from(name)}


@dataclass(frozen=True)
class Entry:
    """What one run of a kind's stages builds from: a section, one of its splits, or one of its names."""

    section: str  # sources.local
    name: str | None  # web
    settings: Kind
    params: Params = field(repr=False, compare=False)

    @property
    def key(self) -> str:
        """The dotted key of the settings. The splits of a section share one."""
        is_split = self.settings.PRODUCT and self.name in self.settings.PRODUCT.splits
        return f"{self.section}.{self.name}" if self.name and not is_split else self.section

    @property
    def is_frozen(self) -> bool:
        """Whether the stage copies its output from frozen/, and reads nothing else."""
        return isinstance(self.settings, TokenizerSettings | VocabBundleSettings) and self.settings.frozen

    def address(self, stage: Stage) -> str:
        """Return DVC's name for one of the entry's stages, such as `ingest@web`."""
        return f"{stage.name}@{self.name}" if self.name else stage.name

    def inputs(self, stage: Stage | None = None) -> list[Input]:
        """Return the sources and paths that one stage reads, or that all the entry's stages do."""
        if self.is_frozen:
            kept = layout.frozen_path(self.key), layout.frozen_record_path(self.key)
            return [Input(f"{self.key}.frozen", path.as_posix(), "file") for path in kept]
        stages = [stage] if stage else self.settings.STAGES
        own = (each for stage in stages for each in self.settings.inputs(stage))
        return list(dict.fromkeys([*own, *_linked_inputs(self)]))

    def remarks(self) -> list[str]:
        """Return words for the stage's command that stand for what else decides its bytes."""
        match self.settings:
            case ReadSettings() if self.params.feeds_kto(self.name):
                return ["keep-rejected"]
            case MixedSource() | SelectedSource() if (
                template := self.params.template_of_mix(str(self.name))
            ) != "auto":
                return [f"template-{template or 'null'}"]
            # DVC does not notice a dep that goes away, as the project's last tokenizer may.
            case CompareSettings(tokenizer=None, tunes_model=False) if (
                self.params.tokenizer_of(self.settings) == BYTES
            ):
                return [BYTES]
            case SetAsideSettings():
                return [set_aside_remark(self.params)]
            case TokenizerSettings():
                steps = waiting_sources(self.params).values()
                return [*stand_in_keys(self.params), *(word for step in steps for word in step.remarks())]
        return self.settings.remarks()

    def watched_keys(self) -> list[str]:
        """Return the keys of params.yaml whose change must rerun the entry's stages."""
        if isinstance(self.settings, SetAsideSettings):
            return set_aside_keys(self.params)
        if isinstance(self.settings, TokenizerSettings):
            return [self.key, *stand_in_keys(self.params)]
        return [self.settings.watched_key(self.name)]

    def output(self) -> "Output | None":
        """Return what the entry builds, if it builds anything."""
        if not (product := self.settings.PRODUCT):
            return None
        stage = self.settings.STAGES[-1]
        metrics = layout.metrics_path(stage.name, self.name)
        paths = [Path(out.format(name=self.name)) for out in stage.outs]
        return Output(
            name=product.name.format(name=self.name),
            reader=product.reader,
            path=next(iter(paths), metrics),
            stage=self.address(stage),
            metrics=metrics,
            entry=self,
            tokenizer=next((each.path for each in self.inputs() if each.key.endswith(".tokenizer")), None),
            origins=next((path for path in paths if path.is_relative_to(layout.ORIGINS)), None),
        )


@dataclass(frozen=True)
class Output:
    """A source or an artifact, as the commands see it."""

    name: str  # raw/web, pretrained/gpt2, tokenizer, test, corpus, shards/pretrain...
    reader: Reader
    path: Path  # the metrics, where there is nothing else
    stage: str  # as DVC names it: ingest@web
    metrics: Path
    entry: Entry
    tokenizer: Path | None = None  # the one that made its ids
    origins: Path | None = None  # None for chat data too, which holds its own


def load_params(path: Path = layout.PARAMS) -> Params:
    """Read and check a project's settings."""
    if not path.is_file():
        raise CorpusmillError(f"There is no {path} here. Run this in the root of a corpusmill project.")
    return parse_params(path.read_bytes(), path.as_posix())


def parse_params(content: bytes | str, name: str = "params.yaml") -> Params:
    """Check settings that are given as YAML, and raise one error with every problem."""
    params, problems = _checked(content)
    refuse(problems, name)
    assert params
    return params


@lru_cache(1)  # A stage asks several times, and the models are frozen.
def _checked(content: bytes | str) -> tuple[Params | None, list[str]]:
    try:
        params = Params.model_validate(YAML(typ="safe").load(content))
        return params, list(_problems(params))
    except ValidationError as error:
        return None, [explain(detail, Params) for detail in error.errors()]
    except (YAMLError, ValueError, RecursionError) as error:
        return None, [f"not valid YAML. Fix the line named below.\n{error}"]


@cache
def kinds() -> dict[str, type[Kind]]:
    """Return the kind of every section that params.yaml may have, by its dotted key."""
    fields = {f"sources.{name}": each for name, each in Sources.model_fields.items()} | Params.model_fields
    models = {key: model_in(each.annotation) for key, each in fields.items()} | {"held_out": HeldOutSettings}
    keys = list(models)
    keys.insert(keys.index("held_out") + 1, "set_aside")
    models = {key: models.get(key, SetAsideSettings) for key in keys}
    return {key: model for key, model in models.items() if model and issubclass(model, Kind)}


def names_meant(word: str, paths: Mapping[str, Path]) -> list[str]:
    """Find the outputs that a user means by a name, a stage, a path, or the last part of a path."""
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


def _linked_inputs(entry: Entry) -> Iterator[Input]:
    """Yield what an entry reads because of other sections."""
    params, settings = entry.params, entry.settings
    if isinstance(settings, HoldoutSettings | CorpusSettings) and params.windows:
        yield from params.windows.named_by("source", "source")
        yield from params.windows.named_by("tokenizer", "tokenizer")
    match settings:
        case HeldOutSettings():
            yield from (Input(f"held_out.{name}", name, "source") for name in sorted(params.held_out))
        case SetAsideSettings():
            yield from set_aside_inputs(params)
        case TokenizerSettings():
            yield from tokenizer_inputs(params)
            if "gpt2" in params.pretrained:  # The metrics compare with it.
                yield Input("pretrained.gpt2", layout.pretrained_path("gpt2").as_posix(), "artifact")
        case HoldoutSettings() if entry.name == "train":
            yield from (params.corpus or CorpusSettings().at("corpus")).named_by("test_split", "split")
        case CorpusSettings() if params.holdout:
            yield Input("holdout", layout.TRAIN_SPLIT.as_posix(), "artifact")
        case QualitySettings() if params.communication:  # Even with another base, which then needs no sync.
            yield Input("communication", layout.origins_path(layout.COMMUNICATION).as_posix(), "artifact")
        case CompareSettings():
            for setting in ("candidates", "targets", "others"):
                for each in settings.named_by(setting, "source"):
                    chats = settings.tunes_model and params.chat_set(each.value)
                    yield Input(each.key, chats.path.as_posix(), "artifact") if chats else each
            if not settings.tunes_model and (path := params.tokenizer_of(settings)) != BYTES:
                yield Input(f"{entry.key}.tokenizer", path, "tokenizer", is_written=bool(settings.tokenizer))


def _problems(params: Params) -> Iterator[str]:
    """Yield all that is wrong with settings whose values are each valid."""
    entries, taken = params.entries(), dict[str, str]()
    for entry in entries:
        # Sources of all kinds share a folder, and some file systems ignore letter case.
        place = f"{entry.section.partition('.')[0]}/{entry.name}".lower()
        if (other := taken.setdefault(place, entry.key)) != entry.key:
            yield f"{entry.key} has the same name as {other}. Rename one."
    names = params.sources.names()
    for each in params.inputs():
        if each.role == "source" and each.value not in names:
            advice = suggestion(each.value, names)
            yield f"{each.key} names {each.value!r}, which is not under `sources`. {advice}"
    problems = [each for entry in entries for each in (*entry.settings.problems(), *_linked_problems(entry))]
    yield from dict.fromkeys(problems) or _cycles(params)


def _linked_problems(entry: Entry) -> Iterator[str]:
    """Yield the conflicts between an entry and other sections."""
    params, settings, key = entry.params, entry.settings, entry.key
    uses_ours = Path(getattr(settings, "tokenizer", None) or "").is_relative_to(OUR_TOKENIZER)
    if params.tokenizer and uses_ours and isinstance(settings, TokenArtifact):
        yield from settings.tokenizer_problems(params.tokenizer)
    if isinstance(settings, HoldoutSettings | CorpusSettings) and not params.windows:
        yield f"{key} has no text to cut its rows from. Add `windows: {{source: NAME}}`."
    if isinstance(settings, SFTSettings | ShardSettings):
        yield from validation_problems(params, settings)
    match settings:
        case CuratedSource():
            for reference in sorted(set(settings.decontaminate) & params.made_from(settings.source)):
                yield (
                    f"{key}.decontaminate names {reference!r}, which is where its documents come from, "
                    "so each would match itself. Name the source of the test questions."
                )
        case HeldOutSettings():
            yield from _held_out_problems(params)
        case TokenizerSettings():
            yield from stand_in_problems(params)
        case CorpusSettings(rows=int(rows)) if params.holdout and rows < params.holdout.train_rows:
            yield (
                f"corpus.rows is {rows}, but the corpus holds the train split of "
                f"{params.holdout.train_rows}. Raise it, or lower holdout.train_rows."
            )
        case QualitySettings() if params.communication and Path(settings.base) == layout.COMMUNICATION:
            if Path(settings.tokenizer) != Path(params.communication.tokenizer):
                yield (
                    f"quality.tokenizer is {settings.tokenizer}, but communication.tokenizer made its base. "
                    f"Set it to {params.communication.tokenizer}."
                )
        case CompareSettings(targets=[], tunes_model=False) if not any(params.held_out.values()):
            yield f"{key} has no text to score. Set {key}.targets, or hold out text that is no benchmark."


def _held_out_problems(params: Params) -> Iterator[str]:
    for name in params.held_out:
        for source in sorted(params.made_from(name)):
            if (made := params.source(source)) and any(stage.trains for stage in made.settings.STAGES):
                yield (
                    f"held_out.{name} can't be held out, since {made.key} leaves held-out text out. "
                    "Name the sources that it is made from."
                )


def _cycles(params: Params) -> Iterator[str]:
    """Report an output that is made from itself, such as a source that lists itself."""
    outputs = params.outputs()
    makers = {output.path: output.name for output in outputs}
    # For each output, this has every output that it reads, and the setting that says so.
    needs: dict[str, dict[str, str]] = {}
    for output in outputs:
        scored = (path for stage in output.entry.settings.STAGES for path in params.scored_for(stage))
        needs[output.name] = {makers[path]: output.entry.key for path in scored}
        for each in output.entry.inputs():
            made = (makers[path] for path in (each.path, *each.path.parents) if path in makers)
            needs[output.name] |= dict.fromkeys(made, each.key)
    try:
        TopologicalSorter(needs).prepare()
    except CycleError as error:
        cycle = error.args[1][::-1]
        names = " -> ".join(name.rpartition("/")[2] for name in cycle)
        if (
            "set_aside" in cycle
            and needs["set_aside"][cycle[cycle.index("set_aside") + 1]] == "windows.tokenizer"
        ):
            yield (
                "corpus.test_split is your own file, whose text must be known before any selection or mix is "
                f"made, but windows.tokenizer, which decodes it, is trained on one ({names}). Copy the "
                "tokenizer that made the file out of data/, and set windows.tokenizer to the copy."
            )
            return
        yield f"{needs[cycle[0]][cycle[1]]} leads back to itself ({names}). Name another source or path."
