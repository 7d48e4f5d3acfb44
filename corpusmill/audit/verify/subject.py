"""What a check looks at, and how it ends: it returns what it found, or raises `Failed` or `Skipped`."""

import zipfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from corpusmill.audit.verify.scan import Scan, scan
from corpusmill.core.files import read_json
from corpusmill.outputs.artifacts import Contents, open_artifact
from corpusmill.outputs.tracing import Origins
from corpusmill.project.settings.params import Params
from corpusmill.tokens.tokenizer import Tokenizer, load_tokenizer


class Failed(Exception):
    pass


class Skipped(Exception):
    pass


@dataclass
class Subject:
    """One output of the pipeline. What several checks need is worked out once."""

    name: str
    path: Path
    kind: str
    tokenizer_path: Path
    metrics_path: Path
    params: Params

    @cached_property
    def contents(self) -> Contents:
        return open_artifact(self.path)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return load_tokenizer(pulled(self.tokenizer_path), fast=False)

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
        return scan(self.contents, self.delimiter, self.name)

    def origins(self, split: str) -> Origins:
        origins = self.contents.splits[split].origins
        assert origins is not None  # every output has them
        pulled(origins.path)
        return origins


Check = Callable[[Subject], str]


def pulled(path: Path) -> Path:
    if not path.exists():
        raise Skipped(f"{path.as_posix()} is not here. Get it with `dvc pull {path.as_posix()}`.")
    return path


def expect(holds: object, problem: str) -> None:
    if not holds:
        raise Failed(problem)


def expect_setting(setting: str, value: object, found: object) -> None:
    """A setting of null promises nothing."""
    problem = f"params.yaml: {setting} is {value}, but the artifact has {found}."
    expect(value in (None, found), f"{problem} If you changed the setting, run `dvc repro`.")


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
