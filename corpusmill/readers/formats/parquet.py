"""Read parquet and Arrow files: only the columns that are needed, and plain text without leaving Arrow."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice, product
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from corpusmill.chat.chat import RENDERED_START
from corpusmill.chat.marks import MARK_FIELDS
from corpusmill.core.arrays import text_buffers, to_arrow, to_numpy
from corpusmill.readers.fields import (
    JSON_ENDS,
    SPLIT_FIELDS,
    document_in_cell,
    fields_needed,
    fields_of_columns,
    fields_to_read,
)
from corpusmill.readers.files import (
    BLOCK_BYTES,
    MAX_DOCUMENT_BYTES,
    OpenFile,
    check_expansion,
    damaged,
    size_of,
)
from corpusmill.readers.responses import decoded_page
from corpusmill.readers.rows import BadRow, BlockEnd, Parsed, Rows, TextBlock
from corpusmill.settings.inputs import ReadSettings

_MAX_BATCH_ROWS = 8192
_MAX_REPEATED_BYTES = 64 << 20  # A batch's size if each row were its dictionary's longest value.
# A dictionary page starts, in Thrift's compact form, with its type, two sizes, perhaps a checksum, and twice
# the count of its entries.
_DICTIONARY_HEADER = re.compile(
    rb"\x15\x04(?:\x15[\x80-\xff]*[\0-\x7f]){2,3}[\x3c\x4c]\x15([\x80-\xff]*[\0-\x7f])"
)
_DAMAGE = (pa.ArrowException, OSError, UnicodeDecodeError, OverflowError)
_VIEW_TYPES = {pa.string_view(), pa.binary_view()}
_TEXT_TYPES = {pa.string(), pa.large_string(), pa.binary(), pa.large_binary(), *_VIEW_TYPES}


class RowGroupBytes(NamedTuple):
    """The ranges of bytes in which one row group keeps the columns that will be read."""

    rows: int
    spans: list[tuple[int, int]]
    unpacked: int


def parquet_rows(source: OpenFile) -> Rows:
    """Read a parquet file, a row group at a time."""
    file, size = source.file, size_of(source.file)
    try:
        # With a buffer, a column comes page by page, so a huge row group takes little memory.
        parquet = pq.ParquetFile(file, pre_buffer=False, buffer_size=1 << 20, page_checksum_verification=True)
        fields = tuple(parquet.schema_arrow.names)
        batches = _row_groups(file, parquet, fields_needed(fields, source.settings), size)
        yield from _rows(batches, fields, size, source.settings)
    except _DAMAGE as error:
        raise damaged("parquet", error) from None


def arrow_rows(source: OpenFile) -> Rows:
    """Read Arrow's file format (Feather), or the stream format that `save_to_disk` writes."""
    file, settings, size = source.file, source.settings, size_of(source.file)
    has_footer = file.read(6) == b"ARROW1"
    file.seek(0)
    try:
        serial = pa.ipc.IpcReadOptions(use_threads=False)
        reader = (pa.ipc.open_file if has_footer else pa.ipc.open_stream)(file, options=serial)
        stored = map(reader.get_batch, range(reader.num_record_batches)) if has_footer else reader
        fields = tuple(reader.schema.names)
        yield from _rows(_slices(stored, fields_needed(fields, settings)), fields, size, settings)
    except _DAMAGE as error:
        raise damaged("Arrow", error) from None
    # Arrow takes a stream that stops between two batches for a whole one.
    file.seek(max(0, size - 8))
    if not has_footer and file.read(8) != b"\xff\xff\xff\xff\0\0\0\0":
        raise damaged("Arrow", "it has no end marker")


def plain_texts(batch: pa.RecordBatch, first: int, settings: ReadSettings) -> TextBlock | None:
    """Take the texts of a batch without leaving Arrow, if its best column alone decides every row."""
    names, chat_like = fields_to_read(batch.schema.names, settings)
    if (
        chat_like
        or settings.html
        or len(set(names)) < len(names)
        or batch.schema.field(names[0]).type not in _TEXT_TYPES
    ):
        return None
    if len(".".join(settings.text_fields)) > len(names[0]):  # It names several, or a field inside this one.
        return None
    try:
        texts = batch[names[0]].cast(pa.large_string())
        texts.validate(full=True)
    except pa.ArrowInvalid:
        return None
    if (pc.max(pc.binary_length(texts)).as_py() or 0) > MAX_DOCUMENT_BYTES:
        return None
    has_mark = any(name.lower() in MARK_FIELDS for name in batch.schema.names)
    if has_mark and pc.match_substring_regex(texts, RENDERED_START).true_count:
        return None
    filled = pc.and_(pc.invert(pc.utf8_is_space(texts)), pc.binary_length(texts).cast(pa.bool_()))
    rows = to_numpy(pc.indices_nonzero(filled)).astype(np.int64)
    if len(rows) < len(batch):
        if len(names) > 1:
            return None
        texts = texts.take(to_arrow(rows))
    if settings.format == "auto" and _has_json_cells(texts, settings):
        return None
    beside = fields_of_columns(batch.schema.names, settings)
    fields = batch.select(beside).to_pylist() if beside else []
    splits = [
        value
        for name, column in zip(batch.schema.names, batch.columns, strict=True)
        if name in SPLIT_FIELDS and column.type in _TEXT_TYPES
        for value in pc.unique(column.cast(pa.large_binary())).drop_null().to_pylist()
    ]
    return TextBlock(
        texts,
        rows + first,
        len(batch) - len(rows),
        fields and [fields[row] for row in rows],
        [value.decode(errors="replace") for value in splits],
    )


def _has_json_cells(texts: pa.Array, settings: ReadSettings) -> bool:
    """Tell whether any of these texts, none of them empty, is a document that was encoded twice."""
    data, offsets = text_buffers(texts)
    first, last = data[offsets[:-1]], data[offsets[1:] - 1]
    rows = np.flatnonzero(
        np.any([(first == ord(ends[0])) & (last == ord(ends[1])) for ends in JSON_ENDS], axis=0)
    )
    return any(document_in_cell(texts[row].as_py(), settings) is not None for row in rows.tolist())


def _row_groups(
    file: BinaryIO, parquet: pq.ParquetFile, columns: list[str], size: int
) -> Iterator[pa.RecordBatch]:
    """Yield batches of bounded size, also where a dictionary stands for many copies of a long text."""
    leaves = [index for index, path in enumerate(parquet.reader.column_paths) if path[0] in columns]
    groups = [_bytes_of(parquet.metadata.row_group(index), leaves) for index in range(parquet.num_row_groups)]
    check_expansion(sum(group.unpacked for group in groups), size)
    # Open it again with dictionaries undecoded, to find the longest value cheaply.
    encoded = pq.ParquetFile(
        file, metadata=parquet.metadata, read_dictionary=leaves, pre_buffer=False, buffer_size=1 << 20
    )
    for index, group in enumerate(groups):
        if hasattr(file, "expect"):  # A file on the Hub downloads ahead.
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
    """Return an upper bound on what a column's dictionary adds. It is small if most texts are distinct."""
    if not any("DICTIONARY" in encoding for encoding in chunk.encodings):
        return 0
    file.seek(chunk.dictionary_page_offset or chunk.data_page_offset)
    header = _DICTIONARY_HEADER.match(file.read(32))
    varint = header[1] if header else b""
    entries = sum((byte & 0x7F) << 7 * place for place, byte in enumerate(varint)) // 2
    return int(max(0, chunk.num_values - entries) * chunk.total_uncompressed_size)


def _rows_per_batch(rows: int, size: int) -> int:
    """Return how many of these rows fill about four blocks."""
    return max(1, min(_MAX_BATCH_ROWS, rows * 4 * BLOCK_BYTES // max(size, 1)))


def _rows_that_fit(batch: pa.RecordBatch) -> int:
    return max(1, _MAX_REPEATED_BYTES // max(1, sum(map(_longest_entry, batch.columns))))


def _longest_entry(array: pa.Array) -> int:
    """Return the size of the longest text that an encoding may repeat: a dictionary, a run or a view."""
    if isinstance(array, pa.DictionaryArray | pa.RunEndEncodedArray):
        values = array.dictionary if isinstance(array, pa.DictionaryArray) else array.values
        if values.type in _TEXT_TYPES - _VIEW_TYPES:
            return pc.max(pc.binary_length(values)).as_py() or 0
        return _longest_entry(values)
    if array.type in _VIEW_TYPES and len(array):  # A view has 16 bytes, of which the first four are its size.
        sizes = np.frombuffer(array.buffers()[1], np.int32)[4 * array.offset :: 4]
        return int(sizes[: len(array)].max())
    if isinstance(array, pa.StructArray):
        return sum(map(_longest_entry, array.flatten()))
    return _longest_entry(array.values) if hasattr(array, "values") else 0


def _slices(stored: Iterable[pa.RecordBatch], columns: list[str]) -> Iterator[pa.RecordBatch]:
    for whole in stored:
        batch = whole.select(columns)
        step = _rows_per_batch(len(batch), batch.nbytes)
        yield from (batch.slice(start, step) for start in range(0, len(batch), step))


def _without_encodings(batch: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
    """Decode the columns, a few rows at a time, so that their real size counts."""
    step = _rows_that_fit(batch)
    for start in range(0, len(batch), step):
        yield pa.RecordBatch.from_arrays(
            list(map(_decoded, batch.slice(start, step).columns)), batch.schema.names
        )


def _decoded(column: pa.Array) -> pa.Array:
    """Give a column its plain type. Arrow can't pick rows from views, so those are cast first."""
    if isinstance(column, pa.ExtensionArray) and column.type.storage_type in _TEXT_TYPES:
        return _decoded(column.storage)
    if isinstance(column, pa.DictionaryArray):
        return _decoded(column.dictionary).take(column.indices)
    if isinstance(column, pa.RunEndEncodedArray):
        rows = np.arange(column.offset, column.offset + len(column))
        return _decoded(column.values).take(
            to_arrow(np.searchsorted(to_numpy(column.run_ends), rows, "right"))
        )
    if column.type in _VIEW_TYPES or pa.types.is_fixed_size_binary(column.type):
        return column.cast(pa.large_string() if column.type == pa.string_view() else pa.large_binary())
    return column


def _rows(
    stored: Iterable[pa.RecordBatch], fields: tuple[str, ...], size: int, settings: ReadSettings
) -> Rows:
    first, unpacked = 1, 0
    for batch in chain.from_iterable(map(_without_encodings, stored)):
        unpacked += batch.nbytes  # A dictionary can stand for far more than its size.
        check_expansion(unpacked, size)
        texts = plain_texts(batch, first, settings)
        yield from [texts] if texts else _python_rows(batch, first, settings)
        yield BlockEnd(fields)
        first += len(batch)


def _python_rows(batch: pa.RecordBatch, first: int, settings: ReadSettings) -> list[Parsed | BadRow]:
    """Convert a batch to dictionaries. If some text is not UTF-8, go row by row to find it."""
    names, _ = fields_to_read(batch.schema.names, settings)
    types = {field.name: str(field.type) for field in batch.schema}  # The spelling shows nested types too.
    try:
        rows = batch.to_pylist(maps_as_pydicts="lossy" if "map<" in "".join(types.values()) else None)
        for name, row in product(names, rows):
            if isinstance(value := row[name], bytes):
                row[name] = decoded_page(value, settings.encoding) if settings.html else value.decode()
        for name, row in product([name for name in types if "binary" in types[name]], rows):
            row[name] = _with_texts(row[name])
    except UnicodeDecodeError as error:
        if len(batch) == 1:
            return [BadRow(first, f"not UTF-8 (byte 0x{error.object[error.start]:02X}). Fix the row.")]
        return [
            _python_rows(batch.slice(index, 1), first + index, settings)[0] for index in range(len(batch))
        ]
    return [Parsed(line, row, null_filled=True) for line, row in enumerate(rows, first)]


def _with_texts(value: Any) -> Any:
    """Decode the bytes in a value that are UTF-8. Others, such as a picture, are for the chat to refuse."""
    if isinstance(value, bytes):
        with suppress(UnicodeDecodeError):
            return value.decode()
    if isinstance(value, dict):
        return {_with_texts(key): _with_texts(item) for key, item in value.items()}
    return list(map(_with_texts, value)) if isinstance(value, list) else value
