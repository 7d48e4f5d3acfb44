"""The fast way through JSON Lines: Arrow parses a block whose rows all look like its first few.

Anything unusual returns None, and the block is then read row by row. So this path never decides what an
odd row means, and it never infers a schema, which deep or sparse rows could make enormous.
"""

from itertools import pairwise

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.json

from corpusmill.core.arrays import texts_from
from corpusmill.sources.columnar import plain_texts
from corpusmill.sources.fields import fields_to_read
from corpusmill.sources.options import ReadOptions
from corpusmill.sources.rows import Texts

_LEAST_BYTES = 1 << 14  # below this, starting Arrow costs more than it saves
_SAMPLE_ROWS = 8
_MAX_DEPTH = 8
_MAX_FIELDS = 256
_SCALARS = {bool: pa.bool_(), int: pa.float64(), float: pa.float64()}


def uniform_texts(block: bytes, first_line: int, options: ReadOptions) -> Texts | None:
    """`block` is whole lines, each with its newline."""
    if len(block) < _LEAST_BYTES or options.columns or options.where or options.html:
        return None
    data = np.frombuffer(block, np.uint8)
    ends = np.flatnonzero(data == ord("\n"))
    starts = np.concatenate([[0], ends[:-1] + 1])
    # Each line must start with `{` and end with `}`, so Arrow can't join two lines into a row.
    if (data[starts] != ord("{")).any() or (data[ends - 1] != ord("}")).any():
        return None
    try:
        sample = [orjson.loads(block[start:end]) for start, end in pairwise([0, *ends[:_SAMPLE_ROWS]])]
        schema = pa.schema(_type_of(sample, 0))
        names, chat_like = fields_to_read(tuple(schema.names), options)
        if chat_like or not names:
            return None
        texts_from(data, np.array([0, len(data)])).validate(full=True)
        table = pyarrow.json.read_json(
            pa.BufferReader(block),
            pyarrow.json.ReadOptions(use_threads=False, block_size=len(block) + 1),
            pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="error"),
        )
    except (ValueError, pa.ArrowException):
        return None
    # To Arrow a missing field is a null one, but only the first is a bad row.
    if len(table) != len(ends) or table[names[0]].null_count:
        return None
    return plain_texts(table.combine_chunks().to_batches()[0], first_line, options)


def _type_of(values: list[object], depth: int) -> pa.DataType:
    """The type that some values of one field suggest."""
    objects = [value for value in values if isinstance(value, dict)]
    lists = [value for value in values if isinstance(value, list)]
    keys = dict.fromkeys(key for fields in objects for key in fields)
    if depth > _MAX_DEPTH or len(keys) > _MAX_FIELDS:
        raise ValueError("too irregular for a schema")
    if objects:
        return pa.struct([(key, _type_of([row.get(key) for row in objects], depth + 1)) for key in keys])
    if lists:
        return pa.list_(_type_of([item for items in lists for item in items], depth + 1))
    return next((_SCALARS[type(value)] for value in values if type(value) in _SCALARS), pa.large_string())
