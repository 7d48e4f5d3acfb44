"""Build a chat set: make the examples of both splits, mix those to train on by weight, pack and store.

chat/masks.py makes the ids and the loss masks. They wait in a spool on disk, and only a few numbers for each
example stay in memory. So a set may be larger than memory, at the cost of writing its tokens twice.
"""

import tempfile
from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from corpusmill.artifacts.validation import ValidationChats, count_as_used
from corpusmill.chat.encoder import ChatEncoder, sorted_keys
from corpusmill.chat.masks import Examples, ValidationKeys, make_examples
from corpusmill.chat.roles import warn_of_template_losses
from corpusmill.core.arrays import (
    Flags,
    Ids,
    Ragged,
    earlier_copies,
    offsets_of,
    permutation,
    scramble,
    to_numpy,
    weighted,
)
from corpusmill.core.documents import Tally
from corpusmill.core.errors import CorpusmillError, warn
from corpusmill.core.files import atomic_folder
from corpusmill.core.origins import ORIGINS, origins_of
from corpusmill.core.snapshots import Snapshot
from corpusmill.matching.held_out import HeldOut
from corpusmill.settings.artifacts import ChatSetSettings, SFTSettings
from corpusmill.sft import store
from corpusmill.tokens.tokenizer import refuse_skipped_text, refuse_unknown

# Most chats share their source and their file, so those are held once.
_NAMES = pa.dictionary(pa.int32(), pa.large_string())
_HELD_ORIGINS = ORIGINS.set(0, pa.field("source", _NAMES)).set(1, pa.field("file", _NAMES))
# The drops that the user did not ask for, by what mends them. Filters, budgets and held-out text are no loss.
_TOO_LONG = ("too_long", "no_target_in_block")
_UNUSABLE = (
    *("not_a_chat", "no_prompt", "no_answer", "no_rejected_answer", "no_label", "equal_answers"),
    *("different_prompts", "non_text_content", "unsupported_weight", "unknown_role", "unclosed_turn"),
    *("malformed_turn", "malformed_tool_call", "malformed_template_args", "nested_too_deep"),
    *("unplaced_choices", "unplaced_passage", "unplaced_answer"),
)
_NOTABLE_SHARE = 0.1  # of the kept chats. Dropping or cutting more than this brings a warning
# A warning comes if the chosen answer is the longer in over this share of at least so many pairs.
_LENGTH_BIAS, _ENOUGH_PAIRS = 0.75, 50


@dataclass(frozen=True)
class _Index:
    """What stays in memory of each example in the spool. `Examples` describes the arrays."""

    origins: pa.Table
    lengths: Ids
    targets: Ids
    hashes: NDArray[np.uint64]
    labels: Flags
    end_ids: set[int]
    groups: Mapping[str, Ids]  # by source, the numbers of its examples: a row for each one, or for each pair
    validation: Mapping[str, int]  # by source, how many of its first groups are the validation split's
    counts: dict[str, dict[str, Any]]  # by source, for the metrics


def build_chat_set(
    settings: SFTSettings,
    sources: Mapping[str, Snapshot],
    encoder: ChatEncoder,
    folder: Path,
    held_out: HeldOut,
    validation: ValidationChats,
) -> dict[str, Any]:
    """Write `folder`, and return the metrics."""
    settings, tokenizer = _as_chat_set(settings), encoder.markers.original
    sources = {name: held_out.keep_out(snapshot) for name, snapshot in sources.items()}
    about = {
        **tokenizer.as_metrics(),
        "template": encoder.name,
        **{name: getattr(settings, name) for name in ("block_size", "kind", "loss", "split_by")},
        **held_out.as_metrics(),
    }
    with atomic_folder(folder) as unfinished, tempfile.TemporaryFile(dir=unfinished) as file:
        spool = store.Spool(unfinished, file)
        index = _spool_examples(sources, validation, encoder, settings, spool)
        for source in sources.values():
            refuse_skipped_text(tokenizer, source)
        unknown = sum(counts["unknown_tokens"] for counts in index.counts.values())
        refuse_unknown(tokenizer, unknown, int(index.lengths.sum()), f"{settings.key}.tokenizer")
        splits, by_source = {}, _source_metrics(index, settings)
        for split, groups in _split_and_weigh(index, settings).items():
            chosen = np.concatenate(list(groups.values()))
            chosen = chosen[permutation(len(chosen), settings.seed, f"order/{split}")].ravel()
            packed = pack(index.lengths[chosen], settings.block_size + 1)
            store.write_split(
                unfinished / split,
                chosen,
                spool=spool,
                lengths=index.lengths,
                dtype=tokenizer.id_dtype,
                origins=index.origins,
                packed=packed.take(permutation(len(packed), settings.seed, f"rows/{split}")),
                labels=index.labels if settings.kind == "kto" else None,
            )
            splits[split] = _measure(index, chosen, len(packed), settings)
            for name, own in groups.items():  # each source is measured as if it were packed alone
                is_all = own.size == len(chosen)
                alone = packed if is_all else pack(index.lengths[own.ravel()], settings.block_size + 1)
                by_source[name][split] = _measure(index, own.ravel(), len(alone), settings)
        _warn_of_imbalance(splits["train"], settings.key)
        manifest = {
            "tokenizer": None if Path(settings.tokenizer).is_absolute() else tokenizer.path,
            **about,
            "too_long": settings.too_long,
            "template_args": sorted_keys(settings.template_args),
            # Padding is never a target, so any id will do where the tokenizer names none.
            "pad_id": tokenizer.roles.get("pad", tokenizer.roles.get("eos", 0)),
            "markers": encoder.markers.ids,
            "end_ids": sorted(index.end_ids),
            "sources": {name: own.size for name, own in index.groups.items()},
            "splits": splits,
        }
        store.write_manifest(unfinished, manifest)
    return {**about, "seed": settings.seed, "unknown_tokens": unknown, **splits, "sources": by_source}


def _as_chat_set(settings: SFTSettings) -> ChatSetSettings:
    """Return the settings that apply. `sft` is a chat set of the default kind."""
    chat_set = ChatSetSettings.model_construct(**dict(settings)).at(settings.key)
    if chat_set.kind == "sft":
        return chat_set
    # A preference judges its whole answer, so that is never cut, and is all that the mask covers.
    return chat_set.model_copy(update={"too_long": "drop", "loss": "assistant"})


def _spool_examples(
    sources: Mapping[str, Snapshot],
    validation: ValidationChats,
    encoder: ChatEncoder,
    settings: ChatSetSettings,
    spool: store.Spool,
) -> _Index:
    """Make the examples of each source in turn, and append them to the spool."""
    origins, arrays, end_ids, groups, counts, first = [], [], set(), {}, {}, 0
    work = partial(make_examples, encoder=encoder, settings=settings)
    holds_gil = encoder.holds_gil or settings.kind != "sft" or bool(settings.default_system)

    def examples_of(source: Snapshot, avoided: ValidationKeys | None = None) -> Iterator[Examples]:
        # Only a published template takes much longer than storing what it gives.
        return chain.from_iterable(
            source.map(
                partial(work, avoided=avoided), source.name, holds_gil=holds_gil, remember=encoder.holds_gil
            )
        )

    held = {name: list(examples_of(chats)) for name, chats in validation.sources.items()}
    avoided = _keys_of([examples for some in held.values() for examples in some], validation.prompts)
    for name in dict.fromkeys([*sources, *held]):
        key, tally, made = f"{settings.key}.validation", Tally(), iter(held.get(name, ()))
        if name in sources:
            key, snapshot = f"{settings.key}.sources.{name}", sources[name]
            # Rows that the snapshot left out count too, so that `read` is what the user's files hold.
            tally.read = snapshot.manifest["read"] - snapshot.manifest["kept"]
            tally.dropped.update(snapshot.manifest["dropped"])
            count_as_used(tally, len(validation.sources.get(name, ())))
            made = chain(made, examples_of(snapshot, avoided))
        if settings.kind == "kto" and tally.dropped["rejected_answer"]:
            raise CorpusmillError(
                f"params.yaml: {key} was read without its {tally.dropped['rejected_answer']} bad answers, "
                "which a KTO set needs. Run `corpusmill build` to read it again with them."
            )
        sums = Counter(truncated=0, unknown_tokens=0)
        for examples in made:
            spool.add(examples.tokens.ids, examples.mask, examples.chats)
            origins.append(origins_of(name, examples.origins, examples.tokens.lengths).cast(_HELD_ORIGINS))
            arrays.append((examples.targets, examples.hashes, examples.labels))
            end_ids.update(examples.end_ids)
            sums.update(truncated=examples.truncated, unknown_tokens=examples.unknown)
            tally.add(examples.tally)
        counts[name] = tally.as_metrics() | dict(sums)
        _report_losses(key, tally, sums["truncated"])
        groups[name] = first + np.arange(tally.kept * store.group_size(settings.kind)).reshape(tally.kept, -1)
        first += groups[name].size
    table = pa.concat_tables(origins).unify_dictionaries().combine_chunks()
    targets, hashes, labels = map(np.concatenate, zip(*arrays, strict=True))
    sizes = {name: sum(examples.tally.kept for examples in held.get(name, ())) for name in groups}
    return _Index(table, to_numpy(table["tokens"]), targets, hashes, labels, end_ids, groups, sizes, counts)


def _keys_of(validation: list[Examples], prompts: NDArray[np.uint64]) -> ValidationKeys:
    hashes = np.concatenate([prompts[:0], *(examples.hashes for examples in validation)])
    split_keys = np.concatenate([prompts[:0], *(examples.split_keys for examples in validation)])
    return ValidationKeys(prompts, hashes, split_keys)


def _split_and_weigh(index: _Index, settings: ChatSetSettings) -> dict[str, dict[str, Ids]]:
    """Return each source's rows of `index.groups` for each split. Weights apply to `train` alone."""
    train, validation = {}, {}
    for name, own in index.groups.items():
        held, weight = index.validation[name], settings.sources.get(name, 0)
        train[name] = own[weighted(np.arange(held, len(own)), weight, settings.seed, name)]
        validation[name] = own[:held]
    if not any(map(len, train.values())):
        raise CorpusmillError(
            f"params.yaml: {settings.key} leaves no example to train on. Raise a weight in "
            f"{settings.key}.sources, or lower {settings.key}.validation_fraction."
        )
    return {"train": train, "validation": validation}


def pack(lengths: Ids, capacity: int) -> Ragged:
    """Pack whole examples into rows of at most `capacity` tokens: ([2, 4, 3], 5) -> [[1], [2, 0]]

    This is best-fit decreasing: longest first, each goes into the fullest row that has room for it. Rows
    are indexed by their free room, so a step searches at most `capacity` values, however many rows there are.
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


def _source_metrics(index: _Index, settings: ChatSetSettings) -> dict[str, dict[str, Any]]:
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


def _measure(index: _Index, chosen: Ids, packed_rows: int, settings: ChatSetSettings) -> dict[str, Any]:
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


def _report_losses(key: str, tally: Tally, truncated: int) -> None:
    """Stop if a source gave nothing, and warn if it lost much, or lost anything to the template."""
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
    too_long = sum(dropped[reason] for reason in _TOO_LONG)
    if too_long + truncated > tally.kept * _NOTABLE_SHARE:
        warn(f"{key}: {too_long} chats are too long to keep, and {truncated} were cut. Raise block_size.")
    if sum(dropped[reason] for reason in _UNUSABLE) > tally.kept * _NOTABLE_SHARE:
        counts = ", ".join(f"{dropped[reason]} {reason}" for reason in _UNUSABLE if dropped[reason])
        warn(
            f"{key}: some rows give no example ({counts}). corpusmill's docs/reference/chat.md explains why."
        )


def _warn_of_imbalance(train: dict[str, Any], key: str) -> None:
    if 0 in (train.get("desirable"), train.get("undesirable")):
        warn(f"{key}: KTO needs good answers and bad ones, and its train split has only one kind.")
    if train.get("pairs", 0) >= _ENOUGH_PAIRS and train["chosen_longer_share"] > _LENGTH_BIAS:
        warn(
            f"{key}: the chosen answer is the longer in {train['chosen_longer_share']:.0%} of the pairs, "
            "so a model may learn just to write more."
        )
