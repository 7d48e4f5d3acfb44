"""Chat data as the rows that TRL's trainers take."""

import tempfile
from collections.abc import Iterator, Mapping
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import orjson
import pyarrow as pa

from corpusmill.chat.chat import Message, answer_indices, as_json
from corpusmill.chat.forms import Conversation, stored_conversations
from corpusmill.core.arrays import Ids, Ragged, as_text_array, offsets_of, to_arrow
from corpusmill.core.errors import CorpusmillError
from corpusmill.sft import store
from corpusmill.sft.store import IGNORED

_ROWS_A_BATCH = 1024
_TOKENS_A_BATCH = 1 << 22
# As structs, each message would gain the keys of all the others as nulls, and templates print those.
_MESSAGES = pa.list_(pa.json_())
_COLUMNS: dict[str, dict[str, pa.DataType]] = {
    "sft": {"messages": _MESSAGES},
    "dpo": {"prompt": _MESSAGES, "chosen": _MESSAGES, "rejected": _MESSAGES},
    "kto": {"prompt": _MESSAGES, "completion": _MESSAGES, "label": pa.bool_()},
}
_OPTIONAL = {"tools": pa.string(), "chat_template_kwargs": pa.json_()}


def export_rows(
    folder: Path, split: str, *, packed: bool = False, messages: bool = False
) -> pa.RecordBatchReader:
    """Token rows for an `sft` set, unless `messages` asks for its chats. Other sets give chats."""
    data = store.open_split(folder, split, any_kind=True)
    if packed and (messages or data.kind != "sft"):
        other = "--messages" if messages else f"a {data.kind} set, whose trainer takes only chats"
        raise CorpusmillError(f"--packed gives rows of tokens, so it does not go with {other}. Leave it out.")
    if data.kind == "sft" and not messages:
        names = ["input_ids", "labels", *(["seq_lengths"] if packed else [])]
        schema = pa.schema(dict.fromkeys(names, pa.list_(pa.int32())))
        return pa.RecordBatchReader.from_batches(schema, _token_batches(data, packed, schema))
    optional = {name: _OPTIONAL[name] for name in _optional_columns(folder, data.manifest)}
    schema = pa.schema(_COLUMNS[data.kind] | optional)
    return pa.RecordBatchReader.from_batches(schema, _chat_batches(folder, data, schema))


def describe(folder: Path, *, packed: bool = False, messages: bool = False) -> str:
    """For the dataset's card: what takes these rows."""
    kind = store.read_manifest(folder).get("kind", "sft")
    if kind != "sft":
        return (
            f"Conversational rows for TRL's `{kind.upper()}Trainer`, which applies the model's chat template."
        )
    if messages:
        return (
            "The cleaned chats. An answer with `weight: 0` is no target, though TRL does not read that field."
        )
    lengths = " `seq_lengths` keeps the examples of a row apart." if packed else ""
    return f"Token rows for TRL's `SFTTrainer`, with `max_length=None` and no other flag.{lengths}"


def _token_batches(data: store.Split, packed: bool, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
    rows = data.packed if packed else Ragged(np.arange(len(data)), np.arange(len(data) + 1))
    ends = offsets_of(data.tokens.lengths[rows.ids])[rows.offsets]
    cuts = np.unique([*np.searchsorted(ends, range(0, ends[-1], _TOKENS_A_BATCH)), len(rows)])
    for start, stop in pairwise(cuts.tolist()):
        some = rows.rows(start, stop)
        tokens, mask = data.tokens.take(some.ids), data.mask.take(some.ids)
        ids, bounds = tokens.ids.astype(np.int32), tokens.offsets[some.offsets]
        columns = [(bounds, ids), (bounds, np.where(mask.ids, ids, IGNORED)), (some.offsets, tokens.lengths)]
        lists = [
            pa.ListArray.from_arrays(*(to_arrow(part.astype(np.int32)) for part in both)) for both in columns
        ]
        yield pa.RecordBatch.from_arrays(lists[: len(schema)], schema=schema)


def _optional_columns(folder: Path, manifest: Mapping[str, Any]) -> list[str]:
    has_tools, has_args = False, bool(manifest.get("template_args"))
    for chats in store.stored_chats(folder):
        for record in map(orjson.loads, chats["chat"].drop_null().to_pylist()):
            has_tools, has_args = has_tools or "tools" in record, has_args or "template_args" in record
    return [name for name, is_used in zip(_OPTIONAL, (has_tools, has_args), strict=True) if is_used]


def _chat_batches(folder: Path, data: store.Split, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
    """The stored chats are in their sources' order, so their rows wait in a file to be shuffled."""
    together = 2 if data.kind == "dpo" else 1
    numbers, labels = data.chat_numbers()[::together] // together, data.labels
    with tempfile.TemporaryFile() as file:
        sizes = []
        for chats in store.stored_chats(folder):
            found = list(stored_conversations(chats, data.manifest))
            for first in range(0, len(found), together):
                sizes.append(
                    file.write(orjson.dumps(_row(data.kind, found[first : first + together])) + b"\n")
                )
        bounds: Ids = offsets_of(sizes)
        for start in range(0, len(numbers), _ROWS_A_BATCH):
            some = numbers[start : start + _ROWS_A_BATCH]
            lines = store.read_ranges(file, bounds[some], bounds[some + 1] - bounds[some]).tobytes()
            rows = [orjson.loads(line) for line in lines.splitlines()]
            if labels is not None:
                rows = [row | {"label": bool(labels[start + index])} for index, row in enumerate(rows)]
            columns = [_column([row[field.name] for row in rows], field.type) for field in schema]
            yield pa.RecordBatch.from_arrays(columns, schema=schema)


def _row(kind: str, sides: list[tuple[Conversation, list[bool]]]) -> dict[str, Any]:
    """With each message, the tools and the arguments as JSON."""
    chat, targets = sides[0]
    lists: dict[str, list[Message]] = {}
    if kind == "sft":
        unweighted = {
            place for place, on in zip(answer_indices(chat.messages), targets, strict=True) if not on
        }
        lists["messages"] = [m | {"weight": 0} if n in unweighted else m for n, m in enumerate(chat.messages)]
    else:
        for name, (side, targets) in zip(list(_COLUMNS[kind])[1:], sides, strict=False):
            start = answer_indices(side.messages)[targets.index(True)]
            lists |= {"prompt": lists.get("prompt", side.messages[:start]), name: side.messages[start:]}
    written = {name: [as_json(message) for message in messages] for name, messages in lists.items()}
    return written | {"tools": chat.tools and as_json(chat.tools), "chat_template_kwargs": as_json(chat.args)}


def _column(values: list[Any], kind: pa.DataType) -> pa.Array:
    if kind == _MESSAGES:
        flat = _column([text for texts in values for text in texts], pa.json_())
        return pa.ListArray.from_arrays(to_arrow(offsets_of([len(v) for v in values]).astype(np.int32)), flat)
    if kind == pa.json_():
        return as_text_array(values).cast(pa.string()).cast(kind)
    return pa.array(values, kind)
