"""Read params.yaml as DVC does (YAML 1.2), and check every section and the links between them."""

from collections.abc import Iterator
from pathlib import Path

from pydantic import ValidationError
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from corpusmill.core.errors import CorpusmillError
from corpusmill.project import layout
from corpusmill.project.settings import artifacts
from corpusmill.project.settings.base import Name, Section
from corpusmill.project.settings.curate import CuratedSource, curation_problems
from corpusmill.project.settings.messages import explain, suggestion
from corpusmill.project.settings.probe import ProbeSettings
from corpusmill.project.settings.sft import SFTSettings
from corpusmill.project.settings.sources import HubSource, LocalSource


class Sources(Section):
    hub: dict[Name, HubSource] = {}
    local: dict[Name, LocalSource] = {}
    curated: dict[Name, CuratedSource] = {}

    def names(self) -> list[str]:
        return [*self.hub, *self.local, *self.curated]


class Params(Section):
    sources: Sources
    pretrained: dict[Name, artifacts.PretrainedSettings] = {}
    tokenizer: artifacts.TokenizerSettings
    vocab_bundle: artifacts.VocabBundleSettings
    windows: artifacts.WindowSettings
    holdout: artifacts.HoldoutSettings
    corpus: artifacts.CorpusSettings
    communication: artifacts.CommunicationSettings
    quality: artifacts.QualitySettings
    sft: SFTSettings
    shards: dict[Name, artifacts.ShardSettings] = {}
    probe: dict[Name, ProbeSettings] = {}

    def mixes(self) -> dict[str, list[str]]:
        """The stages that mix several sources, and their sources."""
        return {stage: list(getattr(self, stage).sources) for stage in ("communication", "quality", "sft")}

    def tokenizers(self) -> dict[str, str]:
        """Each setting that names a tokenizer, and its path."""
        return {
            "windows.tokenizer": self.windows.tokenizer,
            "communication.tokenizer": self.communication.tokenizer,
            "quality.tokenizer": self.quality.tokenizer,
            "sft.tokenizer": self.sft.tokenizer,
            **{f"shards.{name}.tokenizer": shards.tokenizer for name, shards in self.shards.items()},
            **{f"probe.{name}.tokenizer": probe.tokenizer for name, probe in self.probe.items()},
        }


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
    for kind in ("hub", "local", "curated"):
        for name in getattr(params.sources, kind):
            key = f"sources.{kind}.{name}"
            # Some file systems ignore letter case.
            if (other := taken.setdefault(name.lower(), key)) != key:
                yield f"{key} has the same name as {other}. Rename one."
    names = params.sources.names()
    for key, source in _sources_named(params):
        if source not in names:
            yield f"{key} names {source!r}, which is not under `sources`. {suggestion(source, names)}"
    yield from curation_problems(params.sources.curated)
    if "gpt2" not in params.pretrained:
        yield "pretrained.gpt2 is missing, but the tokenizer stage compares its result with it. Put it back."
    ours, theirs = params.quality.tokenizer, params.communication.tokenizer
    if Path(params.quality.base) == layout.COMMUNICATION and Path(ours) != Path(theirs):
        yield f"quality.tokenizer is {ours}, but communication.tokenizer made its base. Set it to {theirs}."
    rows, train_rows = params.corpus.rows, params.holdout.train_rows
    if rows is not None and rows < train_rows:
        yield (
            f"corpus.rows is {rows}, but the corpus holds the train split of {train_rows}. "
            "Raise it, or lower holdout.train_rows."
        )


def _sources_named(params: Params) -> Iterator[tuple[str, str]]:
    for section in ("tokenizer", "vocab_bundle", "windows"):
        yield f"{section}.source", getattr(params, section).source
    for section in ("shards", "probe"):
        for name, settings in getattr(params, section).items():
            yield f"{section}.{name}.source", settings.source
    for stage, sources in params.mixes().items():
        yield from ((f"{stage}.sources.{source}", source) for source in sources)
    for name, curated in params.sources.curated.items():
        yield from ((f"sources.curated.{name}.{key}", read) for key, read in curated.sources_read().items())
