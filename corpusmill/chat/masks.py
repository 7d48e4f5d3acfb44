"""Make the loss masks of a chat set: 1 on each token that the model is trained to write, and 0 elsewhere.

For a table of chats, `_examples_of` takes four steps:

1. cleaning.py decides which answers are targets.
2. encoder.py renders and encodes the chats, and finds where each of those answers starts and stops.
3. `_reasons` finds the chats to drop. With `drop_turns`, the long ones are shortened and start again.
4. `_masked` applies the setting `loss`, and turns the answers' spans into the mask.

    <|im_start|>user Hi <|im_end|> <|im_start|>assistant Hello <|im_end|>
    0           0    0  0          0           0         1     1

An answer's end marker is a target, or the model would never stop. The mask is stored unshifted.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from corpusmill.bpe.gigatoken import return_free_memory
from corpusmill.chat import cleaning
from corpusmill.chat.chat import (
    Chat,
    UnusableChat,
    answer_indices,
    chats_matching,
    chats_of,
    prompts_of,
    table_of,
    turn_offsets,
)
from corpusmill.chat.encoder import ChatEncoder, EncodedChats
from corpusmill.core.arrays import (
    Flags,
    Ids,
    Ragged,
    digests,
    offsets_of,
    row_hashes,
    row_sums,
    text_buffers,
    text_hashes,
    to_arrow,
    to_flags,
)
from corpusmill.core.documents import CHAT, Tally
from corpusmill.core.origins import MIXED_FROM
from corpusmill.core.snapshots import Piece
from corpusmill.settings.artifacts import ChatSetSettings
from corpusmill.sft import store
from corpusmill.tokens.tokenizer import count_unknown

LOST_TO_BLOCK = ("too_long", "no_target_in_block")

_CHATS_AT_ONCE, _BYTES_AT_ONCE = 2048, 2 << 20  # the work holds ten to twenty times their text


class Drop(NamedTuple):
    """A chat or a pair that gives no example."""

    row: int  # of its document, in the piece
    reason: str
    tokens: int | None = None  # if it is lost to the block


@dataclass(frozen=True)
class Examples:
    """The examples that one table of documents gives a chat set."""

    tokens: Ragged
    mask: Ids  # beside `tokens.ids`: 1 on targets
    targets: Ids  # for each example, how many
    hashes: NDArray[np.uint64]  # for each example, of its ids
    split_keys: NDArray[np.uint64]  # and of the text that decides its split, which no tokenizer changes
    labels: Flags  # in a KTO set
    origins: pa.Table  # `file` and `line`, and a mix's `source`
    document_rows: Ids  # for each example, its row in the piece
    drops: list[Drop]
    drop_origins: pa.Table
    uncut_lengths: Ids  # as `store.read_lengths` describes them
    chats: bytes  # a part of the stored chats
    end_ids: list[int]  # the markers that ended an answer
    truncated: int
    unknown: int
    tally: Tally


@dataclass(frozen=True)
class ValidationKeys:
    """The hashes that no example of a train split may have."""

    prompts: NDArray[np.uint64]  # of its document, as the source has it
    hashes: NDArray[np.uint64]
    split_keys: NDArray[np.uint64]

    @classmethod
    def of(cls, validation: list[Examples], prompts: NDArray[np.uint64]) -> "ValidationKeys":
        hashes = np.concatenate([prompts[:0], *(examples.hashes for examples in validation)])
        split_keys = np.concatenate([prompts[:0], *(examples.split_keys for examples in validation)])
        return cls(prompts, hashes, split_keys)


def make_examples(
    piece: Piece, *, encoder: ChatEncoder, settings: ChatSetSettings, avoided: ValidationKeys | None = None
) -> list[Examples]:
    """Turn one piece of a snapshot into ids and loss masks."""
    documents = piece.read(["turns", CHAT, "file", "line", MIXED_FROM])
    if documents["turns"].null_count:  # such a document may be a chat that is already rendered
        documents = documents.append_column("text", piece.texts())
    size = len(text_buffers(documents["turns"].combine_chunks().flatten().field("content"))[0])
    made, step = [], min(_CHATS_AT_ONCE, 1 + len(documents) * _BYTES_AT_ONCE // (1 + size))
    for first in range(0, len(documents), step):
        table = documents.slice(first, step)
        copies = _rows_with_prompts(table, avoided.prompts) if avoided else []
        examples = _examples_of(table, first, copies, encoder, settings)
        if avoided:  # Chats that differ can become equal once they are cut. That is rare, so start again.
            same = np.isin(examples.hashes, avoided.hashes) | np.isin(examples.split_keys, avoided.split_keys)
            if same.any():
                copies += (examples.document_rows[same] - first).tolist()
                examples = _examples_of(table, first, copies, encoder, settings)
        made.append(examples)
    if encoder.holds_gil:  # Each process would otherwise keep the most that it ever needed.
        del documents, table
        return_free_memory()
    return made


def _rows_with_prompts(documents: pa.Table, hashes: NDArray[np.uint64]) -> list[int]:
    prompts = prompts_of(documents["turns"])
    chats = np.flatnonzero(to_flags(prompts.is_valid()))
    return list(chats[np.isin(text_hashes(prompts.drop_null()), hashes)].tolist())


class _Kept(NamedTuple):
    """Chats that become examples."""

    rows: Ids  # among the candidates
    chats: pa.Table  # with the column `form`
    tokens: Ragged
    mask: Ragged


def _examples_of(
    documents: pa.Table, first: int, copies: list[int], encoder: ChatEncoder, settings: ChatSetSettings
) -> Examples:
    """Make the examples of a table that starts at the row `first` of its piece, but for the rows `copies`."""
    tally, group = Tally(read=len(documents)), store.group_size(settings.kind)
    chats, document_rows, labels, refused = _candidates(documents, copies, settings, tally)
    chats, unusable, counts = cleaning.choose_targets(chats)
    tally.noted.update(counts)
    encoded = encoder.encode(chats)
    rows: Ids = np.arange(len(chats))
    lengths, turn_counts = _uncut_lengths(chats, encoded, settings), _turn_counts(chats)
    lost = _reasons(chats, encoded, unusable, settings)
    reasons, parts = dict(lost), [_masked(chats, rows, encoded, lost, settings, tally)]
    end_ids = set(encoded.tokens.ids[encoded.stops - 1].tolist())
    # A template may write a chat's last turn at more length than others, so one cut may not be enough.
    while settings.too_long == "drop_turns" and (shorter := _shortened(chats, encoded, lost, settings)):
        chats, unusable, _ = cleaning.choose_targets(table_of(list(shorter.values())))
        encoded, rows = encoder.encode(chats), rows[list(shorter)]
        lost = _reasons(chats, encoded, unusable, settings)
        parts.append(_masked(chats, rows, encoded, lost, settings, tally))
        end_ids.update(encoded.tokens.ids[encoded.stops - 1].tolist())
        for row in parts[-1].rows.tolist():
            del reasons[row]
    rows, chats, tokens, mask = _in_order(parts)

    drops = [Drop(first + row, reason) for row, reason in refused.items()]
    lengths, is_measured = lengths.reshape(-1, group, 2).max(axis=1), np.ones(len(labels) // group, np.bool_)
    for row in (row for row in reasons if row % group == 0):  # a pair counts once
        is_measured[row // group] = is_long = reasons[row] in LOST_TO_BLOCK
        length = int(lengths[row // group, 0]) if is_long else None
        drops.append(Drop(first + int(document_rows[row]), reasons[row], length))
    drops.sort(key=lambda drop: drop[:2])
    turns, origins = chats["turns"].combine_chunks(), documents.select(["file", "line", MIXED_FROM])
    tally.kept = len(rows) // group
    tally.dropped.update(drop.reason for drop in drops)
    tally.note("marker_like_text", len(chats_matching(turns, encoder.markers.typed_pattern)))
    tally.note("late_turns_dropped", (turn_counts[rows] - _turn_counts(chats)).sum())
    return Examples(
        tokens=tokens,
        mask=mask.ids,
        targets=row_sums(mask.ids, mask.offsets),
        hashes=row_hashes(tokens.ids, tokens.offsets),
        split_keys=text_hashes(prompts_of(turns)) if settings.split_by == "prompt" else _chat_hashes(turns),
        labels=labels[rows],
        origins=origins.take(to_arrow(document_rows[rows])),
        document_rows=first + document_rows[rows],
        drops=drops,
        drop_origins=origins.take(to_arrow(np.array([drop.row - first for drop in drops], np.int64))),
        uncut_lengths=lengths[is_measured],
        chats=store.chats_part(chats),
        end_ids=sorted(end_ids),
        truncated=int((lengths[rows // group, 0] > settings.block_size + 1).sum()),
        unknown=count_unknown(encoder.markers.tokenizer, tokens.ids),
        tally=tally,
    )


def _target_spans(encoded: EncodedChats, settings: ChatSetSettings) -> tuple[Ids, Ids, Ids]:
    """Return where the runs of targets start and stop among all the ids, and the chat that has each."""
    offsets, starts, stops, owners = encoded.tokens.offsets, encoded.starts, encoded.stops, encoded.owners
    if settings.loss == "all":
        starts, stops, owners = offsets[:-1], offsets[1:], np.arange(len(encoded.tokens))
    elif settings.loss == "last_turn":
        is_last = np.diff(owners, append=-1) != 0
        starts, stops, owners = starts[is_last], stops[is_last], owners[is_last]
    return np.maximum(starts, offsets[owners] + 1), stops, owners  # Nothing predicts a first token.


def _masked(
    chats: pa.Table,
    rows: Ids,
    encoded: EncodedChats,
    lost: dict[int, str],
    settings: ChatSetSettings,
    tally: Tally,
) -> _Kept:
    """Give the chats that are not lost their masks, and cut them at the end of the block."""
    rendered, tokens = encoded.rendered, encoded.tokens
    starts, stops, _ = _target_spans(encoded, settings)
    keep = ~np.isin(rendered.rows, list(lost))
    firsts, lengths = tokens.offsets[:-1][keep], np.minimum(tokens.lengths[keep], settings.block_size + 1)
    in_block, offsets = _fill_spans(len(tokens.ids), firsts, firsts + lengths), offsets_of(lengths)
    mask = _fill_spans(len(tokens.ids), starts, stops)[in_block].view(np.uint8)
    tally.noted.update(note for row in rendered.notes.keys() - lost for note in rendered.notes[row])
    chats = chats.take(to_arrow(rendered.rows[keep])) if lost else chats
    chats = chats.append_column("form", to_arrow(rendered.forms[keep]))
    return _Kept(
        rows[rendered.rows[keep]], chats, Ragged(tokens.ids[in_block], offsets), Ragged(mask, offsets)
    )


def _in_order(parts: list[_Kept]) -> _Kept:
    """Put the shortened chats back among the whole ones."""
    if len(parts) == 1:
        return parts[0]
    rows, chats, tokens, masks = zip(*parts, strict=True)
    order = np.argsort(np.concatenate(rows))
    return _Kept(
        np.concatenate(rows)[order],
        pa.concat_tables(chats).take(to_arrow(order)),
        Ragged.concatenate(tokens).take(order),
        Ragged.concatenate(masks).take(order),
    )


def _fill_spans(size: int, starts: Ids, stops: Ids) -> Flags:
    """Mark the spans, which are in order and don't overlap: (4, [1], [3]) -> [0, 1, 1, 0]"""
    bounds = np.concatenate([[0], np.column_stack([starts, stops]).ravel(), [size]])
    return np.repeat(np.arange(len(bounds) - 1) % 2 == 1, np.diff(bounds))


def _candidates(
    documents: pa.Table, copies: list[int], settings: ChatSetSettings, tally: Tally
) -> tuple[pa.Table, Ids, Flags, dict[int, str]]:
    """Return a chat for each possible example, its document's row and its label, and why others have none."""
    table, reasons = cleaning.chats_in(documents)
    if settings.kind == "sft":
        reasons |= dict.fromkeys(cleaning.rows_marked_bad(table), "rejected_answer")
    reasons |= dict.fromkeys(copies, "copy_of_validation")
    rows = np.delete(np.arange(len(table)), list(reasons))
    table = table.take(to_arrow(rows)) if reasons else table
    if settings.kind == "sft" and not settings.default_system:
        return table, rows, np.ones(len(rows), np.bool_), reasons
    sides_of = {"dpo": cleaning.preference_pair, "kto": cleaning.labelled_examples}.get(settings.kind)
    chats: list[Chat] = []
    document_rows = []
    for row, chat in zip(rows.tolist(), chats_of(table), strict=True):
        try:
            sides = sides_of(chat) if sides_of else [chat]
        except UnusableChat as unusable:
            reasons[row] = unusable.reason
            continue
        if settings.kind == "kto" and len(sides) == 2:  # there a pair counts as two rows
            tally.read += 1
            tally.note("pairs_taken_apart")
        chats += sides
        document_rows += [row] * len(sides)
    if prompt := settings.default_system:
        chats = [cleaning.with_default_system(chat, prompt) for chat in chats]
    labels = np.array([chat.pop("label", True) for chat in chats], np.bool_)
    return table_of(chats), np.array(document_rows, np.int64), labels, reasons


def _uncut_lengths(chats: pa.Table, encoded: EncodedChats, settings: ChatSetSettings) -> Ids:
    """Return a row for each chat: its tokens, and the fewest with which `too_long` keeps it."""
    least, offsets = encoded.tokens.lengths, encoded.tokens.offsets
    if settings.too_long == "drop_turns":
        # What the template writes after a chat's last answer, such as a line break, also follows a cut.
        turns, tails = chats["turns"].combine_chunks(), least.copy()
        np.minimum.at(tails, encoded.owners, offsets[encoded.owners + 1] - encoded.stops)
        tails *= to_flags(turns.flatten().field("train"))[turn_offsets(turns)[encoded.rendered.rows + 1] - 1]
        np.minimum.at(least, encoded.owners, encoded.stops - (offsets[:-1] - tails)[encoded.owners])
    elif settings.too_long == "truncate":
        starts, _, owners = _target_spans(encoded, settings)
        np.minimum.at(least, owners, starts + 1 - offsets[owners])
    lengths = np.zeros((len(chats), 2), np.int64)
    lengths[encoded.rendered.rows] = np.column_stack([encoded.tokens.lengths, least])
    return lengths


def _reasons(
    chats: pa.Table, encoded: EncodedChats, unusable: dict[int, str], settings: ChatSetSettings
) -> dict[int, str]:
    """Give one reason for each of the encoded chats that is no example as it stands."""
    rendered, tokens = encoded.rendered, encoded.tokens
    whole, least = _uncut_lengths(chats, encoded, settings).T
    needed, reason = (least, "no_target_in_block") if settings.too_long == "truncate" else (whole, "too_long")
    reasons = dict.fromkeys(np.flatnonzero(needed > settings.block_size + 1).tolist(), reason)
    reasons |= rendered.failures | unusable
    if settings.kind == "dpo":
        # Rows 2i and 2i + 1 are a pair. Its answers may turn out to differ only in what the template trims.
        hashes = dict(zip(rendered.rows.tolist(), digests(tokens.ids, tokens.offsets), strict=True))
        for first in range(0, len(whole), 2):
            found = reasons.get(first) or reasons.get(first + 1)
            if found or hashes[first] == hashes[first + 1]:
                reasons[first] = reasons[first + 1] = found or "equal_answers"
    return reasons


def _shortened(
    chats: pa.Table, encoded: EncodedChats, lost: dict[int, str], settings: ChatSetSettings
) -> dict[int, Chat]:
    """Cut each chat that is too long after the last of its answers that fits, if it has one."""
    fits = encoded.stops - encoded.tokens.offsets[encoded.owners] <= settings.block_size + 1
    fitting = np.bincount(encoded.rendered.rows[encoded.owners[fits]], minlength=len(chats))
    rows = [row for row, reason in lost.items() if reason == "too_long" and fitting[row]]
    shorter = {}
    for row, chat in zip(rows, chats_of(chats.take(to_arrow(np.array(rows, np.int64)))), strict=True):
        answers = enumerate(answer_indices(chat["turns"][:-1]), 1)
        if counts := [count for count, index in answers if chat["turns"][index]["train"]][: fitting[row]]:
            shorter[row] = cleaning.through_answer(chat, counts[-1])
    return shorter


def _turn_counts(chats: pa.Table) -> Ids:
    return np.diff(turn_offsets(chats["turns"].combine_chunks()))


def _chat_hashes(chats: pa.Array) -> NDArray[np.uint64]:
    data, offsets = text_buffers(chats.flatten().field("content"))
    return row_hashes(data, offsets[turn_offsets(chats)])
