"""Open the output that a check looks at, and make the checks that all token artifacts share."""

import zipfile
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from corpusmill.artifacts.open import Contents, TokenSplit, open_artifact
from corpusmill.core import layout
from corpusmill.core.arrays import Ids, digests, row_hashes, to_numpy
from corpusmill.core.files import read_json
from corpusmill.core.origins import Origins, read_about
from corpusmill.core.parallel import thread_map
from corpusmill.core.snapshots import Piece, Snapshot, open_snapshot, open_source
from corpusmill.core.terminal import progress
from corpusmill.project.record import LockChecks
from corpusmill.settings.base import REQUIRED_MARKERS
from corpusmill.settings.params import Output, Params
from corpusmill.tokens.tokenizer import Tokenizer, load_tokenizer, on_fast_engine
from corpusmill.verify import Failed, Skipped, expect, pulled
from corpusmill.verify.scored import Scored
from corpusmill.verify.words import Hashes

Check = Callable[["Subject"], str]


@dataclass
class Scan:
    """What one pass over a split found. A row is a window, an example or a document."""

    lowest: int = 0
    highest: int = 0
    rows: int = 0
    held_out_copies: int = 0  # rows of the train split that the other split has too
    lengths: "xxhash.xxh3_128" = field(default_factory=xxhash.xxh3_128)  # a hash, to save memory


@dataclass
class Subject:
    """One output of the pipeline, as its checks see it. What several checks need is worked out once."""

    output: Output
    record: LockChecks
    scored: Scored

    def __post_init__(self) -> None:
        self.name, self.path, self.kind = self.output.name, self.output.path, self.output.reader
        self.params, self.metrics_path = self.output.entry.params, self.output.metrics
        self.tokenizer_path = self.output.tokenizer or self.path
        self.settings: Any = self.output.entry.settings  # of its own section or entry

    def others(self, kind: str) -> list["Subject"]:
        """Return the project's other outputs of a kind, if they are here."""
        outputs = (each for each in self.params.outputs() if each.reader == kind and each.name != self.name)
        return [Subject(output, self.record, self.scored) for output in outputs if output.path.exists()]

    @cached_property
    def contents(self) -> Contents:
        """The splits of a token artifact."""
        contents = open_artifact(self.path)
        is_templated = self.kind == "shards" and contents.manifest.get("template")
        # A template may end each turn with the delimiter, so only the origins say where documents end.
        if is_templated and layout.origins_path(self.path).exists():
            splits = {name: split.cut_by_origins() for name, split in contents.splits.items()}
            return replace(contents, splits=splits)
        return contents

    @cached_property
    def snapshot(self) -> Snapshot:
        return open_snapshot(self.path)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """The output's tokenizer, on the reference engine."""
        return load_tokenizer(pulled(self.tokenizer_path), fast=False)

    @cached_property
    def fast_tokenizer(self) -> Tokenizer:
        """The same tokenizer on the fast engine, for encoding much text."""
        return on_fast_engine(self.tokenizer, ()) if self.tokenizer.kind == "huggingface" else self.tokenizer

    @cached_property
    def metrics(self) -> dict[str, Any]:
        if not self.metrics_path.exists():
            raise Skipped(f"{self.metrics_path.as_posix()} is not here. It is kept in git.")
        return dict(read_json(self.metrics_path))

    @cached_property
    def about(self) -> dict[str, Any]:
        """What an artifact records of itself: its manifest, or else the header of its origins."""
        return self.contents.manifest or read_about(self.origins("train").path)

    def expect_metrics(self, found: Mapping[str, Any]) -> str:
        """Compare the metrics with the figures `found`, by dotted key."""
        return compare(self.metrics_path, self.metrics, found)

    @cached_property
    def row_hashes(self) -> Hashes:
        """A hash of each row of windows."""
        return hashes_of_rows(self.contents)

    @cached_property
    def delimiter(self) -> int | None:
        """The id between documents, if the artifact has a known one."""
        if self.kind == "stream" and self.tokenizer_path.exists():
            return self.tokenizer.eos_id
        return self.contents.manifest.get("delimiter_id")

    @cached_property
    def scans(self) -> dict[str, Scan]:
        if self.kind == "shards" and self.contents.manifest.get("template"):
            self.origins("train")  # Skip the check if the origins, which cut the documents, are not here.
        return _scan(self.contents.splits, self.delimiter, self.name)

    @cached_property
    def has_delimiters_in_chats(self) -> bool:
        """Whether the template of shards may write the delimiter, as one does whose turns end with it."""
        if (template := self.contents.manifest.get("template")) in (None, "plain"):
            return False
        if template == "tokenizer" or not self.tokenizer_path.exists():
            return True
        return self.delimiter in map(self.tokenizer.markers.get, REQUIRED_MARKERS[template])

    @cached_property
    def held_out_scans(self) -> dict[str, Scan]:
        """The scan of each held_out/ file of shards, if the delimiter marks their documents."""
        if self.has_delimiters_in_chats:
            return {}
        parts = self.contents.held_out.items()
        return {name: _scan({name: ids}, self.delimiter, self.name)[name] for name, ids in parts}

    def origins(self, split: str) -> Origins:
        """Return a split's origins, or skip the check if they are not here."""
        origins = self.contents.splits[split].origins
        assert origins is not None  # Every artifact that a stage builds has origins.
        pulled(origins.path)
        return origins


def tokens_intact(subject: Subject) -> str:
    """Check that the artifact opens, and that an archive has good checksums."""
    tokens = sum(map(len, subject.contents.splits.values()))
    if subject.path.is_file() and zipfile.is_zipfile(subject.path):
        expect_checksums(subject.path)
        return f"{tokens:,} tokens, with good checksums"
    return f"{tokens:,} tokens"


def tokenizer_hash(subject: Subject) -> str:
    """Check that the tokenizer has the hash that the artifact records."""
    actual, records = subject.tokenizer.sha256, {}
    if subject.metrics_path.exists() and "tokenizer_sha256" in subject.metrics:  # as earlier releases wrote
        records[subject.metrics_path] = subject.metrics
    try:
        records[subject.path] = subject.about
    except Skipped:
        if not records:
            raise
    for path, record in records.items():
        expect(
            (recorded := str(record.get("tokenizer_sha256"))) == actual,
            f"{path.as_posix()} names the tokenizer {recorded[:12]}, but {subject.tokenizer.path} is "
            f"{actual[:12]}. Run `corpusmill build`, or restore the tokenizer.",
        )
    return f"{subject.tokenizer.path} has the recorded hash, {actual[:12]}"


def ids_in_vocabulary(subject: Subject) -> str:
    lowest = min(found.lowest for found in subject.scans.values())
    highest = max(found.highest for found in subject.scans.values())
    expect(lowest >= 0, f"It has the negative id {lowest}.")
    size = subject.tokenizer.vocab_size
    expect(highest < size, f"It has the id {highest}, but {subject.tokenizer.path} has {size} entries.")
    return f"the highest is {highest}, in a vocabulary of {size}"


def validation_apart(subject: Subject) -> str:
    """Check that no row of the validation split is in the train split too."""
    held_out = sum(found.rows for name, found in subject.scans.items() if name != "train")
    unit = "examples" if subject.kind == "sft" else "documents"
    if held_out == 0:
        raise Skipped(f"It holds out no {unit}.")
    copies = subject.scans["train"].held_out_copies
    expect(copies == 0, f"{copies:,} training {unit} are also held out for validation.")
    return f"none of its {held_out:,} {unit} is in the train split"


def origin_lengths(subject: Subject) -> str:
    """Check that the origins list each row with the length that it has."""
    for split, found in subject.scans.items():
        listed = subject.origins(split)
        lengths = (to_numpy(part["tokens"]) for part in listed.parts([]))
        problem = f"{listed.path.as_posix()} lists other lengths than the content has."
        expect(fingerprint(lengths) == found.lengths.digest(), problem)
    return f"all {sum(found.rows for found in subject.scans.values()):,} have an origin of their own length"


def expect_dtype(subject: Subject, dtype: str) -> None:
    """Fail unless every file of the artifact holds ids of this dtype."""
    for split in subject.contents.splits.values():
        for file in split.files:
            expect(file.dtype == np.dtype(dtype), f"Its ids are {file.dtype}, and should be {dtype}.")


def expect_setting(setting: str, value: object, found: object) -> None:
    """Fail unless the artifact has what a setting asks for."""
    problem = f"params.yaml: {setting} is {value}, but the artifact has {found}."
    expect(value == found, f"{problem} If you changed the setting, run `corpusmill build`.")


def expect_checksums(path: Path) -> None:
    """Check the CRC of each member of an .npz or .pt file, which are zip archives."""
    with zipfile.ZipFile(path) as archive:
        damaged = archive.testzip()
    expect(not damaged, f"{path.as_posix()}: {damaged} fails its checksum. Run `dvc checkout --force`.")


def expect_no_documents(wrong: Ids | Sequence[int], problem: str) -> None:
    """Fail if any documents are `wrong`, and name the first."""
    if len(wrong):
        raise Failed(f"{len(wrong):,} documents {problem}. The first is document {wrong[0]}.")


def compare(where: Path, recorded: Mapping[str, Any], found: Mapping[str, Any]) -> str:
    """Compare recorded figures with those `found`, by dotted key, and check that their tallies add up."""
    for key, value in found.items():
        claim: Any = recorded
        for part in key.split("."):
            claim = claim.get(part) if isinstance(claim, dict) else None
        expect(claim == value, f"{where.as_posix()}: {key} is {claim}, but the content gives {value}.")
    _add_up(where, recorded)
    return f"{len(found)} figures of {where.as_posix()} agree with the content"


def fingerprint(arrays: Iterable[Ids]) -> bytes:
    """Hash numbers end to end, wherever they are cut."""
    hashed = xxhash.xxh3_128()
    for some in arrays:
        hashed.update(some.data)
    return hashed.digest()


def hashes_of_rows(windows: Contents) -> Hashes:
    """Hash each row. The user's own file may have any integer dtype."""
    batches = windows.splits["train"].batches()
    return np.concatenate([row_hashes(batch.ids.astype(np.int32), batch.offsets) for batch in batches])


def measured(snapshot: Snapshot, measure: Callable[[Piece], Ids]) -> Ids:
    """Join what a function finds in each piece."""
    return np.concatenate(list(thread_map(measure, snapshot.pieces)))


def held_out_sources(params: Params, found: Collection[str]) -> list[str]:
    """List the sources that should have held-out text. `auto` takes none from a single document."""
    return sorted(name for name, count in params.held_out.items() if count != "auto" or name in found)


def pulled_source(source: str | list[str]) -> Snapshot:
    """Open a source or a list, or skip the check if this clone has not pulled it."""
    for name in layout.source_names(source):
        pulled(layout.snapshot_path(name))
    return open_source(source)


def _scan(splits: Mapping[str, TokenSplit], delimiter: int | None, label: str) -> dict[str, Scan]:
    """Read each split once, in constant memory, for all the checks that need every token.

    The train split comes last, so that its rows can be looked for among those of the other splits.
    """
    scans, held_out = {}, set[bytes]()
    with progress(label, total=sum(map(len, splits.values())), unit="token") as bar:
        for name in sorted(splits, key=lambda name: name == "train"):
            scans[name] = found = Scan()
            for batch in splits[name].batches(delimiter):
                found.lowest = min(found.lowest, int(batch.ids.min()))
                found.highest = max(found.highest, int(batch.ids.max()))
                found.rows += len(batch)
                found.lengths.update(batch.lengths.data)
                if name != "train":
                    held_out.update(digests(batch.ids, batch.offsets))
                elif held_out:
                    found.held_out_copies += sum(row in held_out for row in digests(batch.ids, batch.offsets))
                bar.update(len(batch.ids))
    return scans


def _add_up(where: Path, counts: Mapping[str, Any]) -> None:
    """Check that rows read equal rows kept plus rows dropped, at every depth."""
    if isinstance(counts.get("read"), int):
        read, kept, dropped = counts["read"], counts["kept"], sum(counts["dropped"].values())
        expect(
            read == kept + dropped, f"{where.as_posix()}: {read} read, but {kept} kept, {dropped} dropped."
        )
    for inner in counts.values():
        if isinstance(inner, dict):
            _add_up(where, inner)


# The checks that windows, streams, chat sets and shards all start with.
TOKEN_CHECKS: dict[str, Check] = {
    "intact": tokens_intact,
    "tokenizer": tokenizer_hash,
    "ids": ids_in_vocabulary,
    "origins": origin_lengths,
}
