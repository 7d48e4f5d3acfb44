"""Tell a file's format from its first bytes and its name, and hand it to its reader."""

import codecs
import re
import tempfile
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import BinaryIO

from corpusmill.core.counts import Tally
from corpusmill.core.documents import documents
from corpusmill.sources import streams
from corpusmill.sources.columnar import arrow_batches, parquet_batches
from corpusmill.sources.csv_files import csv_rows, looks_like_table
from corpusmill.sources.json_files import json_batches
from corpusmill.sources.options import ReadOptions, Unreadable
from corpusmill.sources.rows import Batch, batches_of, left_out
from corpusmill.sources.text_files import pdf_batches, text_batches

_HEAD_BYTES = 1 << 16
_BINARY_READERS = {
    rb"PAR1[\x00-\x1f]": parquet_batches,
    rb"ARROW1\0\0|\xff\xff\xff\xff...\0": arrow_batches,
    rb"\s*%PDF-\d": pdf_batches,
}
_SUFFIXES = {
    **dict.fromkeys([".json", ".jsonl", ".ndjson", ".jsonlines", ".jl"], "json"),
    **dict.fromkeys([".csv", ".tsv", ".tab"], "csv"),
    **dict.fromkeys([".parquet", ".pq"], "parquet"),
    **dict.fromkeys([".arrow", ".feather"], "Arrow"),
    ".pdf": "PDF",
}
# Names that say nothing of what is inside. Under any other, such as .py or .md, text is just text.
_NEUTRAL_SUFFIX = re.compile(r"(\.(txt|text|dat|data|bin|out|bak|[\d_-]+))?")
_JSON_START = re.compile(r'\s*(\[\s*){0,2}\{\s*"')
_LFS_POINTER = re.compile(rb"version https://git-lfs\.github\.com/spec/v1\s+oid ")
_CONTROLS = bytes([*range(9), *range(14, 26), *range(28, 32)])
_IMAGE_START = (b"\x89PNG", b"\xff\xd8\xff", b"GIF87a", b"GIF89a", b"PK\x03\x04")


def file_batches(file: BinaryIO, name: str, options: ReadOptions) -> Iterator[Batch]:
    """Read a seekable file of any format."""
    start = file.read(16)
    # A Hub file is fetched as it is read, so a plain parquet file is known by its first bytes alone.
    head = start if start.startswith(b"PAR1\x15") else next(streams.unpacked_blocks(file), b"")[:_HEAD_BYTES]
    suffix = _suffix(name)
    reader = next((read for magic, read in _BINARY_READERS.items() if re.match(magic, head, re.DOTALL)), None)
    if reader and streams.unpacker_for(start):
        with tempfile.TemporaryFile() as unpacked:  # these formats are read by seeking
            unpacked.writelines(streams.unpacked_blocks(file))
            yield from reader(unpacked, name, options)
    elif reader:
        yield from reader(file, name, options)
    elif _LFS_POINTER.match(head):
        raise Unreadable("this is a Git LFS pointer, not the data. Get the data with `git lfs pull`.")
    elif not head:
        yield left_out(name, "empty_file")
    elif suffix == ".svg" or _is_binary(head):
        yield _skip_binary(name, suffix, head)
    else:
        yield from _textual_batches(file, name, suffix, head, options)


def _suffix(name: str) -> str:
    """notes.JSONL.gz -> .jsonl"""
    path = PurePosixPath(name.lower())
    return path.with_suffix("").suffix if path.suffix in streams.COMPRESSED_SUFFIXES else path.suffix


def _is_binary(head: bytes) -> bool:
    if streams.wide_encoding(head):
        return False
    sample = head[:8192]
    controls = len(sample) - len(sample.translate(None, _CONTROLS))
    return sample.startswith(_IMAGE_START) or controls > max(2, len(sample) // 100)


def _skip_binary(name: str, suffix: str, head: bytes) -> Batch:
    if suffix in _SUFFIXES or streams.unpacker_for(head):
        raise Unreadable(
            "its name promises data, but its content is in no format that can be read. "
            "It may be damaged, or an archive: copy it again, or unpack it."
        )
    tally = Tally()
    tally.note("skipped_binary")
    tally.name("skipped_binary", name)
    return Batch(documents([], name, []), tally)


def _textual_batches(
    file: BinaryIO, name: str, suffix: str, head: bytes, options: ReadOptions
) -> Iterator[Batch]:
    def read() -> Iterator[str]:
        return streams.decoded(streams.text_blocks(file, options), options)

    sample = codecs.decode(head, streams.wide_encoding(head) or "utf-8", "replace").lstrip("\ufeff")
    kind = _textual_format(sample, suffix, options) if options.format == "auto" else options.format
    if not sample.strip() and len(head) < _HEAD_BYTES:
        yield left_out(name, "empty_file")
    elif kind == "json":
        yield from json_batches(streams.text_blocks(file, options), name, options)
    elif kind == "csv":
        yield from batches_of(csv_rows(read(), options), name, options)
    elif kind == "text":
        yield from text_batches(read, name, options)
    else:
        raise streams.damaged(kind, "it holds text, perhaps an error page")


def _textual_format(sample: str, suffix: str, options: ReadOptions) -> str:
    named = _SUFFIXES.get(suffix)
    if named is None and (
        not _NEUTRAL_SUFFIX.fullmatch(suffix) or options.separator or options.section_chars
    ):
        return "text"
    if _JSON_START.match(sample):
        return "json"
    if named != "csv" and looks_like_table(sample, options):
        return "csv"
    return named or "text"
