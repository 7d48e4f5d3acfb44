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
