"""Show the settings that changed between two revisions, and what that did to the data."""

import argparse
import filecmp
import json
import tempfile
import textwrap
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from corpusmill.artifacts.open import open_artifact
from corpusmill.core.arrays import as_text_array, text_hashes, to_flags
from corpusmill.core.documents import origin_hashes
from corpusmill.core.errors import CorpusmillError
from corpusmill.core.layout import source_names
from corpusmill.core.origins import read_about
from corpusmill.core.snapshots import open_snapshot
from corpusmill.core.terminal import one_line, prepare_output
from corpusmill.inspect.diff_contents import (
    ArtifactVersion,
    Keys,
    SourceVersion,
    document_changes,
    piece_changes,
    row_changes,
    usage_changes,
)
from corpusmill.inspect.diff_revisions import metric_changes, setting_changes, verdict_changes
from corpusmill.project.history import Revision, open_revision
from corpusmill.project.id_changes import count_changed, describe_change
from corpusmill.project.lock import counts_only
from corpusmill.settings.params import Output
from corpusmill.sft.store import open_split
from corpusmill.tokens.tokenizer import Tokenizer, load_tokenizer


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("old", metavar="REV_A", help="a commit, branch, tag, experiment or `workspace`")
    parser.add_argument("new", metavar="REV_B", nargs="?", default="workspace", help="default: workspace")
    parser.add_argument(
        "--examples",
        metavar="N",
        type=int,
        default=2,
        help="rows to show of each kind of change (default: 2)",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(arguments: argparse.Namespace) -> None:
    """Print a section for the settings and for each output that differs."""
    if arguments.examples < 0:
        raise CorpusmillError(f"--examples is {arguments.examples}. Set it to 0 or more.")
    prepare_output()
    with tempfile.TemporaryDirectory() as scratch:
        old, new = (open_revision(getattr(arguments, side), Path(scratch, side)) for side in ("old", "new"))
        diff, unchanged = _RevisionDiff(old, new, arguments.examples), []
        if arguments.json:
            sections = dict(diff.sections())
            print(json.dumps({"format_version": 1, "sections": sections, "ids": diff.ids}, indent=2))
            return
        for heading, lines in diff.sections():
            if lines:
                print(heading, *(f"  {one_line(line)}" for line in lines), sep="\n", end="\n\n", flush=True)
            else:
                unchanged.append(heading)
    if unchanged:
        line = f"unchanged: {', '.join(unchanged)}"
        print(textwrap.fill(line, 100, subsequent_indent="  ", break_on_hyphens=False))


@dataclass(frozen=True)
class _Side:
    """One output, as one of the two revisions has it."""

    revision: Revision
    output: Output

    @cached_property
    def metrics(self) -> dict[str, Any]:
        """The counts alone, so that the metrics of an earlier release compare with today's."""
        return counts_only(self.stored_metrics, self.output.stage.partition("@")[0])

    @cached_property
    def stored_metrics(self) -> dict[str, Any]:
        """The metrics as the file has them. They are empty if the stage has not run."""
        return self.revision.metrics(self.output.metrics)

    @cached_property
    def snapshot_sha256(self) -> str | None:
        """A source's hash, from its manifest or from the metrics of an earlier release."""
        with suppress(CorpusmillError):
            if self.place:
                return str(open_snapshot(self.place).manifest["sha256"])
        return self.stored_metrics.get("sha256")

    @cached_property
    def place(self) -> Path | None:
        """The path where the output can be read, if it is in the workspace or the cache."""
        return self.revision.locate(self.output.path)


@dataclass
class _RevisionDiff:
    """The comparison of two revisions, which reads each snapshot and tokenizer once."""

    old: Revision
    new: Revision
    examples: int
    ids: dict[str, dict[str, int]] = field(default_factory=dict)  # of each tokenizer that differs
    _documents: dict[Path, SourceVersion] = field(default_factory=dict)
    _tokenizers: dict[Path, Tokenizer] = field(default_factory=dict)

    def sections(self) -> Iterator[tuple[str, list[str]]]:
        """Yield each heading and its lines as they are worked out. An unchanged output has no lines."""
        unbuilt = dict.fromkeys([*_unbuilt_settings(self.old), *_unbuilt_settings(self.new)])
        yield "settings", [*setting_changes(self.old.params, self.new.params), *unbuilt]
        for name in {**self.old.outputs, **self.new.outputs}:
            named = [side for revision in (self.old, self.new) if (side := _side(revision, name))]
            built = [side for side in named if side.metrics]
            if len(built) == 2:
                yield name, list(self._changes(*built))
            elif built:
                yield name, list(_only_in(built[0], is_new=built[0].revision is self.new))
            elif len(named) == 1:
                yield name, [f"only in the settings of {named[0].revision.name}, and not built"]

    def _changes(self, old: _Side, new: _Side) -> Iterator[str]:
        if new.output.reader == "metrics":
            return chain(verdict_changes(old.metrics, new.metrics), metric_changes(old.metrics, new.metrics))
        by_reader = {
            "snapshot": self._source_changes,
            "held_out": self._held_out_changes,
            "set_aside": self._held_out_changes,
            "tokenizer": self._vocabulary_changes,
            "bundle": self._vocabulary_changes,
        }
        return _with_metrics(by_reader.get(new.output.reader, self._artifact_changes), old, new)

    def _source_changes(self, old: _Side, new: _Side) -> Iterator[str]:
        assert old.place and new.place
        # The source that each side was made from. A local or Hub source has none, so take the side itself.
        inputs = [
            [_source(side.revision, name) or side for name in source_names(side.metrics.get("source", ""))]
            for side in (old, new)
        ]

        def same_input(place: Keys) -> bool:
            if len(inputs[0]) == len(inputs[1]) and all(map(_same_documents, *inputs)):
                return True
            # A source that lacks the place gives the place itself back.
            texts = [
                {self._snapshot(each.place).texts_at(place)[0] for each in side if each.place}
                for side in inputs
            ]
            return all(texts) and texts[0] - {place[0]} == texts[1] - {place[0]}

        before, after = self._snapshot(old.place), self._snapshot(new.place)
        return document_changes(before, after, same_input, self.examples)

    def _held_out_changes(self, old: _Side, new: _Side) -> Iterator[str]:
        assert old.place and new.place
        for name in {**old.metrics["sources"], **new.metrics["sources"]}:
            having = [side for side in (old, new) if name in side.metrics["sources"]]
            if len(having) == 1:
                yield f"{name}: only in {having[0].revision.name}"
            elif not _same_bytes(old.place / name, new.place / name):
                before, after = self._snapshot(old.place / name), self._snapshot(new.place / name)
                counts, *examples = document_changes(before, after, lambda _: False, self.examples)
                yield from (f"{name} {counts}", *examples)

    def _vocabulary_changes(self, old: _Side, new: _Side) -> Iterator[str]:
        assert old.place and new.place
        before, after = (_pieces(self._tokenizer(place)) for place in (old.place, new.place))
        name, changed = new.output.name, count_changed(before, after)
        self.ids[name] = {"changed": changed, "before": len(before), "after": len(after)}
        yield from piece_changes("vocabulary", before, after, examples=self.examples)
        if changed:
            yield describe_change(name, changed, len(before))

    def _artifact_changes(self, old: _Side, new: _Side) -> Iterator[str]:
        before, after = self._version(old), self._version(new)
        yield from row_changes(before, after, self._document_keys, self.examples)
        yield from usage_changes(before, after, self.examples)

    def _version(self, side: _Side) -> ArtifactVersion:
        revision, output = side.revision, side.output
        assert side.place and output.tokenizer
        origins = output.origins and revision.locate(output.origins)
        contents = open_artifact(side.place, origins)
        about = dict(side.stored_metrics)  # Those of an earlier release name the tokenizer and the shuffle.
        with suppress(CorpusmillError):
            about |= contents.manifest or (read_about(origins) if origins else {})
        settings = revision.built_with(output)
        paths = [*(Path(settings[key]) for key in settings if key.endswith(".tokenizer")), output.tokenizer]
        sha256, md5 = about.get("tokenizer_sha256"), revision.hash_read(output, paths[0])
        if sha256 is None:  # The origins are not here, so dvc.lock alone says which tokenizer was read.
            place = revision.locate(paths[0]) if md5 and md5 == revision.locked_hash(paths[0]) else None
            tokenizer = self._tokenizer(place) if place else None
            sha256 = tokenizer.sha256 if tokenizer else None
        else:  # A tokenizer outside the project has no history, but its hash tells whether it is the same.
            places = (each for each in [*map(revision.locate, paths), *paths] if each and each.exists())
            tokenizer = next((each for each in map(self._tokenizer, places) if each.sha256 == sha256), None)
        labelled = contents.splits if contents.manifest.get("kind") == "kto" else ()
        labels = {name: open_split(side.place, name, any_kind=True).labels for name in labelled}
        return ArtifactVersion(contents, tokenizer, sha256, md5, about.get("shuffle") == "tokens", labels)

    def _document_keys(self, old: pa.Table, new: pa.Table) -> tuple[Keys, Keys, str]:
        """Key each row by its document's text, as an edit moves lines and a source may be renamed.

        Where both sides come from the same snapshots, the file and line are as good, and need no text.
        """
        sides = [(self.old, old), (self.new, new)]
        names = [origins["source"].unique().to_pylist() for _, origins in sides]
        places = [origin_hashes(origins) for _, origins in sides]
        pairs = ((_source(self.old, name), _source(self.new, name)) for name in names[0])
        if set(names[0]) == set(names[1]) and all(_same_documents(*pair) for pair in pairs):
            # With the source's name, as two datasets may give their files the same names.
            before, after = places[0] ^ text_hashes(old["source"]), places[1] ^ text_hashes(new["source"])
            return before, after, "source document"
        keys = [each.copy() for each in places]
        for (revision, origins), sources, side_keys in zip(sides, names, keys, strict=True):
            for name in sources:
                if not (source := _source(revision, name)):  # The user's own base has no snapshot.
                    continue
                if (folder := source.place) is None:
                    return places[0], places[1], "file and line, as a source is not in the cache"
                rows = to_flags(pc.equal(origins["source"], as_text_array([name])[0]))
                side_keys[rows] = self._snapshot(folder).texts_at(side_keys[rows])
        return keys[0], keys[1], "source document"

    def _snapshot(self, folder: Path) -> SourceVersion:
        return self._documents.setdefault(folder, SourceVersion(folder))

    def _tokenizer(self, place: Path) -> Tokenizer:
        if place not in self._tokenizers:
            self._tokenizers[place] = load_tokenizer(place, fast=False)
        return self._tokenizers[place]


def _pieces(tokenizer: Tokenizer) -> list[bytes]:
    return list(map(tokenizer.vocabulary().piece, range(tokenizer.vocab_size)))


def _side(revision: Revision, name: str) -> _Side | None:
    return _Side(revision, revision.outputs[name]) if name in revision.outputs else None


def _source(revision: Revision, name: str | None) -> _Side | None:
    return _side(revision, f"raw/{name}") if name else None


def _same_documents(old: _Side | None, new: _Side | None) -> bool:
    """Tell whether two snapshots are equal, by dvc.lock where one of them is not in the cache."""
    if old is None or new is None:
        return old is new
    if old.snapshot_sha256 and new.snapshot_sha256:
        return old.snapshot_sha256 == new.snapshot_sha256
    return old.revision.locked_hash(old.output.path) == new.revision.locked_hash(new.output.path)


def _with_metrics(
    content_changes: Callable[[_Side, _Side], Iterator[str]], old: _Side, new: _Side
) -> Iterator[str]:
    """Yield the changes in content, if both sides can be read, and then those in the metrics."""
    from_metrics = list(metric_changes(old.metrics, new.metrics))
    md5 = old.revision.locked_hash(old.output.path)
    if old.place and new.place:
        if not _same_bytes(old.place, new.place):
            try:
                lines = list(content_changes(old, new))
            except CorpusmillError as error:
                lines = [f"only the metrics are compared: {_without_scratch(str(error), old, new)}"]
            yield from lines if lines or from_metrics else ["its files differ, but not its vocabulary"]
    elif from_metrics or not (md5 and md5 == new.revision.locked_hash(new.output.path)):
        missing = " and ".join(side.revision.name for side in (old, new) if side.place is None)
        yield f"not in the cache for {missing}, so only the metrics are compared; try `dvc fetch -A`"
    yield from from_metrics


def _without_scratch(message: str, *sides: _Side) -> str:
    for side in sides:
        message = message.replace(f"{side.revision.scratch.as_posix()}/", f"{side.revision.name}:")
    return message


def _only_in(side: _Side, *, is_new: bool) -> Iterator[str]:
    yield f"only in {side.revision.name}"
    yield from metric_changes({}, side.metrics) if is_new else metric_changes(side.metrics, {})


def _same_bytes(old: Path, new: Path) -> bool:
    if old.is_dir() and new.is_dir():
        names = [{file.name for file in folder.iterdir()} - {".DS_Store"} for folder in (old, new)]
        return names[0] == names[1] and all(_same_bytes(old / name, new / name) for name in names[0])
    return old.samefile(new) or filecmp.cmp(old, new, shallow=False)


def _unbuilt_settings(revision: Revision) -> Iterator[str]:
    if not revision.runs:
        yield f"{revision.name} has no dvc.lock, so none of its data was built"
    elif keys := revision.unbuilt_settings():
        yield f"the data of {revision.name} was built before a change to {', '.join(keys)}"
