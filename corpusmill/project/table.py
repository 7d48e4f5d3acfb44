"""The table of kinds: a line for each section of params.yaml, in the order that data flows.

Every section is optional. A mapping of names is a stage for each of its entries.
"""

from collections.abc import Iterator
from typing import Any, get_args, get_origin

from corpusmill.project.kinds.base import Entry, Input, Kind, Output
from corpusmill.project.kinds.chats import ChatSetSettings, SFTSettings
from corpusmill.project.kinds.compare import CompareSettings
from corpusmill.project.kinds.curated import CuratedSource
from corpusmill.project.kinds.custom import CustomSource
from corpusmill.project.kinds.held_out import HeldOutCount, HeldOutSettings
from corpusmill.project.kinds.inputs import HubSource, LocalSource
from corpusmill.project.kinds.mixed import MixedSource
from corpusmill.project.kinds.pretrained import PretrainedSettings
from corpusmill.project.kinds.probe import ProbeSettings
from corpusmill.project.kinds.selected import SelectedSource
from corpusmill.project.kinds.shards import ShardSettings
from corpusmill.project.kinds.streams import CommunicationSettings, QualitySettings
from corpusmill.project.kinds.tokenizer import TokenizerSettings
from corpusmill.project.kinds.vocab_bundle import VocabBundleSettings
from corpusmill.project.kinds.windows import CorpusSettings, HoldoutSettings, WindowSettings
from corpusmill.project.settings.base import Name, Section


class Sources(Section):
    hub: dict[Name, HubSource] = {}
    local: dict[Name, LocalSource] = {}
    curated: dict[Name, CuratedSource] = {}
    custom: dict[Name, CustomSource] = {}
    selected: dict[Name, SelectedSource] = {}
    mixed: dict[Name, MixedSource] = {}

    def names(self) -> list[str]:
        return [name for _, group in self for name in group]


class Params(Section):
    sources: Sources = Sources.model_construct()
    held_out: dict[Name, HeldOutCount] = {}
    pretrained: dict[Name, PretrainedSettings] = {}
    tokenizer: TokenizerSettings | None = None
    vocab_bundle: VocabBundleSettings | None = None
    windows: WindowSettings | None = None
    holdout: HoldoutSettings | None = None
    corpus: CorpusSettings | None = None
    communication: CommunicationSettings | None = None
    quality: QualitySettings | None = None
    sft: SFTSettings | None = None
    chat_sets: dict[Name, ChatSetSettings] = {}
    shards: dict[Name, ShardSettings] = {}
    compare: dict[Name, CompareSettings] = {}
    probe: dict[Name, ProbeSettings] = {}
    user: Any = None  # for the user's own stages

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

    def mixes(self) -> dict[str, list[str]]:
        """The stages that depend on a folder of stamps, and their sources."""
        return {
            stage.name: list(getattr(entry.settings, str(stage.ordered)))
            for entry in self.entries()
            for stage in entry.settings.STAGES
            if stage.stamped
        }
