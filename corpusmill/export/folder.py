"""The files of an export: data/SPLIT-00000-of-00002.parquet, as the Hub names them, and README.md."""

import hashlib
import re
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from corpusmill.core.errors import CorpusmillError
from corpusmill.core.files import write_bytes

DATA, CARD = "data", "README.md"
FILE_BYTES = 500 << 20  # before compression
_RECEIPT = "<!-- file {} {} -->\n"  # The card has one for each data file, with its name and its hash.
_SEAL = "\n<!-- corpusmill export {} -->\n"  # ends the card, with a hash of the rest


def refuse_other_files(folder: Path) -> None:
    """An export replaces an earlier one, and nothing else. Hidden files, such as .git, stay."""
    if folder.exists() and not folder.is_dir():
        raise CorpusmillError(f"{folder} is a file. Name a new or empty folder.")
    content = (folder / CARD).read_bytes() if (folder / CARD).is_file() else b""
    card = content.decode().replace("\r\n", "\n") if _is_sealed(content) else ""
    for path in sorted(path for path in folder.glob("*") if not path.name.startswith(".")):
        if card and path.name == DATA and path.is_dir():
            others = [file for file in sorted(path.iterdir()) if not _is_exported(file, card)]
        else:
            others = [] if card and path.name == CARD else [path]
        if others:
            raise CorpusmillError(
                f"{others[0]} is not as an earlier export left it, so {folder} won't be written to. "
                "Name a new or empty folder, or move that away."
            )


def _is_exported(file: Path, card: str) -> bool:
    if not file.is_file():
        return False
    if _RECEIPT.partition("{")[0] in card:
        return _receipt(file) in card
    # The card of an earlier release records only the rows of each split.
    if not (name := re.fullmatch(r"(train|validation)-\d{5}-of-(\d{5})\.parquet", file.name)):
        return False
    split, count = name.groups()
    series = [file.with_name(f"{split}-{index:05d}-of-{count}.parquet") for index in range(int(count))]
    try:
        rows = sum(pq.read_metadata(each).num_rows for each in series)
    except (OSError, pa.ArrowException):
        return False
    return file in series and f"| {split} | {rows:,} |" in card


def _receipt(file: Path) -> str:
    with file.open("rb") as content:
        return _RECEIPT.format(file.name, hashlib.file_digest(content, "sha256").hexdigest()[:16])


def write_split(folder: Path, split: str, tables: Iterable[pa.Table]) -> int:
    """Return the count of rows. With none there is no file, as `load_dataset` refuses an empty split."""
    files, rows, filled = list[Path](), 0, 0
    with ExitStack() as open_file:
        for table in filter(len, tables):
            if not filled:
                files.append(folder / f"{split}-{len(files):05d}")
                options = {"compression": "zstd", "write_page_index": True}
                writer = open_file.enter_context(pq.ParquetWriter(files[-1], table.schema, **options))
            writer.write_table(table.combine_chunks())
            rows, filled = rows + len(table), filled + table.nbytes
            if filled >= FILE_BYTES:
                open_file.close()
                filled = 0
    for file in files:
        file.rename(f"{file}-of-{len(files):05d}.parquet")
    return rows


def write_card(folder: Path, text: str) -> None:
    receipts = "".join(map(_receipt, sorted((folder / DATA).iterdir())))
    write_bytes(folder / CARD, _sealed(f"{text}\n{receipts}".encode()))


def _sealed(card: bytes) -> bytes:
    return card + _SEAL.format(hashlib.sha256(card).hexdigest()[:16]).encode()


def _is_sealed(content: bytes) -> bool:
    content = content.replace(b"\r\n", b"\n")  # as git may check it out
    return _sealed(content[: -len(_sealed(b""))]) == content
