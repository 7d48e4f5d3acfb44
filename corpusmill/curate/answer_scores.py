"""Score chats by what a language model makes of their answers.

`answer_loss` is the mean loss on a chat's targets. `answer_fit` is what the prompt saves on an answer's first
tokens: their summed loss after an empty question, less that loss in the chat. A prompt helps mostly at the
start of its answer, after which the answer predicts itself. So a mean for each token would favour short
answers, where this sum hardly depends on the length. docs/selection.md measures it.

A pair is judged by its chosen side, which is what a document's `turns` hold.
"""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from corpusmill.chat.chat import Chat, table_of
from corpusmill.chat.cleaning import chats_in, choose_targets, rows_marked_bad
from corpusmill.chat.encoder import ChatEncoder, EncodedChats
from corpusmill.core.arrays import Floats, Ids, Ragged, offsets_of, ranks_within, to_arrow
from corpusmill.core.documents import CHAT
from corpusmill.core.errors import CorpusmillError, warn
from corpusmill.core.memo import NO_MEMO, Memo
from corpusmill.core.snapshots import Snapshot
from corpusmill.core.terminal import progress
from corpusmill.curate.language_model import LanguageModel, load_language_model
from corpusmill.curate.weights import fetch_model, processor_of, refusal
from corpusmill.settings.selected import SelectedSource

_MOST_TOKENS = 4096  # of a chat, if the model takes more
_FIT_TOKENS = 48  # of each answer
_NOTABLE_SHARE = 0.1  # Losing more of the chats to their length brings a warning.
_CHATS_AT_ONCE = 1024  # whose losses are remembered together
_NO_QUESTION: Chat = {
    "turns": [
        {"role": "user", "content": "", "train": False},
        {"role": "assistant", "content": "Yes.", "train": True},
    ]
}


def score_answers(
    source: Snapshot, aside: Snapshot, settings: SelectedSource
) -> tuple[Floats, dict[str, Any], dict[str, list[int]]]:
    """Return the scores of `source` and then of `aside`, the metrics, and the rows without one, by reason."""
    folder, about = fetch_model(str(settings.model), settings.revision, settings.key)
    model = load_language_model(folder, settings.key, half_on_gpu=True)
    encoder, max_tokens = model.encoder([source]), min(model.context, _MOST_TOKENS)
    lead_in = _lead_in(encoder, settings.key) if settings.by == "answer_fit" else None
    memo = Memo(LanguageModel, processor_of(model.model), files=[folder])
    judge = _Judge(model, encoder, max_tokens, lead_in, memo)
    everything = replace(source, pieces=source.pieces + aside.pieces)
    scores, unscored, first = np.zeros(len(everything)), defaultdict[str, list[int]](list), 0
    with progress(f"score {source.name}", total=len(everything), unit="chat") as bar:
        for piece in everything.pieces:
            table = piece.read(["text", "turns", CHAT])
            for start in range(0, len(table), _CHATS_AT_ONCE):
                found, reasons = judge.scores(table.slice(start, _CHATS_AT_ONCE), bar.update)
                scores[first : first + len(found)] = found
                for row, reason in sorted(reasons.items()):
                    if first + row < len(source):
                        unscored[reason].append(first + row)
                first += len(found)
    counts = Counter({reason: len(unscored[reason]) for reason in sorted(unscored)})
    if counts.total() == len(source):
        raise CorpusmillError(
            f"params.yaml: {settings.key}.by is {settings.by}, but {source.name} has no answer to judge "
            f"({', '.join(f'{count} {reason}' for reason, count in counts.items())}). Name a source of chats."
        )
    if counts["prompt_too_long"] > _NOTABLE_SHARE * len(source):
        warn(
            f"{settings.key}: {counts['prompt_too_long']} of {len(source)} chats have no answer within the "
            f"{max_tokens} tokens that the model reads, and are dropped as prompt_too_long."
        )
    metrics = {"by": settings.by, **about, "max_tokens": max_tokens, "unscored": dict(counts)}
    return scores, metrics, dict(sorted(unscored.items()))


def answer_fits(documents: pa.Table, model: LanguageModel, encoder: ChatEncoder) -> Floats:
    """Return the `answer_fit` of a few documents, which is NaN where there is no answer to judge."""
    lead_in, max_tokens = _lead_in(encoder, model.setting), min(model.context, _MOST_TOKENS)
    return _Judge(model, encoder, max_tokens, lead_in, NO_MEMO).scores(documents, lambda _: None)[0]


@dataclass(frozen=True)
class _Judge:
    """A model with all that it needs to score a table of documents."""

    model: LanguageModel
    encoder: ChatEncoder
    max_tokens: int
    lead_in: Ids | None  # for `answer_fit`
    memo: Memo

    def scores(self, documents: pa.Table, advance: Callable[[int], None]) -> tuple[Floats, dict[int, str]]:
        """Return each document's score, which is NaN where it has none, and the reasons for those."""
        encoded, rows, reasons = _encoded(documents, self.encoder)
        ids, firsts = encoded.tokens.ids, encoded.tokens.offsets[:-1]
        stops = np.minimum(encoded.stops, firsts[encoded.owners] + self.max_tokens)
        if self.lead_in is not None:
            stops = np.minimum(stops, encoded.starts + _FIT_TOKENS)
        is_judged = (encoded.starts < stops) & ~np.isin(rows[encoded.owners], list(reasons))
        starts, stops = encoded.starts[is_judged], stops[is_judged]
        judged, owners, answers = np.unique(
            encoded.owners[is_judged], return_inverse=True, return_counts=True
        )
        reasons = dict.fromkeys(np.delete(rows, judged).tolist(), "prompt_too_long") | reasons

        # A chat is read no further than its last judged token.
        is_target, ends = np.zeros(len(ids), np.uint8), stops[np.cumsum(answers) - 1]
        is_target[_spans(starts, stops).ids] = 1
        read = _spans(firsts[judged], ends)
        tokens, mask = replace(read, ids=ids[read.ids]), is_target[read.ids]
        if self.lead_in is not None:
            alone = [[*self.lead_in, *ids[start:stop]] for start, stop in zip(starts, stops, strict=True)]
            unasked = Ragged.from_lists(alone)
            tokens = Ragged.concatenate([tokens, unasked])
            mask = np.concatenate([mask, ranks_within(unasked.lengths) >= len(self.lead_in)])
        in_chat, unprompted = np.split(self._losses(tokens, mask, len(documents), advance), [len(judged)])

        scores = np.full(len(documents), np.nan)
        if self.lead_in is None:
            scores[rows[judged]] = in_chat / np.bincount(owners, stops - starts)
        else:
            scores[rows[judged]] = (np.bincount(owners, unprompted) - in_chat) / answers
        return scores, reasons

    def _losses(self, tokens: Ragged, mask: Ids, documents: int, advance: Callable[[int], None]) -> Floats:
        """Return the model's losses, and advance by `documents` in step with the tokens that are done."""
        done = shown = 0

        def on_batch(count: int) -> None:
            nonlocal done, shown
            done += count
            advance((due := documents * done // len(tokens.ids)) - shown)
            shown = due

        losses = self.memo.apply(lambda work: self.model.losses(*work, on_batch), (tokens, mask))
        advance(documents - shown)
        return losses


def _encoded(documents: pa.Table, encoder: ChatEncoder) -> tuple[EncodedChats, Ids, dict[int, str]]:
    """Encode the chats as a chat set does. Also return the row of each, and why some rows are of no use."""
    chats, reasons = chats_in(documents)
    reasons |= dict.fromkeys(rows_marked_bad(chats), "rejected_answer")
    rows = np.delete(np.arange(len(chats)), list(reasons))
    chats, unusable, _ = choose_targets(chats.take(to_arrow(rows)))
    encoded = encoder.encode(chats)
    reasons |= {int(rows[place]): reason for place, reason in (encoded.rendered.failures | unusable).items()}
    return encoded, rows[encoded.rendered.rows], reasons


def _spans(starts: Ids, stops: Ids) -> Ragged:
    """List the places within each span: [1, 5], [3, 6] -> [[1, 2], [5]]"""
    lengths = stops - starts
    return Ragged(np.repeat(starts, lengths) + ranks_within(lengths), offsets_of(lengths))


def _lead_in(encoder: ChatEncoder, setting: str) -> Ids:
    """Return the ids that the template writes before the answer to an empty question."""
    encoded = encoder.encode(table_of([_NO_QUESTION]))
    if not len(encoded.starts):
        raise refusal(
            setting,
            "has a template that takes no empty question, so the fit of an answer can't be measured. Select "
            "by `answer_loss`, and give a comparison its targets.",
        )
    return encoded.tokens.ids[: encoded.starts[0]]
