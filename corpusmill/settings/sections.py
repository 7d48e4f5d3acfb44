"""List the sections that params.yaml may have, and trace the lineage of its sources.

`Sources` and `Sections` are the table of kinds. params.py turns them into stages and outputs.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from corpusmill.core import layout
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
from corpusmill.settings.base import OUR_TOKENIZER, Kind, Name, Section
from corpusmill.settings.evaluation import BYTES, CompareSettings, ProbeSettings
from corpusmill.settings.inputs import HubSource, LocalSource, ReadSettings, RemoteSource
from corpusmill.settings.mixed import MixedSource
from corpusmill.settings.selected import SelectedSource
from corpusmill.settings.sources import CuratedSource, CustomSource, HeldOutCount
from corpusmill.settings.tokenizers import PretrainedSettings, TokenizerSettings, VocabBundleSettings


class Sources(Section):
    """The `sources` section, with a mapping of names for each kind of source."""

    hub: dict[Name, HubSource] = {}
    """A dataset on the Hugging Face Hub, saved to `data/raw/NAME`. See [Hub datasets](hub.md)."""
    local: dict[Name, LocalSource] = {}
    """Your own file or folder, saved to `data/raw/NAME`. See [file formats](formats.md)."""
    remote: dict[Name, RemoteSource] = {}
    """Files on S3, GCS or a web server, saved to `data/raw/NAME`. See [sources at a URL](remote.md)."""
    curated: dict[Name, CuratedSource] = {}
    """A cleaned copy of a source. Every rule is off by default. See [cleaning rules](curate.md)."""
    custom: dict[Name, CustomSource] = {}
    """A source that your own script makes from another. See [your own code](custom.md)."""
    selected: dict[Name, SelectedSource] = {}
    """The best of a source. Give `like` or `model`, and `tokens`, `count`, `keep` or `min_score`.
    See [selecting](select.md)."""
    mixed: dict[Name, MixedSource] = {}
    """A source that draws on several, by shares of tokens. See [mixes](mixing.md)."""

    def names(self) -> list[str]:
        """Return the names of the sources of all kinds."""
        return [name for _, group in self for name in group]

    def inputs(self) -> set[str]:
        """Return the names of the sources that are read from files, and not made from other sources."""
        return {*self.local, *self.remote, *self.hub}

    def named(self, name: str) -> Kind | None:
        """Return the settings of the source with this name, of whatever kind."""
        return next((group[name] for _, group in self if name in group), None)


class Sections(Section):
    """The sections of params.yaml, and what follows from the sources that each one names."""

    sources: Sources = Sources.model_construct()
    """Lists of documents. A setting that asks for a source takes the name of one of any kind."""
    held_out: dict[Name, HeldOutCount] = {}
    """For each source named, how many distinct documents to keep out of all training data. `auto` takes up to
    a twentieth of the text, and up to 200 documents. `null` takes all, as a benchmark. See [held-out
    text](mixing.md#held-out-text)."""
    pretrained: dict[Name, PretrainedSettings] = {}
    """A published tokenizer, saved to `data/pretrained/NAME`. If one is named `gpt2`, the metrics of
    `tokenizer` compare with it."""
    tokenizer: TokenizerSettings | None = None
    """The byte-level BPE to train, saved to `data/tokenizer`. See [the tokenizer](artifacts.md#tokenizer)."""
    vocab_bundle: VocabBundleSettings | None = None
    """A lower-case ASCII vocabulary with priors, saved to `data/vocab_bundle`.
    See [the vocab bundle](vocab-bundle.md)."""
    windows: WindowSettings | None = None
    """What `holdout` and `corpus` share. See [windows](artifacts.md#windows)."""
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

    def made_from(self, source: str | Sequence[str]) -> set[str]:
        """Return the names in a `source`, and the name of every source whose documents can reach them."""
        found, pending = set(), set(layout.source_names(source))
        while pending:
            found.add(name := pending.pop())
            if step := self.sources.named(name):
                feeds = (f"{step.key}.source", f"{step.key}.anneal.")
                inputs = (each for stage in step.STAGES for each in step.inputs(stage))
                pending |= {each.value for each in inputs if each.key.startswith(feeds)} - found
        return found

    def held_out_of(self, source: str | Sequence[str]) -> list[str]:
        """List the names in `held_out` that can give a source its validation text. No benchmark can."""
        lineage = self.made_from(source)
        return [name for name, count in self.held_out.items() if count and self.made_from(name) & lineage]

    def read_settings(self, source: str) -> list[ReadSettings]:
        """Return the settings by which a source's documents were read, unless a mix lies between."""
        roots = (self.sources.named(name) for name in sorted(self.made_from(source)))
        found = [settings for settings in roots if isinstance(settings, ReadSettings)]
        step = self.sources.named(source)
        if len(found) == 1:
            return found
        if isinstance(step, CuratedSource | CustomSource | SelectedSource):
            return [each for name in layout.source_names(step.source) for each in self.read_settings(name)]
        return []

    def feeds_kto(self, source: str | None) -> bool:
        """Tell whether a KTO set reads a source's documents. Only then does it keep the bad answers."""
        names = (name for each in self.chat_sets.values() if each.kind == "kto" for name in each.sources)
        return any(source in self.made_from(name) for name in names)

    def template_of_mix(self, name: str) -> str | None:
        """Return the template in which a mix or a selection counts chats: that of their first artifact.

        Shards come before streams, and only those with the mix's own tokenizer count.
        """
        streams: list[CommunicationSettings | QualitySettings | None] = [self.communication, self.quality]
        readers = [
            (each.tokenizer, [each.source], each.chat_template) for _, each in sorted(self.shards.items())
        ]
        readers += [(each.tokenizer, list(each.sources), each.template) for each in streams if each]
        counter = (self.sources.mixed.get(name) or self.sources.selected[name]).tokenizer
        for tokenizer, sources, template in readers:
            if (
                counter
                and Path(counter) == Path(tokenizer)
                and any(name in self.made_from(s) for s in sources)
            ):
                return template
        return "auto"

    def usual_tokenizers(self, sources: Sequence[str]) -> list[str]:
        """List the tokenizers, from the likeliest to be trained with on these sources. Bytes come last."""
        mixes = [mix for name, mix in self.sources.mixed.items() if name in sources]
        shards = sorted(self.shards.items(), key=lambda pair: (pair[1].source not in sources, pair[0]))
        paths = [mix.tokenizer for mix in mixes if mix.tokenizer] + [each.tokenizer for _, each in shards]
        if self.tokenizer:
            paths.append(OUR_TOKENIZER)
        paths += [layout.pretrained_path(name).as_posix() for name in sorted(self.pretrained)]
        # The vocab bundle is lossy, so scores with it mean nothing.
        return [path for path in [*paths, BYTES] if not Path(path).is_relative_to(layout.VOCAB_BUNDLE)]

    def tokenizer_of(self, comparison: CompareSettings) -> str:
        """Return the tokenizer that a comparison names, or else the usual one for its candidates."""
        return comparison.tokenizer or self.usual_tokenizers(comparison.candidates)[0]
