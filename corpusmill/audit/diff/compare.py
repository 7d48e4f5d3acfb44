"""Go through the settings and every artifact of two revisions, and say what differs."""

import filecmp
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from corpusmill.audit.artifacts import Artifact, Contents, list_artifacts, open_artifact
from corpusmill.audit.diff import tokens
from corpusmill.audit.diff.revisions import Revision
from corpusmill.audit.diff.rows import Keys
from corpusmill.audit.diff.sources import Documents, column_keys, document_changes, place_keys, text_keys
from corpusmill.audit.diff.values import metric_changes, setting_changes
from corpusmill.core.errors import CorpusmillError
from corpusmill.core.origins import read_origins
from corpusmill.project import layout
from corpusmill.tokens.tokenizer import Tokenizer, load_tokenizer


@dataclass(frozen=True)
class _Output:
    """One revision's side of an output."""

    revision: Revision
    path: Path
    metrics: dict[str, Any]
    artifact: Artifact | None = None

    @property
    def place(self) -> Path | None:
        return self.revision.locate(self.path)


@dataclass
class Comparison:
    old: Revision
    new: Revision
    examples: int
    _documents: dict[Path, Documents] = field(default_factory=dict)
    _tokenizers: dict[Path, Tokenizer] = field(default_factory=dict)

    def sections(self) -> Iterator[tuple[str, list[str]]]:
        """Each heading and its lines, as they are worked out. An unchanged output has no lines."""
        unbuilt = dict.fromkeys([*_unbuilt_settings(self.old), *_unbuilt_settings(self.new)])
        yield "settings", [*setting_changes(self.old.params, self.new.params), *unbuilt]
        kinds: list[tuple[Callable[[Revision], dict[str, _Output]], Callable[..., Iterator[str]]]] = [
            (_sources, partial(_changes, self._source_changes)),
            (_tokenizers, partial(_changes, self._vocabulary_changes)),
            (_artifacts, partial(_changes, self._artifact_changes)),
            (_probes, lambda old, new: metric_changes(old.metrics, new.metrics)),
        ]
        for outputs, changes in kinds:
            old, new = outputs(self.old), outputs(self.new)
            for name in {**old, **new}:
                named = [side[name] for side in (old, new) if name in side]
                built = [output for output in named if output.metrics]
                if len(built) == 2:
                    yield name, list(changes(*built))
                elif built:
                    yield name, list(_only_in(built[0], is_new=built[0].revision is self.new))
                elif len(named) == 1:
                    yield name, [f"only in the settings of {named[0].revision.name}, and not built"]

    def _source_changes(self, old: _Output, new: _Output) -> Iterator[str]:
        assert old.place and new.place
        # What curation read. A source that is not curated stands for itself.
        inputs = [_source(side.revision, side.metrics.get("source", side.path.name)) for side in (old, new)]

        def same_input(place: Keys) -> bool:
            if inputs[0].metrics.get("sha256") == inputs[1].metrics.get("sha256"):
                return True
            texts = [self._snapshot(each.place).texts_at(place)[0] for each in inputs if each.place]
            return len(texts) == 2 and bool(texts[0] == texts[1])

        before, after = self._snapshot(old.place), self._snapshot(new.place)
        return document_changes(before, after, same_input, self.examples)

    def _vocabulary_changes(self, old: _Output, new: _Output) -> Iterator[str]:
        assert old.place and new.place
        return tokens.vocabulary_changes(
            self._tokenizer(old.place), self._tokenizer(new.place), self.examples
        )

    def _artifact_changes(self, old: _Output, new: _Output) -> Iterator[str]:
        before, after = self._version(old), self._version(new)
        yield from tokens.row_changes(before, after, self._document_keys, self.examples)
        yield from tokens.usage_changes(before, after, self.examples)

    def _version(self, output: _Output) -> tokens.Version:
        assert output.place and output.artifact
        contents, sha256 = open_artifact(output.place), output.metrics.get("tokenizer_sha256")
        settings = output.revision.built_with(output.path)
        paths = [Path(settings[key]) for key in settings if key.endswith(".tokenizer")]
        paths.append(output.artifact.tokenizer)
        # One outside the project has no history, but its hash tells whether it is still the same.
        places = (each for each in [*map(output.revision.locate, paths), *paths] if each and each.exists())
        tokenizer = next((each for each in map(self._tokenizer, places) if each.sha256 == sha256), None)
        shuffled = output.metrics.get("shuffle") == "tokens"
        return tokens.Version(contents, tokenizer, sha256, _origins(output, contents), shuffled)

    def _document_keys(self, old: pa.Table, new: pa.Table) -> tuple[Keys, Keys, str]:
        """Key each row by its document's text, as an edit moves lines and a source may be renamed.

        Where both sides come from the same snapshots, the file and line are as good, and need no text.
        """
        sides = [(self.old, old), (self.new, new)]
        names = [origins["source"].unique().to_pylist() for _, origins in sides]
        hashes = [
            {name: _source(revision, name).metrics.get("sha256") for name in {*names[0], *names[1]}}
            for revision, _ in sides
        ]
        places = [place_keys(origins) for _, origins in sides]
        if hashes[0] == hashes[1] and set(names[0]) == set(names[1]):
            # With the source's name, as two datasets may give their files the same names.
            return (
                places[0] ^ column_keys(old["source"]),
                places[1] ^ column_keys(new["source"]),
                "source document",
            )
        keys = [each.copy() for each in places]
        for (revision, origins), sources, side_keys in zip(sides, names, keys, strict=True):
            of_rows = column_keys(origins["source"])
            for name, key in zip(sources, text_keys(sources), strict=True):
                if not revision.source_stage(name):  # the user's own base
                    continue
                if (folder := _source(revision, name).place) is None:
                    return places[0], places[1], "file and line, as a source is not in the cache"
                rows = np.flatnonzero(of_rows == key)
                side_keys[rows] = self._snapshot(folder).texts_at(side_keys[rows])
        return keys[0], keys[1], "source document"

    def _snapshot(self, folder: Path) -> Documents:
        return self._documents.setdefault(folder, Documents(folder))

    def _tokenizer(self, place: Path) -> Tokenizer:
        if place not in self._tokenizers:
            self._tokenizers[place] = load_tokenizer(place, fast=False)
        return self._tokenizers[place]


def _source(revision: Revision, name: str) -> _Output:
    stage = revision.source_stage(name)
    metrics = revision.metrics(layout.metrics_path(stage, name)) if stage else {}
    return _Output(revision, layout.snapshot_path(name), metrics)


def _sources(revision: Revision) -> dict[str, _Output]:
    return {f"raw/{name}": _source(revision, name) for name in revision.params.sources.names()}


def _tokenizers(revision: Revision) -> dict[str, _Output]:
    paths = {
        layout.pretrained_path(name): layout.metrics_path("pretrained", name)
        for name in revision.params.pretrained
    }
    paths |= {path: layout.metrics_path(path.name) for path in (layout.TOKENIZER, layout.VOCAB_BUNDLE)}
    return {
        path.relative_to(layout.DATA).as_posix(): _Output(revision, path, revision.metrics(metrics))
        for path, metrics in paths.items()
    }


def _artifacts(revision: Revision) -> dict[str, _Output]:
    return {
        each.name: _Output(revision, each.path, revision.metrics(each.metrics), each)
        for each in list_artifacts(revision.params)
    }


def _probes(revision: Revision) -> dict[str, _Output]:
    paths = {name: layout.metrics_path("probe", name) for name in revision.params.probe}
    return {f"probe/{name}": _Output(revision, path, revision.metrics(path)) for name, path in paths.items()}


def _origins(output: _Output, contents: Contents) -> dict[str, pa.Table]:
    assert output.place
    if contents.kind == "sft":
        return {name: read_origins(output.place / name / "origins.parquet")[0] for name in contents.splits}
    if (place := output.revision.locate(layout.origins_path(output.path))) is None:
        return {}
    origins, _ = read_origins(place)
    held_out = contents.manifest.get("splits", {}).get("val", {}).get("documents", 0)
    return {"train": origins.slice(held_out)} | ({"val": origins.slice(0, held_out)} if held_out else {})


def _changes(content_changes: Callable[..., Iterator[str]], old: _Output, new: _Output) -> Iterator[str]:
    from_metrics = list(metric_changes(old.metrics, new.metrics))
    md5 = old.revision.locked_hash(old.path)
    if old.place and new.place:
        if not _same_bytes(old.place, new.place):
            try:
                lines = list(content_changes(old, new))
            except CorpusmillError as error:
                lines = [f"only the metrics are compared: {_without_scratch(str(error), old, new)}"]
            yield from lines if lines or from_metrics else ["its files differ, but not its vocabulary"]
    elif from_metrics or not (md5 and md5 == new.revision.locked_hash(new.path)):
        missing = " and ".join(side.revision.name for side in (old, new) if side.place is None)
        yield f"not in the cache for {missing}, so only the metrics are compared; try `dvc fetch -A`"
    yield from from_metrics


def _without_scratch(message: str, *sides: _Output) -> str:
    for side in sides:
        message = message.replace(f"{side.revision.scratch.as_posix()}/", f"{side.revision.name}:")
    return message


def _only_in(output: _Output, *, is_new: bool) -> Iterator[str]:
    yield f"only in {output.revision.name}"
    yield from metric_changes({}, output.metrics) if is_new else metric_changes(output.metrics, {})


def _same_bytes(old: Path, new: Path) -> bool:
    if old.is_dir() and new.is_dir():
        names = [{file.name for file in folder.iterdir()} - {".DS_Store"} for folder in (old, new)]
        return names[0] == names[1] and all(_same_bytes(old / name, new / name) for name in names[0])
    return old.samefile(new) or filecmp.cmp(old, new, shallow=False)


def _unbuilt_settings(revision: Revision) -> Iterator[str]:
    if not revision.stages:
        yield f"{revision.name} has no dvc.lock, so none of its data was built"
    elif keys := revision.unbuilt_settings():
        yield f"the data of {revision.name} was built before a change to {', '.join(keys)}"
