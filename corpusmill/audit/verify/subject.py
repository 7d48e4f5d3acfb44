"""What a check looks at, and the comparisons that many checks make."""

import zipfile
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from corpusmill.audit.verify.outcome import Skipped, expect, pulled
from corpusmill.audit.verify.record import Record
from corpusmill.audit.verify.scan import Scan, scan
from corpusmill.core.files import read_json
from corpusmill.outputs.artifacts import Contents, open_artifact
from corpusmill.outputs.tracing import Origins
from corpusmill.project import layout
from corpusmill.project.kinds.base import Output
from corpusmill.project.table import Params
from corpusmill.tokens.tokenizer import Tokenizer, load_tokenizer, on_fast_engine


@dataclass
class Subject:
    """One output of the pipeline. What several checks need is worked out once."""

    output: Output
    record: Record

    def __post_init__(self) -> None:
        self.name, self.path, self.kind = self.output.name, self.output.path, self.output.reader
        self.params, self.metrics_path = self.output.entry.params, self.output.metrics
        self.tokenizer_path = self.output.tokenizer or self.path
        self.settings: Any = self.output.entry.settings  # of its own section or entry

    def others(self, kind: str) -> list["Subject"]:
        """The project's other outputs of a kind that are here."""
        outputs = (each for each in self.params.outputs() if each.reader == kind and each.name != self.name)
        return [Subject(output, self.record) for output in outputs if output.path.exists()]

    @cached_property
    def contents(self) -> Contents:
        contents = open_artifact(self.path)
        if (
            self.kind == "shards"
            and contents.manifest.get("template")
            and layout.origins_path(self.path).exists()
        ):
            # A template may end each turn with the delimiter.
            return replace(
                contents, splits={n: split.cut_by_origins() for n, split in contents.splits.items()}
            )
        return contents

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return load_tokenizer(pulled(self.tokenizer_path), fast=False)

    @cached_property
    def fast_tokenizer(self) -> Tokenizer:
        """For encoding much text."""
        return on_fast_engine(self.tokenizer, ()) if self.tokenizer.kind == "huggingface" else self.tokenizer

    @cached_property
    def metrics(self) -> dict[str, Any]:
        if not self.metrics_path.exists():
            raise Skipped(f"{self.metrics_path.as_posix()} is not here. It is kept in git.")
        return dict(read_json(self.metrics_path))

    @cached_property
    def delimiter(self) -> int | None:
        """The id between documents, where there is one and it is known."""
        if self.kind == "stream" and self.tokenizer_path.exists():
            return self.tokenizer.eos_id
        return self.contents.manifest.get("delimiter_id")

    @cached_property
    def scans(self) -> dict[str, Scan]:
        if self.kind == "shards" and self.contents.manifest.get("template"):
            self.origins("train")  # which alone say where its documents end
        return scan(self.contents.splits, self.delimiter, self.name)

    @cached_property
    def held_out_scans(self) -> dict[str, Scan]:
        """Of the held_out/ files of shards, where the delimiter marks their documents."""
        if self.contents.manifest.get("template"):
            return {}
        parts = self.contents.held_out.items()
        return {name: scan({name: ids}, self.delimiter, self.name)[name] for name, ids in parts}

    def origins(self, split: str) -> Origins:
        origins = self.contents.splits[split].origins
        assert origins is not None  # every output has them
        pulled(origins.path)
        return origins


Check = Callable[[Subject], str]


def held_out_sources(params: Params, found: Collection[str]) -> list[str]:
    """Those that an output should have. `auto` takes nothing from a source of one document."""
    return sorted(name for name, count in params.held_out.items() if count != "auto" or name in found)


def expect_setting(setting: str, value: object, found: object) -> None:
    problem = f"params.yaml: {setting} is {value}, but the artifact has {found}."
    expect(value == found, f"{problem} If you changed the setting, run `dvc repro`.")


def compare(where: Path, recorded: Mapping[str, Any], found: Mapping[str, Any]) -> str:
    """Hold recorded figures to those `found`, by dotted key, and each tally among them to its sum."""
    for key, value in found.items():
        claim: Any = recorded
        for part in key.split("."):
            claim = claim.get(part) if isinstance(claim, dict) else None
        expect(claim == value, f"{where.as_posix()}: {key} is {claim}, but the content gives {value}.")
    _add_up(where, recorded)
    return f"{len(found)} figures of {where.as_posix()} agree with the content"


def _add_up(where: Path, counts: Mapping[str, Any]) -> None:
    if isinstance(counts.get("read"), int):
        read, kept, dropped = counts["read"], counts["kept"], sum(counts["dropped"].values())
        expect(
            read == kept + dropped, f"{where.as_posix()}: {read} read, but {kept} kept, {dropped} dropped."
        )
    for inner in counts.values():
        if isinstance(inner, dict):
            _add_up(where, inner)


def expect_checksums(path: Path) -> None:
    """An .npz or .pt file is a zip archive, with a CRC for each member."""
    with zipfile.ZipFile(path) as archive:
        damaged = archive.testzip()
    expect(not damaged, f"{path.as_posix()}: {damaged} fails its checksum. Run `dvc checkout --force`.")
