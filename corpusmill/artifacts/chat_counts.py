"""Count what a chat set holds and what it dropped, by source and by file, and warn of large losses."""

import json
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import IO, Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from corpusmill.chat.masks import LOST_TO_BLOCK, Drop, Examples
from corpusmill.chat.roles import warn_of_template_losses
from corpusmill.core.arrays import Flags, Ids, earlier_copies, scramble, to_arrow, to_numpy
from corpusmill.core.documents import Tally
from corpusmill.core.errors import CorpusmillError, warn
from corpusmill.core.origins import MIXED_FROM
from corpusmill.core.snapshots import Snapshot
from corpusmill.settings.artifacts import ChatSetSettings
from corpusmill.sft import store

# The drops that the user did not ask for. Filters, budgets and held-out text are no loss.
# A set of preferences is meant to pass over plain chats, so `no_rejected_answer` and `no_label` are not here.
_UNUSABLE = (
    *("not_a_chat", "no_prompt", "no_answer", "equal_answers"),
    *("different_prompts", "non_text_content", "unsupported_weight", "unknown_role", "unclosed_turn"),
    *("malformed_turn", "malformed_tool_call", "malformed_template_args", "nested_too_deep"),
    *("unplaced_choices", "unplaced_passage", "unplaced_answer"),
)
_NOTABLE_SHARE = 0.1  # of the kept chats. Dropping or cutting more than this brings a warning
# A warning comes if the chosen answer is the longer in over this share of at least so many pairs.
_LENGTH_BIAS, _ENOUGH_PAIRS = 0.75, 50
_MOST_FILES = 50  # of a source, that the metrics name
_ENOUGH_CHATS = 5  # that a file must lose to the block for a warning of its own
_SPLIT_COUNTS = ("examples", "tokens", "target_tokens")


@dataclass(frozen=True)
class Index:
    """What stays in memory of each example in the spool. `Examples` describes the arrays."""

    origins: pa.Table
    lengths: Ids
    targets: Ids
    hashes: NDArray[np.uint64]
    labels: Flags
    uncut_lengths: Ids
    end_ids: set[int]
    groups: Mapping[str, Ids]  # by source, the numbers of its examples: a row for each one, or for each pair
    validation: Mapping[str, int]  # by source, how many of its first groups are the validation split's
    counts: dict[str, dict[str, Any]]  # by source, for the metrics


@dataclass
class DropList:
    """The list of the chats that a set drops, in the form that curate/drops.py reads."""

    file: IO[bytes]
    counts: Counter[tuple[str, str, str]] = field(default_factory=Counter)  # by original source, file, reason

    def add(self, source: str, drops: Sequence[Drop], origins: pa.Table, rows: Ids | None) -> None:
        """List drops. `rows` maps theirs to the source's, which does not have its validation chats."""
        for drop, origin in zip(drops, origins.to_pylist(), strict=True):
            self.counts[origin[MIXED_FROM] or source, origin["file"], drop.reason] += 1
            entry = {"file": origin["file"], "line": origin["line"], "reason": drop.reason, "source": source}
            entry |= {"tokens": drop.tokens} if drop.tokens else {}
            entry |= {} if rows is None else {"row": int(rows[drop.row])}
            self.file.write(f"{json.dumps(entry)}\n".encode())

    def add_scored(
        self, name: str, source: Snapshot, reasons: Mapping[int, str], validation: list[Examples]
    ) -> None:
        """List the rows that are scored text, other than the set's own validation chats."""
        own = {
            (origin["file"], origin["line"])
            for examples in validation
            for origin in examples.origins.to_pylist() + examples.drop_origins.to_pylist()
        }
        scored = np.array(list(reasons), np.int64)
        for piece in source.pieces:
            start, stop = np.searchsorted(scored, [piece.first, piece.first + piece.documents])
            if len(rows := scored[start:stop]):
                origins = piece.read(["file", "line", MIXED_FROM]).take(to_arrow(rows - piece.first))
                places = [
                    at for at, one in enumerate(origins.to_pylist()) if (one["file"], one["line"]) not in own
                ]
                drops = [Drop(place, reasons[rows[place]]) for place in places]
                self.add(name, drops, origins.take(to_arrow(np.array(places, np.int64))), rows)

    def by_reason(self) -> dict[str, int]:
        totals = Counter[str]()
        for (_, _, reason), count in self.counts.items():
            totals[reason] += count
        return dict(sorted(totals.items()))


def by_source(index: Index, settings: ChatSetSettings) -> dict[str, dict[str, Any]]:
    """Return the counts of each of the set's sources, with the examples whose ids came before."""
    size = store.group_size(settings.kind)
    hashes = index.hashes.reshape(-1, size)
    is_copy = earlier_copies(scramble(hashes[:, 0]) + hashes[:, -1]) > 0  # one hash for both sides of a pair
    return {
        name: {
            "weight": settings.sources.get(name, 0),
            **index.counts[name],
            "duplicates": int(is_copy[own[:, 0] // size].sum()),
        }
        for name, own in index.groups.items()
    }


def by_origin(
    index: Index, splits: Mapping[str, Ids], drops: DropList, settings: ChatSetSettings
) -> dict[str, dict[str, Any]]:
    """Return the counts of each source that the chats were first read from, and of its largest files."""
    sources, files = (index.origins[name].chunk(0) for name in ("source", "file"))
    keys = to_numpy(sources.indices).astype(np.int64) * len(files.dictionary) + to_numpy(files.indices)
    _, firsts, places = np.unique(keys, return_index=True, return_inverse=True)
    columns = {("kept", ""): np.bincount(places) // store.group_size(settings.kind)}
    for split, chosen in splits.items():
        for name, weights in zip(
            _SPLIT_COUNTS, (None, index.lengths[chosen], index.targets[chosen]), strict=True
        ):
            columns[split, name] = np.bincount(places[chosen], weights, len(firsts)).astype(np.int64)
    found = defaultdict[str, dict[str, Counter[tuple[str, str]]]](dict)
    for place, origin in enumerate(index.origins.take(to_arrow(firsts)).to_pylist()):
        found[origin["source"]][origin["file"]] = Counter({key: int(columns[key][place]) for key in columns})
    for (source, file, reason), count in drops.counts.items():
        found[source].setdefault(file, Counter())["dropped", reason] = count
    return {source: _of_files(found[source]) for source in sorted(found)}


def _of_files(files: Mapping[str, Counter[tuple[str, str]]]) -> dict[str, Any]:
    def total(names: Sequence[str]) -> dict[str, Any]:
        sums = Counter[tuple[str, str]]()
        for name in names:
            sums.update(files[name])
        dropped = {reason: count for (part, reason), count in sorted(sums.items()) if part == "dropped"}
        splits = {split: {name: sums[split, name] for name in _SPLIT_COUNTS} for split in store.SPLITS}
        return {"kept": sums["kept", ""], "dropped": dropped, **splits}

    def chats(name: str) -> int:
        return sum(count for (part, _), count in files[name].items() if part in ("kept", "dropped"))

    names = sorted(sorted(files), key=chats, reverse=True)
    counts = total(names) | {"files": {name: total([name]) for name in sorted(names[:_MOST_FILES])}}
    if others := names[_MOST_FILES:]:
        counts["other_files"] = {"files": len(others), **total(others)}
    return counts


def measure(index: Index, chosen: Ids, packed_rows: int, settings: ChatSetSettings) -> dict[str, Any]:
    """Return the figures of these examples, which fill so many packed rows."""
    targets, max_tokens = index.targets[chosen], settings.block_size + 1
    tokens, target_tokens = int(index.lengths[chosen].sum()), int(targets.sum())
    figures = {
        "examples": len(chosen),
        "tokens": tokens,
        "target_tokens": target_tokens,
        "packed_rows": packed_rows,
        "target_share": _share(target_tokens, tokens),
        "fill_padded": _share(tokens, len(chosen) * max_tokens),
        "fill_packed": _share(tokens, packed_rows * max_tokens),
    }
    if settings.kind == "dpo":
        pairs, longer = len(chosen) // 2, int((targets[::2] > targets[1::2]).sum())
        figures |= {"pairs": pairs, "chosen_longer": longer, "chosen_longer_share": _share(longer, pairs)}
    if settings.kind == "kto":
        good = int(index.labels[chosen].sum())
        figures |= {"desirable": good, "undesirable": len(chosen) - good}
    return figures


def _share(part: int, whole: int) -> float:
    return round(part / whole, 6) if whole else 0.0


def report_losses(key: str, tally: Tally) -> None:
    """Stop if a source gave nothing, and warn if much of it is unusable, or the template lost any."""
    dropped = +tally.dropped
    reasons = ", ".join(f"{count} {reason}" for reason, count in dropped.most_common())
    if not tally.kept:
        raise CorpusmillError(
            f"params.yaml: {key} gave no examples (dropped: {reasons}). "
            "corpusmill's docs/reference/chat.md explains each reason. "
            "Mend the source, raise block_size if its chats are too long, or remove it."
        )
    remedy = (
        "Where it has no form for tools or reasoning, `calls: as_text` and `reasoning: as_text` keep them."
    )
    warn_of_template_losses(key, tally, remedy)
    if sum(dropped[reason] for reason in _UNUSABLE) > tally.kept * _NOTABLE_SHARE:
        counts = ", ".join(f"{dropped[reason]} {reason}" for reason in _UNUSABLE if dropped[reason])
        warn(
            f"{key}: some rows give no example ({counts}). corpusmill's docs/reference/chat.md explains why."
        )


def warn_of_block(metrics: dict[str, Any], index: Index, settings: ChatSetSettings) -> None:
    """Name each source that loses a notable share to the block, and each file that loses most."""
    files = [
        each
        for name, source in metrics["origins"].items()
        if name not in metrics["sources"] or len(source["files"]) > 1  # or its source speaks for it
        for each in source["files"].items()
    ]
    losses = []
    for name, counts in [*metrics["sources"].items(), *(files if len(files) > 1 else ())]:
        lost, kept = sum(counts["dropped"].get(reason, 0) for reason in LOST_TO_BLOCK), counts["kept"]
        if "truncated" not in counts:  # It is a file.
            losses += (
                [f"{name} has {lost} of {lost + kept} dropped"] if lost > max(kept, _ENOUGH_CHATS) else []
            )
        elif lost + counts["truncated"] > kept * _NOTABLE_SHARE:
            losses.append(f"{name} has {lost} of {lost + kept} dropped and {counts['truncated']} cut")
    if losses:
        whole = index.uncut_lengths[:, 0]
        too_long = whole[whole > settings.block_size + 1]
        enough = int(np.quantile(too_long, 0.9, method="higher")) - 1
        warn(
            f"{settings.key}: many chats are too long for block_size {settings.block_size} "
            f"({'; '.join(losses)}). Raise it: {enough} holds nine in ten of them whole."
        )


def warn_of_splits(metrics: dict[str, Any], settings: ChatSetSettings) -> None:
    """Warn of a split that would mislead a trainer."""
    key, train = settings.key, metrics["train"]
    if settings.validation_fraction and not metrics["validation"]["examples"]:
        warn(
            f"{key}: the validation split is empty, as the sources are too small to spare a chat, or those "
            f"that were set aside were dropped. Raise {key}.validation_fraction, or set it to 0."
        )
    if 0 in (train.get("desirable"), train.get("undesirable")):
        warn(f"{key}: KTO needs good answers and bad ones, and its train split has only one kind.")
    if train.get("pairs", 0) >= _ENOUGH_PAIRS and train["chosen_longer_share"] > _LENGTH_BIAS:
        warn(
            f"{key}: the chosen answer is the longer in {train['chosen_longer_share']:.0%} of the pairs, "
            "so a model may learn just to write more."
        )
