"""Parquet and Arrow files. Only the columns that may hold text are read, and plain text stays in Arrow."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from corpusmill.core.arrays import to_arrow, to_numpy
from corpusmill.core.counts import Tally
from corpusmill.core.documents import documents
from corpusmill.sources.chats import CHAT_FIELDS, VERDICT_FIELDS
from corpusmill.sources.fields import RENDERED_START, fields_needed, fields_to_read
from corpusmill.sources.options import BLOCK_BYTES, ReadOptions, Unreadable, check_expansion
from corpusmill.sources.rows import Batch, BatchBuilder
from corpusmill.sources.streams import damaged, size_of

_MAX_BATCH_ROWS = 8192
_MAX_REPEATED_BYTES = 64 << 20  # what a batch may grow to if each row is its dictionary's longest value
# In Thrift's compact form: the page's type, two sizes, perhaps a checksum, and twice the count of entries.
_DICTIONARY_HEADER = re.compile(
    rb"\x15\x04(?:\x15[\x80-\xff]*[\0-\x7f]){2,3}[\x3c\x4c]\x15([\x80-\xff]*[\0-\x7f])"
)
_TEXT_TYPES = {pa.string(), pa.large_string(), pa.string_view(), pa.binary(), pa.large_binary()}


class RowGroupBytes(NamedTuple):
    """Where one row group keeps the columns that will be read."""

    rows: int
    spans: list[tuple[int, int]]
    unpacked: int


def parquet_batches(file: BinaryIO, name: str, options: ReadOptions) -> Iterator[Batch]:
    try:
        yield from _batches(_row_groups(file, options), size_of(file), name, options)
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise damaged("parquet", error) from None


def arrow_batches(file: BinaryIO, name: str, options: ReadOptions) -> Iterator[Batch]:
    """Arrow's file format (Feather), or the stream format that `save_to_disk` writes."""
    size = size_of(file)
    has_footer = file.read(6) == b"ARROW1"
    file.seek(0)
    try:
        serial = pa.ipc.IpcReadOptions(use_threads=False)
        reader = (pa.ipc.open_file if has_footer else pa.ipc.open_stream)(file, options=serial)
        stored = map(reader.get_batch, range(reader.num_record_batches)) if has_footer else reader
        yield from _batches(
            _slices(stored, fields_needed(tuple(reader.schema.names), options)), size, name, options
        )
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise damaged("Arrow", error) from None
    # Arrow takes a stream that stops between two batches for a whole one.
    file.seek(max(0, size - 8))
    if not has_footer and file.read(8) != b"\xff\xff\xff\xff\0\0\0\0":
        raise damaged("Arrow", "it has no end marker")


def _row_groups(file: BinaryIO, options: ReadOptions) -> Iterator[pa.RecordBatch]:
    size = size_of(file)
    # With a buffer, a column comes page by page, so a huge row group takes little memory.
    parquet = pq.ParquetFile(file, pre_buffer=False, buffer_size=1 << 20, page_checksum_verification=True)
    columns = fields_needed(tuple(parquet.schema_arrow.names), options)
    leaves = [index for index, path in enumerate(parquet.reader.column_paths) if path[0] in columns]
    groups = [_bytes_of(parquet.metadata.row_group(index), leaves) for index in range(parquet.num_row_groups)]
    check_expansion(sum(group.unpacked for group in groups), size)
    # Read this way, the first row brings the whole dictionary and repeats nothing.
    encoded = pq.ParquetFile(
        file, metadata=parquet.metadata, read_dictionary=leaves, pre_buffer=False, buffer_size=1 << 20
    )
    for index, group in enumerate(groups):
        if hasattr(file, "expect"):  # a file on the Hub downloads ahead
            file.expect(islice(groups, index, None))
        rows = _rows_per_batch(group.rows, group.unpacked)
        chunks = map(parquet.metadata.row_group(index).column, leaves)
        if group.rows and sum(_most_repeated_bytes(file, chunk) for chunk in chunks) > _MAX_REPEATED_BYTES:
            first = next(encoded.iter_batches(1, [index], columns, use_threads=False))
            rows = min(rows, _rows_that_fit(first))
        yield from parquet.iter_batches(rows, [index], columns, use_threads=False)


def _bytes_of(group: pq.RowGroupMetaData, leaves: list[int]) -> RowGroupBytes:
    chunks = [group.column(leaf) for leaf in leaves]
    starts = [chunk.dictionary_page_offset or chunk.data_page_offset for chunk in chunks]
    spans = [
        (start, start + chunk.total_compressed_size) for start, chunk in zip(starts, chunks, strict=True)
    ]
    return RowGroupBytes(group.num_rows, spans, sum(chunk.total_uncompressed_size for chunk in chunks))


def _most_repeated_bytes(file: BinaryIO, chunk: pq.ColumnChunkMetaData) -> int:
    """An upper bound on what a column's dictionary adds. Most texts are distinct, and then it is small."""
    if not any("DICTIONARY" in encoding for encoding in chunk.encodings):
        return 0
    file.seek(chunk.dictionary_page_offset or chunk.data_page_offset)
    header = _DICTIONARY_HEADER.match(file.read(32))
    varint = header[1] if header else b""
    entries = sum((byte & 0x7F) << 7 * place for place, byte in enumerate(varint)) // 2
    return int(max(0, chunk.num_values - entries) * chunk.total_uncompressed_size)


def _rows_per_batch(rows: int, size: int) -> int:
    return max(1, min(_MAX_BATCH_ROWS, rows * 4 * BLOCK_BYTES // max(size, 1)))


def _rows_that_fit(batch: pa.RecordBatch) -> int:
    return max(1, _MAX_REPEATED_BYTES // max(1, sum(map(_longest_entry, batch.columns))))


def _longest_entry(array: pa.Array) -> int:
    """The bytes of the longest text in the array's dictionaries."""
    if isinstance(array, pa.DictionaryArray) and array.dictionary.type in _TEXT_TYPES:
        return pc.max(pc.binary_length(array.dictionary.cast(pa.large_binary()))).as_py() or 0
    if isinstance(array, pa.StructArray):
        return sum(map(_longest_entry, array.flatten()))
    return _longest_entry(array.values) if isinstance(array, pa.ListArray | pa.LargeListArray) else 0


def _slices(stored: Iterable[pa.RecordBatch], columns: list[str]) -> Iterator[pa.RecordBatch]:
    for whole in stored:
        batch = whole.select(columns)
        step = _rows_per_batch(len(batch), batch.nbytes)
        yield from (batch.slice(start, step) for start in range(0, len(batch), step))


def _without_dictionaries(batch: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
    """Categorical columns as plain ones, a few rows at a time, so that their real size counts."""
    step = _rows_that_fit(batch)
    for start in range(0, len(batch), step):
        columns = [
            column.dictionary_decode() if isinstance(column, pa.DictionaryArray) else column
            for column in batch.slice(start, step).columns
        ]
        yield pa.RecordBatch.from_arrays(columns, batch.schema.names)


def _batches(stored: Iterable[pa.RecordBatch], size: int, name: str, options: ReadOptions) -> Iterator[Batch]:
    first, unpacked = 1, 0
    for batch in chain.from_iterable(map(_without_dictionaries, stored)):
        unpacked += batch.nbytes  # a dictionary can stand for far more than its size
        check_expansion(unpacked, size)
        yield plain_text_batch(batch, first, name, options) or _row_by_row(batch, first, name, options)
        first += len(batch)


def plain_text_batch(batch: pa.RecordBatch, first: int, name: str, options: ReadOptions) -> Batch | None:
    """The batch, if its best column alone decides every row."""
    names, chat_like = fields_to_read(tuple(batch.schema.names), options)
    if chat_like or len(set(names)) < len(names) or batch.schema.field(names[0]).type not in _TEXT_TYPES:
        return None
    if len(options.text_field or "") > len(names[0]):  # it names a field inside this one
        return None
    try:
        texts = batch[names[0]].cast(pa.large_string())
        texts.validate(full=True)
    except pa.ArrowInvalid:
        return None
    has_verdict = any(name.lower() in VERDICT_FIELDS for name in batch.schema.names)
    if has_verdict and pc.match_substring_regex(texts, RENDERED_START).true_count:
        return None
    filled = pc.and_(pc.invert(pc.utf8_is_space(texts)), pc.binary_length(texts).cast(pa.bool_()))
    rows = to_numpy(pc.indices_nonzero(filled)).astype(np.int64)
    tally = Tally(read=len(batch))
    if len(rows) < len(batch):
        if len(names) > 1:
            return None
        texts = texts.take(to_arrow(rows))
        tally.drop("blank", len(batch) - len(rows))
    return Batch(documents(texts, name, rows + first), tally)


def _row_by_row(batch: pa.RecordBatch, first: int, name: str, options: ReadOptions) -> Batch:
    builder = BatchBuilder(name, options, columnar=True)
    try:
        rows: list[object] = list(_python_rows(batch))
    except UnicodeDecodeError:
        rows = [_checked_row(batch.slice(index, 1)) for index in range(len(batch))]
    for line, row in enumerate(rows, first):
        builder.add(row, line)
    return builder.finish()


def _python_rows(batch: pa.RecordBatch) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = batch.to_pylist()
    for column in batch.schema:
        if column.type in (pa.binary(), pa.large_binary()) and column.name.lower() not in CHAT_FIELDS:
            for row in rows:
                row[column.name] = (row[column.name] and row[column.name].decode()) or None
    return rows


def _checked_row(batch: pa.RecordBatch) -> object:
    try:
        return _python_rows(batch)[0]
    except UnicodeDecodeError as error:
        return Unreadable(f"not UTF-8 (byte 0x{error.object[error.start]:02X}). Fix the row.")
