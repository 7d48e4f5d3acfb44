"""One piece of a snapshot to examples: ids and loss masks, cut to the block."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from corpusmill.core.arrays import Ids, Ragged, digests, offsets_of, text_buffers, to_arrow, to_numpy
from corpusmill.core.counts import Tally
from corpusmill.core.errors import CorpusmillError
from corpusmill.core.snapshots import Piece
from corpusmill.core.turns import TURNS
from corpusmill.sft.markers import Markers
from corpusmill.sft.parsing import parse_rendered
from corpusmill.sft.templates import Rendered, Template
from corpusmill.sources.messages import UnusableChat


@dataclass(frozen=True)
class Examples:
    tokens: Ragged
    mask: Ids  # beside `tokens.ids`: 1 on targets
    targets: Ids  # for each example, how many
    hashes: NDArray[np.uint64]  # for each example, of its ids
    text_hashes: NDArray[np.uint64]  # and of its turns' text, which no tokenizer changes
    origins: pa.Table  # `file` and `line`
    end_ids: list[int]  # the markers that ended an answer
    truncated: int
    tally: Tally


def make_examples(
    piece: Piece, *, template: Template, markers: Markers, max_tokens: int, truncate: bool
) -> Examples:
    tally = Tally(read=piece.documents)
    chats = read_chats(piece, tally)
    turns = chats["turns"].combine_chunks()
    rendered = template.render(turns, tally)
    tokens = markers.tokenizer.encode(rendered.texts)
    starts, stops = _answer_spans(tokens, rendered, markers)
    end_ids = np.unique(tokens.ids[stops - 1]).tolist()

    # Nothing predicts an example's first token, and nothing is left past the block.
    owners = np.searchsorted(tokens.offsets, stops - 1, side="right") - 1
    starts = np.maximum(starts, tokens.offsets[owners] + 1)
    stops = np.maximum(starts, np.minimum(stops, tokens.offsets[owners] + max_tokens))
    targets = np.zeros(len(tokens), np.int64)
    np.add.at(targets, owners, stops - starts)

    too_long = tokens.lengths > max_tokens
    keep = np.ones(len(tokens), np.bool_)
    for reason, unusable in (
        ("no_answer", np.bincount(owners, minlength=len(tokens)) == 0),
        ("too_long", too_long & (not truncate)),
        ("no_target_in_block", targets == 0),
    ):
        tally.drop(reason, int((keep & unusable).sum()))
        keep &= ~unusable
    tally.kept = int(keep.sum())
    turns = turns.take(to_arrow(rendered.rows[keep]))
    tally.note("marker_like_text", _count_marker_like(turns, markers))

    firsts, lengths = tokens.offsets[:-1][keep], np.minimum(tokens.lengths[keep], max_tokens)
    stays = _filled(len(tokens.ids), firsts, firsts + lengths)
    kept = Ragged(tokens.ids[stays], offsets_of(lengths))
    return Examples(
        tokens=kept,
        mask=_filled(len(tokens.ids), starts, stops)[stays].view(np.uint8),
        targets=targets[keep],
        hashes=_hashes(kept.ids, kept.offsets),
        text_hashes=_text_hashes(turns),
        origins=chats.select(["file", "line"]).take(to_arrow(rendered.rows[keep])),
        end_ids=end_ids,
        truncated=int((too_long & keep).sum()),
        tally=tally,
    )


def read_chats(piece: Piece, tally: Tally) -> pa.Table:
    """The `turns`, `file` and `line` of each document that is a chat, or the rendered text of one."""
    table = piece.read(["turns", "file", "line"])
    if table["turns"].null_count == 0:
        return table
    chats = table["turns"].to_pylist()
    for row, text in enumerate(piece.texts().to_pylist()):
        try:
            chats[row] = chats[row] or parse_rendered(text)
        except UnusableChat as unusable:
            tally.drop(unusable.reason)
    table = table.set_column(table.schema.get_field_index("turns"), "turns", pa.array(chats, TURNS))
    return table.filter(table["turns"].is_valid())


def _answer_spans(tokens: Ragged, rendered: Rendered, markers: Markers) -> tuple[Ids, Ids]:
    """Where each answer starts and stops in `tokens.ids`, its end marker included."""
    positions = np.flatnonzero(markers.is_marker[tokens.ids])
    if not np.array_equal(np.searchsorted(positions, tokens.offsets), offsets_of(rendered.marker_counts)):
        raise CorpusmillError(
            f"{markers.tokenizer.path} does not encode each marker of the template as one token, so the "
            "answers can't be masked safely. Choose another sft.tokenizer or sft.template."
        )
    ends = positions[rendered.answer_ends]
    after_marker = np.concatenate([[0], positions + 1])[rendered.answer_ends]
    chat_start = tokens.offsets[np.searchsorted(tokens.offsets, ends, side="right") - 1]
    # The first target is the first token that reaches past the header's text.
    reach = offsets_of(markers.widths[tokens.ids])
    header_widths = _header_widths(rendered.headers, markers)[rendered.answer_headers]
    header_ends = reach[np.maximum(after_marker, chat_start)] + header_widths
    return np.minimum(np.searchsorted(reach, header_ends, side="right") - 1, ends), ends + 1


def _header_widths(headers: list[str], markers: Markers) -> Ids:
    """The width of each header after its marker, as the tokenizer sees it: normalized, with any prefix."""
    # SentencePiece may add or remove a space at the end of a text, so there a marker follows the header.
    closer = next(iter(markers.aliases.values())) if markers.tokenizer.kind == "sentencepiece" else ""
    tokens = markers.tokenizer.encode([header + closer for header in headers])
    reach = offsets_of(markers.widths[tokens.ids])
    after_markers = np.concatenate([[0], np.flatnonzero(markers.is_marker[tokens.ids]) + 1])
    stops = tokens.offsets[1:]
    if closer:
        stops = after_markers[np.searchsorted(after_markers, stops, side="right") - 1] - 1
    last = after_markers[np.searchsorted(after_markers, stops, side="right") - 1]
    widths: Ids = reach[stops] - reach[np.maximum(last, tokens.offsets[:-1])]
    return widths


def _filled(size: int, starts: Ids, stops: Ids) -> NDArray[np.bool_]:
    """True within the ranges, which are in order and don't overlap: (4, [1], [3]) -> [0, 1, 1, 0]"""
    bounds = np.concatenate([[0], np.column_stack([starts, stops]).ravel(), [size]])
    return np.repeat(np.arange(len(bounds) - 1) % 2 == 1, np.diff(bounds))


def _hashes(values: Ids, offsets: NDArray[np.int64]) -> NDArray[np.uint64]:
    return np.frombuffer(b"".join(digests(values, offsets)), "<u8")[::2].copy()


def _text_hashes(chats: pa.Array) -> NDArray[np.uint64]:
    data, offsets = text_buffers(chats.flatten().field("content"))
    return _hashes(data, offsets[offsets_of(to_numpy(pc.list_value_length(chats)))])


def _count_marker_like(chats: pa.Array, markers: Markers) -> int:
    """Chats with text such as `<|endoftext|>` or `</s>`, which an export often leaves behind."""
    found = pc.match_substring_regex(chats.flatten().field("content"), markers.typed)
    return len(np.unique(to_numpy(pc.list_parent_indices(chats).filter(found))))
