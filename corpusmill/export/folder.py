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
_OUR_FILE = re.compile(r"\w+-\d{5}-of-\d{5}\.parquet")
_SEAL = "\n<!-- corpusmill export {} -->\n"  # ends the card, with a hash of the rest


def refuse_other_files(folder: Path) -> None:
    """An export replaces an earlier one, and nothing else. Hidden files, such as .git, stay."""
    if folder.exists() and not folder.is_dir():
        raise CorpusmillError(f"{folder} is a file. Name a new or empty folder.")
    shown = (path for path in folder.glob("*") if not path.name.startswith("."))
    has_card = (folder / CARD).is_file()
    for path in sorted(shown):
        if path.name == CARD:
            is_ours = has_card and _is_sealed(path.read_bytes())
        else:
            is_ours = has_card and path.name == DATA and path.is_dir()
            is_ours = is_ours and all(_OUR_FILE.fullmatch(file.name) for file in path.iterdir())
        if not is_ours:
            raise CorpusmillError(
                f"{path} is not as an earlier export left it, so {folder} won't be written to. "
                "Name a new or empty folder, or move that away."
            )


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
    write_bytes(folder / CARD, _sealed(text.encode()))


def _sealed(card: bytes) -> bytes:
    return card + _SEAL.format(hashlib.sha256(card).hexdigest()[:16]).encode()


def _is_sealed(content: bytes) -> bool:
    content = content.replace(b"\r\n", b"\n")  # as git may check it out
    return _sealed(content[: -len(_sealed(b""))]) == content
