"""Make the loss masks of a chat set: 1 on each token that the model is trained to write, and 0 elsewhere.

For a table of chats, `_examples_of` takes four steps:

1. cleaning.py decides which answers are targets.
2. encoder.py renders and encodes the chats, and finds where each of those answers starts and stops.
3. `_target_spans` applies the setting `loss`, and cuts the spans at the end of the block.
4. `_fill_spans` turns the spans into the mask.

    <|im_start|>user Hi <|im_end|> <|im_start|>assistant Hello <|im_end|>
    0           0    0  0          0           0         1     1

An answer's end marker is a target, or the model would never stop. The mask is stored unshifted.
"""

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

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

_CHATS_AT_ONCE = 2048  # the work holds about ten times their text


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
    document_rows: Ids  # for each example, its row in the table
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


def make_examples(
    piece: Piece, *, encoder: ChatEncoder, settings: ChatSetSettings, avoided: ValidationKeys | None = None
) -> list[Examples]:
    """Turn one piece of a snapshot into ids and loss masks."""
    documents = piece.read(["turns", CHAT, "file", "line", MIXED_FROM])
    if documents["turns"].null_count:  # such a document may be a chat that is already rendered
        documents = documents.append_column("text", piece.texts())
    tables = (documents.slice(first, _CHATS_AT_ONCE) for first in range(0, len(documents), _CHATS_AT_ONCE))
    if avoided is None:
        return [_examples_of(table, encoder, settings) for table in tables]
    return [_examples_apart(table, encoder, settings, avoided) for table in tables]


def _examples_apart(
    documents: pa.Table, encoder: ChatEncoder, settings: ChatSetSettings, avoided: ValidationKeys
) -> Examples:
    """Make the examples of the documents that share neither a prompt nor their ids with a validation chat."""
    prompts, rows = prompts_of(documents["turns"]), np.arange(len(documents))
    chats = rows[to_flags(prompts.is_valid())]
    rows = np.delete(rows, chats[np.isin(text_hashes(prompts.drop_null()), avoided.prompts)])
    examples = _examples_of(
        documents.take(to_arrow(rows)) if len(rows) < len(documents) else documents, encoder, settings
    )
    # Chats that differ can become equal once they are cut or normalized. That is rare, so start again.
    are_copies = np.isin(examples.hashes, avoided.hashes) | np.isin(examples.split_keys, avoided.split_keys)
    if are_copies.any():
        rows = np.delete(rows, examples.document_rows[are_copies])
        examples = _examples_of(documents.take(to_arrow(rows)), encoder, settings)
    examples.tally.read += len(documents) - len(rows)
    examples.tally.drop("copy_of_validation", len(documents) - len(rows))
    return examples


def _examples_of(documents: pa.Table, encoder: ChatEncoder, settings: ChatSetSettings) -> Examples:
    tally, max_tokens = Tally(read=len(documents)), settings.block_size + 1
    chats, document_rows, labels = _candidates(documents, settings, tally)
    chats, unusable, counts = cleaning.choose_targets(chats)
    tally.noted.update(counts)
    encoded, lost_turns = encoder.encode(chats), np.zeros(len(chats), np.bool_)
    if settings.too_long == "drop_turns" and (encoded.tokens.lengths > max_tokens).any():
        chats, lost_turns = _without_late_turns(chats, encoded, encoder, max_tokens, tally)
        if lost_turns.any():
            cut_rows = np.flatnonzero(lost_turns)
            cut = chats.take(to_arrow(cut_rows))
            _, reasons, _ = cleaning.choose_targets(cut)
            unusable = {int(cut_rows[index]): reason for index, reason in reasons.items()} | unusable
            encoded = _with_replaced(encoded, cut_rows, encoder.encode(cut))
    starts, stops, targets = _target_spans(encoded, settings)
    mask = _fill_spans(len(encoded.tokens.ids), starts, stops)

    keep = _choose_kept(encoded, targets, unusable, settings, tally)
    tokens, rows = encoded.tokens, encoded.rendered.rows[keep]
    chats = chats.take(to_arrow(rows)) if len(rows) < len(chats) else chats
    turns = chats["turns"].combine_chunks()
    tally.note("marker_like_text", len(chats_matching(turns, encoder.markers.typed_pattern)))
    firsts, lengths = tokens.offsets[:-1][keep], np.minimum(tokens.lengths[keep], max_tokens)
    in_block = _fill_spans(len(tokens.ids), firsts, firsts + lengths)
    kept = Ragged(tokens.ids[in_block], offsets_of(lengths))
    return Examples(
        tokens=kept,
        mask=mask[in_block].view(np.uint8),
        targets=targets[keep],
        hashes=row_hashes(kept.ids, kept.offsets),
        split_keys=text_hashes(prompts_of(turns)) if settings.split_by == "prompt" else _chat_hashes(turns),
        labels=labels[rows],
        origins=documents.select(["file", "line", MIXED_FROM]).take(to_arrow(document_rows[rows])),
        document_rows=document_rows[rows],
        chats=store.chats_part(chats, encoded.rendered.forms[keep]),
        end_ids=np.unique(tokens.ids[encoded.stops - 1]).tolist(),
        truncated=int((tokens.lengths[keep] > max_tokens).sum() + lost_turns[rows].sum()),
        unknown=count_unknown(encoder.markers.tokenizer, kept.ids),
        tally=tally,
    )


def _target_spans(encoded: EncodedChats, settings: ChatSetSettings) -> tuple[Ids, Ids, Ids]:
    """Return where the runs of targets start and stop among all the ids, and each chat's count of targets."""
    offsets, starts, stops, owners = encoded.tokens.offsets, encoded.starts, encoded.stops, encoded.owners
    if settings.loss == "all":
        starts, stops, owners = offsets[:-1], offsets[1:], np.arange(len(encoded.tokens))
    elif settings.loss == "last_turn":
        is_last = np.diff(owners, append=-1) != 0
        starts, stops, owners = starts[is_last], stops[is_last], owners[is_last]
    # Nothing predicts an example's first token, and nothing is left past the block.
    starts = np.maximum(starts, offsets[owners] + 1)
    stops = np.maximum(starts, np.minimum(stops, offsets[owners] + settings.block_size + 1))
    targets = np.zeros(len(encoded.tokens), np.int64)
    np.add.at(targets, owners, stops - starts)
    return starts, stops, targets


def _fill_spans(size: int, starts: Ids, stops: Ids) -> Flags:
    """Mark the spans, which are in order and don't overlap: (4, [1], [3]) -> [0, 1, 1, 0]"""
    bounds = np.concatenate([[0], np.column_stack([starts, stops]).ravel(), [size]])
    return np.repeat(np.arange(len(bounds) - 1) % 2 == 1, np.diff(bounds))


def _candidates(documents: pa.Table, settings: ChatSetSettings, tally: Tally) -> tuple[pa.Table, Ids, Flags]:
    """Return a chat for each possible example, with the row of its document and its label."""
    table, reasons = cleaning.chats_in(documents)
    if settings.kind == "sft":
        reasons |= dict.fromkeys(cleaning.rows_marked_bad(table), "rejected_answer")
    tally.dropped.update(reasons.values())
    rows = np.delete(np.arange(len(table)), list(reasons))
    table = table.take(to_arrow(rows)) if reasons else table
    if settings.kind == "sft" and not settings.default_system:
        return table, rows, np.ones(len(rows), np.bool_)
    sides_of = {"dpo": cleaning.preference_pair, "kto": cleaning.labelled_examples}.get(settings.kind)
    chats: list[Chat] = []
    document_rows = []
    for row, chat in zip(rows.tolist(), chats_of(table), strict=True):
        try:
            sides = sides_of(chat) if sides_of else [chat]
        except UnusableChat as unusable:
            tally.drop(unusable.reason)
            continue
        if settings.kind == "kto" and len(sides) == 2:  # there a pair counts as two rows
            tally.read += 1
            tally.note("pairs_taken_apart")
        chats += sides
        document_rows += [row] * len(sides)
    if prompt := settings.default_system:
        chats = [cleaning.with_default_system(chat, prompt) for chat in chats]
    labels = np.array([chat.pop("label", True) for chat in chats], np.bool_)
    return table_of(chats), np.array(document_rows, np.int64), labels


def _without_late_turns(
    table: pa.Table, encoded: EncodedChats, encoder: ChatEncoder, max_tokens: int, tally: Tally
) -> tuple[pa.Table, Flags]:
    """Cut each long chat after the last answer with which it fits, and tell which chats were cut.

    A template may write a chat's last turn at more length than others, so each cut is encoded to be sure.
    """
    long_rows = encoded.rendered.rows[encoded.tokens.lengths > max_tokens]
    whole = dict(zip(long_rows.tolist(), chats_of(table.take(to_arrow(long_rows))), strict=True))
    trying, cut, rows = whole, {}, encoded.rendered.rows  # `rows` has each encoded chat's row of the table
    while True:
        tokens, shorter = encoded.tokens, {}
        fits = encoded.stops - tokens.offsets[encoded.owners] <= max_tokens
        fitting_answers = np.bincount(encoded.owners[fits], minlength=len(tokens))
        own = np.isin(rows, list(trying))
        for row, length, fitting in zip(
            rows[own].tolist(), tokens.lengths[own], fitting_answers[own], strict=True
        ):
            turns = trying[row]["turns"]
            if length <= max_tokens:
                tally.note("late_turns_dropped", len(whole[row]["turns"]) - len(turns))
                cut[row] = trying[row]
                continue
            answers = enumerate(answer_indices(turns[:-1]), 1)
            if counts := [count for count, index in answers if turns[index]["train"]][:fitting]:
                shorter[row] = cleaning.through_answer(trying[row], counts[-1])
        if not shorter:
            break
        trying, encoded = shorter, encoder.encode(table_of(list(shorter.values())))
        rows = np.array(list(trying), np.int64)[encoded.rendered.rows]
    places = np.arange(len(table))
    places[list(cut)] = len(table) + np.arange(len(cut))
    joined = pa.concat_tables([table, table_of(list(cut.values()))])
    return joined.take(to_arrow(places)), places >= len(table)


def _with_replaced(encoded: EncodedChats, rows: Ids, new: EncodedChats) -> EncodedChats:
    """Put `new` in the place of the chats at these rows, which spares encoding all the others again.

    Of `rendered`, only what says how each chat was written follows. Its texts have been used by now.
    """
    count, both = len(encoded.tokens), Ragged.concatenate([encoded.tokens, new.tokens])
    taken = np.arange(count)  # for each chat, its row of `both`
    taken[np.searchsorted(encoded.rendered.rows, rows)] = count + np.arange(len(rows))
    tokens, places = both.take(taken), np.full(len(both), -1)
    places[taken] = np.arange(count)
    old_owners = np.concatenate([encoded.owners, count + new.owners])
    answers = np.flatnonzero(places[old_owners] >= 0)
    answers = answers[np.argsort(places[old_owners[answers]], kind="stable")]
    owners = places[old_owners[answers]]
    shift = tokens.offsets[owners] - both.offsets[old_owners[answers]]
    starts, stops = (
        np.concatenate([ours, len(encoded.tokens.ids) + theirs])[answers] + shift
        for ours, theirs in ((encoded.starts, new.starts), (encoded.stops, new.stops))
    )
    notes = {row: new.rendered.notes.get(index, set()) for index, row in enumerate(rows.tolist())}
    forms = np.concatenate([encoded.rendered.forms, new.rendered.forms])[taken]
    rendered = replace(encoded.rendered, forms=forms, notes=encoded.rendered.notes | notes)
    return EncodedChats(rendered, tokens, starts, stops, owners)


def _choose_kept(
    encoded: EncodedChats, targets: Ids, unusable: dict[int, str], settings: ChatSetSettings, tally: Tally
) -> Flags:
    """Tell which of the encoded chats become examples, and count each other chat under one reason."""
    rendered, tokens = encoded.rendered, encoded.tokens
    reasons = dict.fromkeys(rendered.rows[targets == 0].tolist(), "no_target_in_block")
    if settings.too_long != "truncate":
        reasons |= dict.fromkeys(rendered.rows[tokens.lengths > settings.block_size + 1].tolist(), "too_long")
    reasons |= rendered.failures | unusable
    if settings.kind == "dpo":
        # Rows 2i and 2i + 1 are a pair. Its answers may turn out to differ only in what the template trims.
        hashes = dict(zip(rendered.rows.tolist(), digests(tokens.ids, tokens.offsets), strict=True))
        for first in {row - row % 2 for row in (*hashes, *reasons)}:
            reason = reasons.get(first) or reasons.get(first + 1)
            if reason or hashes[first] == hashes[first + 1]:
                reasons[first] = reasons[first + 1] = reason or "equal_answers"
    keep = ~np.isin(rendered.rows, list(reasons))
    group = store.group_size(settings.kind)  # a pair counts once
    tally.kept = int(keep.sum()) // group
    tally.dropped.update(reason for row, reason in reasons.items() if row % group == 0)
    tally.noted.update(note for row in rendered.notes.keys() - reasons for note in rendered.notes[row])
    return keep


def _chat_hashes(chats: pa.Array) -> NDArray[np.uint64]:
    data, offsets = text_buffers(chats.flatten().field("content"))
    return row_hashes(data, offsets[turn_offsets(chats)])
