"""The checks that all token artifacts share."""

import zipfile

import numpy as np

from corpusmill.audit.verify.outcome import Skipped, expect
from corpusmill.audit.verify.scan import has_lengths
from corpusmill.audit.verify.subject import Subject, expect_checksums
from corpusmill.core.arrays import to_numpy
from corpusmill.core.origins import read_about


def intact(subject: Subject) -> str:
    tokens = sum(map(len, subject.contents.splits.values()))
    if subject.path.is_file() and zipfile.is_zipfile(subject.path):
        expect_checksums(subject.path)
        return f"{tokens:,} tokens, with good checksums"
    return f"{tokens:,} tokens"


def tokenizer(subject: Subject) -> str:
    actual, records = subject.tokenizer.sha256, {}
    if subject.metrics_path.exists():
        records[subject.metrics_path] = subject.metrics
    if subject.contents.manifest:
        records[subject.path] = subject.contents.manifest
    elif (listed := subject.contents.splits["train"].origins) and listed.path.exists():
        records[listed.path] = read_about(listed.path)
    if not records:
        raise Skipped(f"{subject.metrics_path.as_posix()} is not here. It is kept in git.")
    for path, record in records.items():
        expect(
            (recorded := str(record.get("tokenizer_sha256"))) == actual,
            f"{path.as_posix()} names the tokenizer {recorded[:12]}, but {subject.tokenizer.path} is "
            f"{actual[:12]}. Run `dvc repro`, or restore the tokenizer.",
        )
    return f"{subject.tokenizer.path} has the recorded hash, {actual[:12]}"


def ids(subject: Subject) -> str:
    lowest = min(found.lowest for found in subject.scans.values())
    highest = max(found.highest for found in subject.scans.values())
    expect(lowest >= 0, f"It has the negative id {lowest}.")
    size = subject.tokenizer.vocab_size
    expect(highest < size, f"It has the id {highest}, but {subject.tokenizer.path} has {size} entries.")
    return f"the highest is {highest}, in a vocabulary of {size}"


def validation(subject: Subject) -> str:
    held_out = sum(found.rows for name, found in subject.scans.items() if name != "train")
    unit = "examples" if subject.kind == "sft" else "documents"
    if held_out == 0:
        raise Skipped(f"It holds out no {unit}.")
    copies = subject.scans["train"].held_out_copies
    expect(copies == 0, f"{copies:,} training {unit} are also held out for validation.")
    return f"none of its {held_out:,} {unit} is in the train split"


def origins(subject: Subject) -> str:
    for split, found in subject.scans.items():
        listed = subject.origins(split)
        lengths = (to_numpy(part["tokens"]) for part in listed.parts([]))
        problem = f"{listed.path.as_posix()} lists other lengths than the content has."
        expect(has_lengths(found, lengths), problem)
    return f"all {sum(found.rows for found in subject.scans.values()):,} have an origin of their own length"


def expect_dtype(subject: Subject, dtype: str) -> None:
    for split in subject.contents.splits.values():
        for file in split.files:
            expect(file.dtype == np.dtype(dtype), f"Its ids are {file.dtype}, and should be {dtype}.")
