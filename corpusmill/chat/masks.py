"""Make the examples of a chat set: ids and loss masks, cut to the block."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from corpusmill.chat import cleaning
from corpusmill.chat.chat import UnusableChat, prompts_of, turn_offsets
from corpusmill.chat.cleaning import Record, answer_places, through_answer
from corpusmill.chat.encoder import ChatEncoder, Encoded
from corpusmill.chat.templates import Markers
from corpusmill.core.arrays import Ids, Ragged, digests, offsets_of, text_buffers, to_arrow, to_numpy
from corpusmill.core.documents import Tally
from corpusmill.core.origins import MIXED_FROM
from corpusmill.core.snapshots import Piece
from corpusmill.sft import store
from corpusmill.tokens.tokenizer import count_unknown

# MERGED The examples that a row gives a DPO or a KTO set: whole chats, with targets on the judged answer
# alone.

_SHARED = ("tools", "template_args")
_OWN = ("turns", "messages", "unstructured", "tagged")


def pair_of(record: Record) -> list[Record]:
    """The chosen chat and the rejected one."""
    if "rejected" not in record or "label" in record:
        raise UnusableChat("no_rejected_answer")
    sides = [_side(record, record.get("chosen", record)), _side(record, record["rejected"])]
    chosen, rejected = ([(turn["role"], turn["content"]) for turn in side["turns"]] for side in sides)
    if chosen == rejected:
        raise UnusableChat("equal_answers")
    shortest = min(len(chosen), len(rejected))
    shared = next((index for index in range(shortest) if chosen[index] != rejected[index]), shortest)
    if shared == shortest:  # one has only more turns than the other
        raise UnusableChat("no_answer")
    # Where the two part, the assistant must speak, and what the user says must all come before.
    parted = [turns[shared:] for turns in (chosen, rejected)]
    if any(turns[0][0] != "assistant" or any(role == "user" for role, _ in turns) for turns in parted):
        raise UnusableChat("different_prompts")
    return [
        _judged(side, sum(role == "assistant" for role, _ in turns))
        for side, turns in zip(sides, parted, strict=True)
    ]


def labelled(record: Record) -> list[Record]:
    """One chat with its `label`, or the two of a pair."""
    if "label" in record:
        side = _side(record, record if record["label"] else record["rejected"])
        return [_judged(side, record.get("completion", 1)) | {"label": record["label"]}]
    if "rejected" not in record:
        raise UnusableChat("no_label")
    return [side | {"label": label} for side, label in zip(pair_of(record), (True, False), strict=True)]


def _side(record: Record, side: dict[str, Any]) -> Record:
    return {key: record[key] for key in _SHARED if key in record} | {
        key: side[key] for key in _OWN if key in side
    }


def _judged(side: Record, answers: int) -> Record:
    """With its last `answers` assistant turns as the targets, and nothing after them."""
    places = answer_places(side["turns"])
    if not places or any(not side["turns"][place]["content"].strip() for place in places[-answers:]):
        raise UnusableChat("no_answer")
    side, first = through_answer(side, len(places)), places[-answers]
    turns = [
        turn | {"train": index >= first and turn["role"] == "assistant"}
        for index, turn in enumerate(side["turns"])
    ]
    return side | {"turns": turns}


# MERGED One piece of a snapshot to examples: ids and loss masks, cut to the block.

Loss = Literal["assistant", "last_turn", "all"]
TooLong = Literal["truncate", "drop", "drop_turns"]
SplitBy = Literal["chat", "prompt"]

_CHATS_AT_ONCE = 2048  # the work holds about ten times their text


@dataclass(frozen=True, kw_only=True)
class Shaping:
    """What decides a chat's example, beside the encoder."""

    kind: store.SetKind
    max_tokens: int
    too_long: TooLong
    loss: Loss
    default_system: str | None
    split_by: SplitBy

    @property
    def together(self) -> int:
        """How many examples in a row are kept, chosen and shuffled as one."""
        return 2 if self.kind == "dpo" else 1


@dataclass(frozen=True)
class Examples:
    tokens: Ragged
    mask: Ids  # beside `tokens.ids`: 1 on targets
    targets: Ids  # for each example, how many
    hashes: NDArray[np.uint64]  # for each example, of its ids
    text_hashes: NDArray[np.uint64]  # and of the text that decides its split, which no tokenizer changes
    labels: NDArray[np.bool_]  # in a KTO set
    origins: pa.Table  # `file` and `line`, and a mix's `source`
    chats: bytes  # a part of the stored chats
    end_ids: list[int]  # the markers that ended an answer
    truncated: int
    unknown: int
    tally: Tally


def make_examples(piece: Piece, *, encoder: ChatEncoder, shaping: Shaping) -> list[Examples]:
    documents = piece.read(["turns", "chat", "file", "line", MIXED_FROM])
    if documents["turns"].null_count:
        documents = documents.append_column("text", piece.texts())
    firsts = range(0, len(documents), _CHATS_AT_ONCE)
    return [_examples(documents.slice(first, _CHATS_AT_ONCE), encoder, shaping) for first in firsts]


def _examples(documents: pa.Table, encoder: ChatEncoder, shaping: Shaping) -> Examples:
    tally = Tally(read=len(documents))
    chats, sources, labels = _candidates(documents, shaping, tally)
    chats, reasons, counts = cleaning.with_true_targets(chats)
    tally.noted.update(counts)
    encoded = encoder.encode(chats)
    was_cut = np.zeros(len(chats), np.bool_)
    if shaping.too_long == "drop_turns" and (encoded.tokens.lengths > shaping.max_tokens).any():
        chats, was_cut = _without_late_turns(chats, encoded, encoder, shaping.max_tokens, tally)
        reasons = cleaning.with_true_targets(chats)[1] | reasons
        encoded = encoder.encode(chats)
    tokens, rows = encoded.tokens, encoded.rendered.rows
    starts, stops, targets = _targets(encoded, shaping)
    too_long = tokens.lengths > shaping.max_tokens
    reasons = {
        **dict.fromkeys(rows[targets == 0].tolist(), "no_target_in_block"),
        **dict.fromkeys(rows[too_long & (shaping.too_long != "truncate")].tolist(), "too_long"),
        **encoded.rendered.failures,
        **reasons,
    }
    if shaping.kind == "dpo":
        _drop_whole_pairs(reasons, rows, tokens)
    for row, reason in reasons.items():
        tally.drop(reason, row % shaping.together == 0)
    keep = ~np.isin(rows, list(reasons))
    rows = rows[keep]
    tally.kept = len(rows) // shaping.together
    tally.noted.update(
        note for row in encoded.rendered.notes.keys() - reasons for note in encoded.rendered.notes[row]
    )
    chats = chats.take(to_arrow(rows)) if reasons else chats
    turns = chats["turns"].combine_chunks()
    tally.note("marker_like_text", _count_marker_like(turns, encoder.markers))

    firsts, lengths = tokens.offsets[:-1][keep], np.minimum(tokens.lengths[keep], shaping.max_tokens)
    stays = _filled(len(tokens.ids), firsts, firsts + lengths)
    kept = Ragged(tokens.ids[stays], offsets_of(lengths))
    places = ["file", "line", *([MIXED_FROM] if documents[MIXED_FROM].null_count == 0 else [])]
    return Examples(
        tokens=kept,
        mask=_filled(len(tokens.ids), starts, stops)[stays].view(np.uint8),
        targets=targets[keep],
        hashes=_hashes(kept.ids, kept.offsets),
        text_hashes=_text_hashes(turns, shaping.split_by == "prompt"),
        labels=labels[rows],
        origins=documents.select(places).take(to_arrow(sources[rows])),
        chats=store.chats_part(chats, encoded.rendered.forms[keep]),
        end_ids=np.unique(tokens.ids[encoded.stops - 1]).tolist(),
        truncated=int((too_long & keep).sum() + was_cut[rows].sum()),
        unknown=count_unknown(encoder.markers.tokenizer, kept.ids),
        tally=tally,
    )


def _candidates(
    documents: pa.Table, shaping: Shaping, tally: Tally
) -> tuple[pa.Table, Ids, NDArray[np.bool_]]:
    """A chat for each example to be, with the row of its document and its label."""
    chats, reasons = cleaning.chats_in(documents)
    if shaping.kind == "sft":
        reasons |= dict.fromkeys(cleaning.marked_bad(chats), "rejected_answer")
    tally.dropped.update(reasons.values())
    rows = np.delete(np.arange(len(chats)), list(reasons))
    chats = chats.take(to_arrow(rows)) if reasons else chats
    if shaping.kind == "sft" and not shaping.default_system:
        return chats, rows, np.ones(len(rows), np.bool_)
    sides_of = {"dpo": pair_of, "kto": labelled, "sft": lambda record: [record]}
    records, sources = [], []
    for row, record in zip(rows.tolist(), cleaning.records_of(chats), strict=True):
        try:
            sides = sides_of[shaping.kind](record)
        except UnusableChat as unusable:
            tally.drop(unusable.reason)
            continue
        if len(sides) > shaping.together:  # a pair in a KTO set counts as two rows
            tally.read += 1
            tally.note("pairs_taken_apart")
        records += sides
        sources += [row] * len(sides)
    if prompt := shaping.default_system:
        records = [cleaning.with_system(record, prompt) for record in records]
    labels = np.array([record.pop("label", True) for record in records], np.bool_)
    return cleaning.table_of(records), np.array(sources, np.int64), labels


def _without_late_turns(
    chats: pa.Table, encoded: Encoded, encoder: ChatEncoder, max_tokens: int, tally: Tally
) -> tuple[pa.Table, NDArray[np.bool_]]:
    """Each long chat up to the last answer with which it fits, and which chats were cut.

    A template may write a chat's last turn at more length than others, so each cut is encoded to be sure.
    """
    records = cleaning.records_of(chats)
    was_cut, rows, trying = np.zeros(len(chats), np.bool_), np.arange(len(chats)), records.copy()
    while len(rows):
        tokens, shorter = encoded.tokens, {}
        fits = encoded.stops - tokens.offsets[encoded.owners] <= max_tokens
        fitting = np.bincount(encoded.owners[fits], minlength=len(tokens))
        for row, length, count in zip(
            rows[encoded.rendered.rows].tolist(), tokens.lengths, fitting, strict=True
        ):
            turns = trying[row]["turns"]
            if length <= max_tokens:
                tally.note("late_turns_dropped", len(records[row]["turns"]) - len(turns))
                was_cut[row], records[row] = len(turns) < len(records[row]["turns"]), trying[row]
                continue
            places = enumerate(cleaning.answer_places(turns[:-1]), 1)
            if ends := [number for number, place in places if turns[place]["train"]][:count]:
                shorter[row] = trying[row] = cleaning.through_answer(trying[row], ends[-1])
        rows = np.array(list(shorter), np.int64)
        encoded = encoder.encode(cleaning.table_of(list(shorter.values())))
    return cleaning.table_of(records), was_cut


def _targets(encoded: Encoded, shaping: Shaping) -> tuple[Ids, Ids, Ids]:
    """Where the runs of targets start and stop in all the ids, and how many targets each chat has."""
    offsets, starts, stops, owners = encoded.tokens.offsets, encoded.starts, encoded.stops, encoded.owners
    if shaping.loss == "all":
        starts, stops, owners = offsets[:-1], offsets[1:], np.arange(len(encoded.tokens))
    elif shaping.loss == "last_turn":
        is_last = np.diff(owners, append=-1) != 0
        starts, stops, owners = starts[is_last], stops[is_last], owners[is_last]
    # Nothing predicts an example's first token, and nothing is left past the block.
    starts = np.maximum(starts, offsets[owners] + 1)
    stops = np.maximum(starts, np.minimum(stops, offsets[owners] + shaping.max_tokens))
    targets = np.zeros(len(encoded.tokens), np.int64)
    np.add.at(targets, owners, stops - starts)
    return starts, stops, targets


def _drop_whole_pairs(reasons: dict[int, str], rows: Ids, tokens: Ragged) -> None:
    """Give both sides the reason of either. Two answers may also differ only in what a template trims."""
    hashes = dict(zip(rows.tolist(), digests(tokens.ids, tokens.offsets), strict=True))
    for first in {row & ~1 for row in (*hashes, *reasons)}:
        reason = reasons.get(first) or reasons.get(first + 1)
        if reason or hashes[first] == hashes[first + 1]:
            reasons[first] = reasons[first + 1] = reason or "equal_answers"


def _filled(size: int, starts: Ids, stops: Ids) -> NDArray[np.bool_]:
    """True within the ranges, which are in order and don't overlap: (4, [1], [3]) -> [0, 1, 1, 0]"""
    bounds = np.concatenate([[0], np.column_stack([starts, stops]).ravel(), [size]])
    return np.repeat(np.arange(len(bounds) - 1) % 2 == 1, np.diff(bounds))


def _hashes(values: Ids, offsets: NDArray[np.int64]) -> NDArray[np.uint64]:
    return np.frombuffer(b"".join(digests(values, offsets)), "<u8")[::2].copy()


def _text_hashes(chats: pa.Array, by_prompt: bool) -> NDArray[np.uint64]:
    if by_prompt:
        return _hashes(*text_buffers(prompts_of(chats)))
    data, offsets = text_buffers(chats.flatten().field("content"))
    return _hashes(data, offsets[turn_offsets(chats)])


def _count_marker_like(chats: pa.Array, markers: Markers) -> int:
    """Chats with text such as `<|endoftext|>` or `</s>`, which an export often leaves behind."""
    found = pc.match_substring_regex(chats.flatten().field("content"), markers.typed)
    return len(np.unique(to_numpy(pc.list_parent_indices(chats).filter(found))))
