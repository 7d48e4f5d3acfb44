"""Write the parquet files of an export, named as the Hub names them."""

import hashlib
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from corpusmill.core.documents import CHAT, COLUMN_PREFIX, column_values
from corpusmill.core.errors import CorpusmillError
from corpusmill.core.files import write_bytes
from corpusmill.core.origins import MIXED_FROM
from corpusmill.core.parallel import thread_map
from corpusmill.core.snapshots import Piece, Snapshot

# MERGED The files of an export: data/SPLIT-00000-of-00002.parquet, as the Hub names them, and README.md.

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


# MERGED A source's documents as rows of one schema, though its pieces may differ in their columns.

_MESSAGE = [("role", pa.string()), ("content", pa.string())]


@dataclass(frozen=True)
class Column:
    name: str
    stored: str  # its name in a snapshot
    type: pa.DataType
    meaning: str


def choose_columns(sources: Sequence[Snapshot]) -> list[Column]:
    """Those that hold a value in any of the documents."""
    types, has_untrained_answer = defaultdict[str, set[pa.DataType]](set), False
    names = sorted({name for source in sources for name in source.columns})
    optional = ["turns", CHAT, MIXED_FROM, *(COLUMN_PREFIX + name for name in names)]
    for source in sources:
        for table in thread_map(lambda piece: piece.read(optional), source.pieces):
            for stored in optional:
                if table[stored].null_count < len(table):
                    types[stored].add(table[stored].type)
            turns = pc.list_flatten(table["turns"])
            is_answer = pc.equal(pc.struct_field(turns, "role"), "assistant")
            has_untrained_answer |= bool(
                pc.any(pc.and_not(is_answer, pc.struct_field(turns, "train"))).as_py()
            )

    def ours(name: str, type: pa.DataType, meaning: str) -> Column:
        return Column(f"origin_{name}" if name in names else name, name, type, meaning)

    columns = [Column("text", "text", pa.string(), "the document")]
    if "turns" in types:
        fields = [*_MESSAGE, ("train", pa.bool_())] if has_untrained_answer else _MESSAGE
        columns.append(Column("messages", "turns", pa.list_(pa.struct(fields)), "its turns, if it is a chat"))
    if CHAT in types:
        columns.append(
            ours(CHAT, pa.string(), "as JSON, what turns can't hold: tools, calls, rejected answers")
        )
    if MIXED_FROM in types:
        columns.append(ours(MIXED_FROM, pa.string(), "the source that the mix took it from"))
    columns.append(ours("file", pa.string(), "the file that it was first read from"))
    columns.append(ours("line", pa.int64(), "its line or row there, from 1; a whole file has 0"))
    for name in names:
        stored, is_taken = COLUMN_PREFIX + name, any(column.name == name for column in columns)
        own_name = f"column_{name}" if is_taken else name
        columns.append(Column(own_name, stored, _common_type(types[stored]), "kept from the source"))
    return columns


def _common_type(types: set[pa.DataType]) -> pa.DataType:
    if types <= {pa.large_string()}:
        return pa.string()
    if types == {pa.int64(), pa.float64()}:
        return pa.float64()
    only, *others = types
    return pa.json_() if others or isinstance(only, pa.JsonType) else only


def document_rows(name: str, source: Snapshot, columns: list[Column]) -> Iterator[pa.Table]:
    return thread_map(partial(_rows, name, columns), source.pieces)


def _rows(source: str, columns: list[Column], piece: Piece) -> pa.Table:
    table = piece.read([column.stored for column in columns])
    arrays: dict[str, Any] = {}
    for column in columns:
        array = table[column.stored]
        if array.null_count == len(array):
            is_name = column.stored == MIXED_FROM  # a held-out document has not been through the mix
            array = pa.repeat(source, len(array)) if is_name else pa.nulls(len(array), column.type)
        elif isinstance(column.type, pa.JsonType):
            values = column_values(table, column.stored.removeprefix(COLUMN_PREFIX))
            array = pa.array([None if value is None else json.dumps(value) for value in values], pa.string())
        arrays[column.name] = array.cast(column.type)
    return pa.table(arrays)
