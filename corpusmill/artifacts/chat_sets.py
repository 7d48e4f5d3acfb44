"""Build a chat set: encode each source, split, mix by weight, pack and store."""

import tempfile
from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from corpusmill.chat.encoder import ChatEncoder, sorted_keys
from corpusmill.chat.masks import Shaping, make_examples
from corpusmill.core.arrays import (
    Ids,
    Ragged,
    offsets_of,
    permutation,
    random_numbers,
    scramble,
    to_numpy,
    weighted,
)
from corpusmill.core.documents import Tally
from corpusmill.core.errors import CorpusmillError, warn
from corpusmill.core.files import atomic_folder
from corpusmill.core.origins import ORIGINS, origins_of
from corpusmill.core.snapshots import Snapshot
from corpusmill.matching.held_out import NOTHING_HELD_OUT, HeldOut
from corpusmill.settings.artifacts import SFTSettings
from corpusmill.sft import store
from corpusmill.tokens.tokenizer import warn_of_unknown

# MERGED Which examples go to which split, and which are repeats.


def choose_validation(hashes: list[NDArray[np.uint64]], fraction: float, seed: int) -> NDArray[np.bool_]:
    """For the examples of all sources in turn, whether each is held out.

    Each source holds out its share. The choice goes by content, so copies of a chat, in any source,
    fall on one side, and neither weights nor the order of rows affect it.
    """
    key = random_numbers(seed, "validation", 1)
    ranks = [scramble(source ^ key) for source in hashes]
    lowest = np.concatenate([np.sort(source)[: round(fraction * len(source))] for source in ranks])
    # Each source keeps a chat to train on, even if another source would hold out a copy of it.
    chosen = np.setdiff1d(lowest, np.array([source.max() for source in ranks], np.uint64))
    return np.isin(np.concatenate(ranks), chosen)


def with_likes(
    chosen: NDArray[np.bool_], hashes: NDArray[np.uint64], keys: NDArray[np.uint64], by_key: bool
) -> NDArray[np.bool_]:
    """Also those that share an example (a column of `hashes`) with a chosen one, and with `by_key`, a key."""
    while True:
        more = np.asarray(np.isin(hashes, hashes[chosen]).any(axis=1))
        if by_key:
            more = np.isin(keys, keys[more])
        if more.sum() == chosen.sum():
            return more
        chosen = more


def repeated(hashes: NDArray[np.uint64]) -> NDArray[np.bool_]:
    """Whether each example equals an earlier one."""
    is_repeat = np.ones(len(hashes), np.bool_)
    is_repeat[np.unique(hashes, return_index=True)[1]] = False
    return is_repeat


# MERGED Best-fit decreasing: whole examples, longest first, each into the fullest row that has room for it.


def pack(lengths: Ids, capacity: int) -> Ragged:
    """Rows of indices into `lengths`, each between 1 and `capacity`: ([2, 4, 3], 5) -> [[1], [2, 0]]

    Rows are kept by their free room, so a step searches at most `capacity` values, however many rows
    there are.
    """
    rooms: list[int] = []  # sorted: the keys of `rows_with_room`
    rows_with_room: dict[int, list[int]] = {}
    filled_rows, filled_counts = [], []
    row_count = 0
    sizes, counts = np.unique(lengths, return_counts=True)
    for length, left in zip(sizes[::-1].tolist(), counts[::-1].tolist(), strict=True):
        while left:
            if (best := bisect_left(rooms, length)) == len(rooms):
                row, room, row_count = row_count, capacity, row_count + 1
            else:
                room = rooms[best]
                row = rows_with_room[room].pop()
                if not rows_with_room[room]:
                    del rows_with_room[room], rooms[best]
            # The best row stays the best while it has room for this length.
            count = min(left, room // length)
            filled_rows.append(row)
            filled_counts.append(count)
            left -= count
            room -= count * length
            if room not in rows_with_room:
                insort(rooms, room)
            rows_with_room.setdefault(room, []).append(row)
    longest_first = np.argsort(-lengths.astype(np.int64), kind="stable")
    rows = np.repeat(np.array(filled_rows, np.int64), filled_counts)
    return Ragged(longest_first[np.argsort(rows, kind="stable")], offsets_of(np.bincount(rows)))


# MERGED Snapshots to chat data: encode each source, hold some out, mix by weight, pack and store.

# Most chats share their source and their file, so those are held once.
_NAMES = pa.dictionary(pa.int32(), pa.large_string())
_HELD_ORIGINS = ORIGINS.set(0, pa.field("source", _NAMES)).set(1, pa.field("file", _NAMES))
# Rows that the settings leave out, and those that are part of a kept chat.
_NO_LOSS = ("past_max_documents", "not_sampled", "joined_into_chat", "other_branch")
_WARNINGS = {
    "marker_like_text": "spell out a special token, such as </s>. It is kept as ordinary text",
    "reasoning_left_out": "have reasoning that the template leaves out, so it is not trained on",
    "text_beside_call_left_out": "have text beside a tool call that the template leaves out",
    "tools_left_out": "have tools whose definitions the template leaves out",
}


@dataclass(frozen=True)
class _Encoded:
    """What stays in memory of the examples of all sources. Their tokens wait on disk."""

    origins: pa.Table
    lengths: Ids
    targets: Ids
    hashes: NDArray[np.uint64]
    text_hashes: NDArray[np.uint64]
    labels: NDArray[np.bool_]
    end_ids: set[int]
    numbers: Mapping[str, Ids]  # by source: its examples, a row for each that stands alone or for each pair
    counts: dict[str, dict[str, Any]]  # by source


def build_chat_set(
    settings: SFTSettings,
    snapshots: Mapping[str, Snapshot],
    encoder: ChatEncoder,
    folder: Path,
    held_out: HeldOut = NOTHING_HELD_OUT,
) -> dict[str, Any]:
    """Write `folder`, and return the metrics."""
    kind: store.SetKind = getattr(settings, "kind", "sft")
    weights, seed, setting, split_by = settings.sources, settings.seed, settings.key, settings.split_by
    template_name, block_size, tokenizer_path = (
        settings.template,
        settings.block_size,
        Path(settings.tokenizer),
    )
    validation_fraction, template_args = settings.validation_fraction, sorted_keys(settings.template_args)
    shaping = Shaping(
        kind=kind,
        max_tokens=block_size + 1,
        too_long=settings.too_long if kind == "sft" else "drop",
        loss=settings.loss if kind == "sft" else "assistant",
        default_system=settings.default_system,
        split_by=split_by,
    )
    tokenizer = encoder.markers.original
    with atomic_folder(folder) as unfinished, tempfile.TemporaryFile(dir=unfinished) as file:
        spool = store.Spool(unfinished, file)
        found = _encode(
            {name: held_out.keep_out(one) for name, one in snapshots.items()}, encoder, shaping, spool
        )
        unknown = sum(counts["unknown_tokens"] for counts in found.counts.values())
        warn_of_unknown(tokenizer, unknown, int(found.lengths.sum()), f"{setting}.tokenizer")
        splits, by_source = {}, _source_counts(found, weights)
        for split, choice in _choose(found, weights, validation_fraction, seed, shaping, setting).items():
            chosen = np.concatenate(list(choice.values()))
            chosen = chosen[permutation(len(chosen), seed, f"order/{split}")].ravel()
            packed = pack(found.lengths[chosen], shaping.max_tokens)
            packed = packed.take(permutation(len(packed), seed, f"rows/{split}"))
            store.write_split(
                unfinished / split,
                chosen,
                spool=spool,
                lengths=found.lengths,
                dtype=np.dtype("<u2" if tokenizer.vocab_size <= 1 << 16 else "<i4"),
                origins=found.origins,
                packed=packed,
                labels=found.labels if kind == "kto" else None,
            )
            splits[split] = _measure(found, chosen, len(packed), shaping)
            for name, own in choice.items():
                rows = (
                    packed
                    if own.size == len(chosen)
                    else pack(found.lengths[own.ravel()], shaping.max_tokens)
                )
                by_source[name][split] = _measure(found, own.ravel(), len(rows), shaping)
        _warn_of_imbalance(splits["train"], setting)
        about = {**tokenizer.as_metrics(), "template": template_name, "block_size": block_size}
        about |= {"kind": kind, "loss": shaping.loss, "split_by": split_by, **held_out.as_metrics()}
        store.write_manifest(
            unfinished,
            {
                "tokenizer": None if tokenizer_path.is_absolute() else tokenizer.path,
                **about,
                "template_args": dict(template_args or {}),
                # Padding is never a target, so any id will do where the tokenizer names none.
                "pad_id": tokenizer.roles.get("pad", tokenizer.roles.get("eos", 0)),
                "markers": encoder.markers.ids,
                "end_ids": sorted(found.end_ids),
                "sources": {name: own.size for name, own in found.numbers.items()},
                "splits": splits,
            },
        )
    return {**about, "seed": seed, "unknown_tokens": unknown, **splits, "sources": by_source}


def _encode(
    snapshots: Mapping[str, Snapshot], encoder: ChatEncoder, shaping: Shaping, spool: store.Spool
) -> _Encoded:
    origins, arrays, end_ids, numbers, counts, first = [], [], set(), {}, {}, 0
    work = partial(make_examples, encoder=encoder, shaping=shaping)
    holds_gil = encoder.holds_gil or shaping.kind != "sft" or bool(shaping.default_system)
    for name, snapshot in snapshots.items():
        key = f"{encoder.markers.setting}.sources.{name}"
        # Rows that the snapshot left out count too, so that `read` is what the user's files hold.
        tally = Tally(read=snapshot.manifest["read"] - snapshot.manifest["kept"])
        tally.dropped.update(snapshot.manifest["dropped"])
        if shaping.kind == "kto" and tally.dropped["rejected_answer"]:
            raise CorpusmillError(
                f"params.yaml: {key} was read without its {tally.dropped['rejected_answer']} bad answers, "
                "which a KTO set needs. Run `corpusmill sync`, then `dvc repro`, to read it again with them."
            )
        sums = Counter(truncated=0, unknown_tokens=0)
        for examples in chain.from_iterable(snapshot.map(work, name, holds_gil=holds_gil)):
            spool.add(examples.tokens.ids, examples.mask, examples.chats)
            origins.append(origins_of(name, examples.origins, examples.tokens.lengths).cast(_HELD_ORIGINS))
            arrays.append((examples.targets, examples.hashes, examples.text_hashes, examples.labels))
            end_ids.update(examples.end_ids)
            sums.update(truncated=examples.truncated, unknown_tokens=examples.unknown)
            tally.add(examples.tally)
        counts[name] = tally.as_metrics() | dict(sums)
        _tell_user(key, tally, sums["truncated"])
        numbers[name] = first + np.arange(tally.kept * shaping.together).reshape(tally.kept, -1)
        first += numbers[name].size
    table = pa.concat_tables(origins).unify_dictionaries().combine_chunks()
    targets, hashes, text_hashes, labels = map(np.concatenate, zip(*arrays, strict=True))
    return _Encoded(
        table, to_numpy(table["tokens"]), targets, hashes, text_hashes, labels, end_ids, numbers, counts
    )


def _tell_user(key: str, tally: Tally, truncated: int) -> None:
    dropped = +tally.dropped
    reasons = ", ".join(f"{count} {reason}" for reason, count in dropped.most_common())
    if not tally.kept:
        raise CorpusmillError(
            f"params.yaml: {key} gave no examples (dropped: {reasons}). "
            "corpusmill's docs/reference/chat.md explains each reason. "
            "Mend the source, raise block_size if its chats are too long, or remove it."
        )
    lost = sum(count for reason, count in dropped.items() if reason not in _NO_LOSS)
    if lost > tally.kept / 10 or any(reason.startswith("template_") for reason in dropped):
        warn(f"{key}: kept {tally.kept} of {tally.read} rows (dropped: {reasons}).")
    if truncated > tally.kept / 10:
        warn(f"{key}: {truncated} of {tally.kept} chats were cut. Consider a larger block_size.")
    for note, what in _WARNINGS.items():
        if count := tally.noted[note]:
            warn(f"{key}: {count} chats {what}.")


def _warn_of_imbalance(train: dict[str, Any], setting: str) -> None:
    if 0 in (train.get("desirable"), train.get("undesirable")):
        warn(f"{setting}: KTO needs good answers and bad ones, and its train split has only one kind.")
    if train.get("pairs", 0) >= 50 and train["chosen_longer_share"] > 0.75:
        warn(
            f"{setting}: the chosen answer is the longer in {train['chosen_longer_share']:.0%} of the pairs, "
            "so a model may learn just to write more."
        )


def _choose(
    found: _Encoded, weights: Mapping[str, float], fraction: float, seed: int, shaping: Shaping, setting: str
) -> dict[str, dict[str, Ids]]:
    """For each split and source, its rows of `found.numbers`."""
    keys = [found.text_hashes[own[:, 0]] for own in found.numbers.values()]
    aside = choose_validation(keys, fraction, seed)
    # Chats that differ can still give one example, when they are cut or normalized.
    aside = with_likes(
        aside, found.hashes.reshape(-1, shaping.together), np.concatenate(keys), shaping.split_by == "prompt"
    )
    train, validation = {}, {}
    for name, own in found.numbers.items():
        is_aside = aside[own[:, 0] // shaping.together]
        train[name] = own[weighted(np.flatnonzero(~is_aside), weights[name], seed, name)]
        validation[name] = own[is_aside]
    if not any(map(len, train.values())):
        raise CorpusmillError(
            f"params.yaml: {setting} leaves no example to train on. Raise a weight in {setting}.sources, "
            f"or lower {setting}.validation_fraction."
        )
    return {"train": train, "validation": validation}


def _source_counts(found: _Encoded, weights: Mapping[str, float]) -> dict[str, dict[str, Any]]:
    hashes = found.hashes[np.concatenate(list(found.numbers.values()))]
    is_repeat = repeated(scramble(hashes[:, 0]) + hashes[:, -1])
    return {
        name: {
            "weight": weights[name],
            **found.counts[name],
            "duplicates": int(is_repeat[own[:, 0] // own.shape[1]].sum()),
        }
        for name, own in found.numbers.items()
    }


def _measure(found: _Encoded, chosen: Ids, packed_rows: int, shaping: Shaping) -> dict[str, Any]:
    targets = found.targets[chosen]
    tokens, target_tokens = int(found.lengths[chosen].sum()), int(targets.sum())
    figures = {
        "examples": len(chosen),
        "tokens": tokens,
        "target_tokens": target_tokens,
        "packed_rows": packed_rows,
        "target_share": _share(target_tokens, tokens),
        "fill_padded": _share(tokens, len(chosen) * shaping.max_tokens),
        "fill_packed": _share(tokens, packed_rows * shaping.max_tokens),
    }
    if shaping.kind == "dpo":
        pairs, longer = len(chosen) // 2, int((targets[::2] > targets[1::2]).sum())
        figures |= {"pairs": pairs, "chosen_longer": longer, "chosen_longer_share": _share(longer, pairs)}
    if shaping.kind == "kto":
        good = int(found.labels[chosen].sum())
        figures |= {"desirable": good, "undesirable": len(chosen) - good}
    return figures


def _share(part: int, whole: int) -> float:
    return round(part / whole, 6) if whole else 0.0
