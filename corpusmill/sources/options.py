"""A source's files, how they are read, and the limits that every reader keeps."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, BinaryIO

MAX_DOCUMENT_BYTES = 64 << 20
# A file may always unpack to MAX_EXPANSION times its size, or to this if it is more.
UNPACKED_ALLOWANCE = 256 << 20
MAX_EXPANSION = 200  # text compresses 3 to 30 times
BLOCK_BYTES = 2 << 20  # input read at a time


@dataclass(frozen=True)
class SourceFile:
    name: str  # as origins record it
    open: Callable[[], BinaryIO]
    size: int
    path: str | None = None  # absolute, if it is on a disk


@dataclass(frozen=True, kw_only=True, eq=False)  # hashed by identity, as a cache key for each row
class ReadOptions:
    setting: str  # the source's dotted key, for errors
    format: str = "auto"
    text_field: str | None = None
    encoding: str | None = None
    lone_file: bool = False  # no setting: whether the source is one file
    delimiter: str | None = None
    quoting: str = "auto"
    header: Sequence[str] | None = None  # the names of a CSV's columns, if it has no header
    rows_field: str | None = None  # the list that holds a JSON file's rows
    split: str | None = None
    columns: Sequence[str] | None = None
    where: Mapping[str, Any] | None = None
    html: str | None = None
    chat_fields: Mapping[str, Any] | None = None
    keep_rejected: bool = False  # no setting: a set of labelled answers asks for it
    separator: str | None = None
    section_chars: int | None = None
    max_bad_rows: int = 0
    drop_secrets: bool = True
    max_documents: int | None = None
    seed: int | None = None  # None keeps the order
    shuffle_buffer: int | None = None


def read_options(setting: str, values: Mapping[str, Any]) -> ReadOptions:
    """From a source's checked settings, as plain values."""
    shared = {field.name: values[field.name] for field in fields(ReadOptions) if field.name in values}
    shuffle = values["shuffle"] or {}
    return ReadOptions(
        setting=setting,
        drop_secrets=values["secrets"] == "drop",
        seed=shuffle.get("seed"),
        shuffle_buffer=shuffle.get("buffer"),
        **shared,
    )


class Unreadable(Exception):
    """What is wrong with a file or a row, and the fix. Whoever knows the file's name adds it."""

    def __init__(self, problem: str, line: int | None = None) -> None:
        super().__init__(problem)
        self.line = line


def too_large(line: int | None = None, fix: str = "Cut it up or remove it.") -> Unreadable:
    return Unreadable(
        f"larger than the limit of {MAX_DOCUMENT_BYTES >> 20} MiB for one document. {fix}", line
    )


def damaged(kind: str, error: object) -> Unreadable:
    detail = str(error).strip().partition("\n")[0][:200]
    return Unreadable(f"this {kind} file is cut off or damaged ({detail}). Copy or download it again.")


def check_expansion(unpacked: int, packed: int) -> None:
    if unpacked > max(UNPACKED_ALLOWANCE, MAX_EXPANSION * packed):
        raise Unreadable(
            f"unpacks past the limit of {UNPACKED_ALLOWANCE >> 20} MiB or {MAX_EXPANSION} times its size, "
            "whichever is more. If it really is your data, store it without compression."
        )
