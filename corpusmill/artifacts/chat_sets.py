"""Build a chat set: make the examples of both splits, mix those to train on by weight, pack and store.

chat/masks.py makes the ids and the loss masks. They wait in a spool on disk, and only a few numbers for each
example stay in memory. So a set may be larger than memory, at the cost of writing its tokens twice.
"""

import tempfile
from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Iterator, Mapping
from fractions import Fraction
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from corpusmill.artifacts import chat_counts
from corpusmill.artifacts.chat_counts import DropList, Index
from corpusmill.artifacts.validation import ValidationChats, count_as_used
from corpusmill.bpe.gigatoken import return_free_memory
from corpusmill.chat.encoder import ChatEncoder, sorted_keys
from corpusmill.chat.masks import Examples, ValidationKeys, make_examples
from corpusmill.core.arrays import Ids, Ragged, offsets_of, permutation, to_numpy
from corpusmill.core.documents import Tally
from corpusmill.core.errors import CorpusmillError
from corpusmill.core.files import atomic_folder
from corpusmill.core.origins import ORIGINS, origins_of
from corpusmill.core.parallel import PIECES_WORTH_PROCESSES
from corpusmill.core.snapshots import Snapshot
from corpusmill.curate.drops import DROPPED
from corpusmill.matching.held_out import HeldOut
from corpusmill.settings.artifacts import ChatSetSettings, SFTSettings
from corpusmill.sft import store
from corpusmill.tokens.tokenizer import forget_engines, refuse_skipped_text, refuse_unknown

# Most chats share their source and their file, so those are held once.
_NAMES = pa.dictionary(pa.int32(), pa.large_string())
_HELD_ORIGINS = ORIGINS.set(0, pa.field("source", _NAMES)).set(1, pa.field("file", _NAMES))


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
    for source in sources.values():
        refuse_skipped_text(encoder.markers.tokenizer, source)
    about = {
        **tokenizer.as_metrics(),
        "template": encoder.name,
        **{name: getattr(settings, name) for name in ("block_size", "kind", "loss", "split_by")},
        **held_out.as_metrics(),
    }
    with atomic_folder(folder) as unfinished, tempfile.TemporaryFile(dir=unfinished) as file:
        spool = store.Spool(unfinished, file)
        with (unfinished / DROPPED).open("wb") as listing:
            drops = DropList(listing)
            index = _spool_examples(sources, validation, held_out, encoder, settings, spool, drops)
        unknown = sum(counts["unknown_tokens"] for counts in index.counts.values())
        refuse_unknown(tokenizer, unknown, int(index.lengths.sum()), f"{settings.key}.tokenizer")
        splits, examples, by_source = {}, {}, chat_counts.by_source(index, settings)
        for split, groups in _split_and_weigh(index, settings).items():
            chosen = np.concatenate(list(groups.values()))
            chosen = chosen[permutation(len(chosen), settings.seed, f"order/{split}")].ravel()
            examples[split], packed = chosen, pack(index.lengths[chosen], settings.block_size + 1)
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
            splits[split] = chat_counts.measure(index, chosen, len(packed), settings)
            for name, own in groups.items():  # each source is measured as if it were packed alone
                is_all = own.size == len(chosen)
                alone = packed if is_all else pack(index.lengths[own.ravel()], settings.block_size + 1)
                by_source[name][split] = chat_counts.measure(index, own.ravel(), len(alone), settings)
        np.save(unfinished / store.LENGTHS, index.uncut_lengths.astype("<i8"))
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
            "dropped": drops.by_reason(),
            "measured_chats": len(index.uncut_lengths),
        }
        store.write_manifest(unfinished, manifest)
    metrics = {**about, "seed": settings.seed, "unknown_tokens": unknown, **splits, "sources": by_source}
    metrics["origins"] = chat_counts.by_origin(index, examples, drops, settings)
    chat_counts.warn_of_block(metrics, index, settings)
    chat_counts.warn_of_splits(metrics, settings)
    return metrics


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
    held_out: HeldOut,
    encoder: ChatEncoder,
    settings: ChatSetSettings,
    spool: store.Spool,
    drops: DropList,
) -> Index:
    """Make the examples of each source in turn, and append them to the spool."""
    origins, arrays, end_ids, groups, counts, first = [], [], set(), {}, {}, 0
    holds_gil = encoder.holds_gil or settings.kind != "sft" or bool(settings.default_system)

    def examples_of(
        name: str, source: Snapshot, rows: Ids | None = None, avoided: ValidationKeys | None = None
    ) -> Iterator[Examples]:
        """Yield a source's examples, and list its drops. `rows` has each document's row in the snapshot."""
        work = partial(make_examples, encoder=encoder, settings=settings, avoided=avoided)
        if holds_gil and len(source.pieces) >= PIECES_WORTH_PROCESSES:
            forget_engines()  # The workers have their own, and these may be most of this process's memory.
        # Only a published template takes much longer than storing what it gives.
        made = source.map(work, source.name, holds_gil=holds_gil, remember=encoder.holds_gil)
        for piece, some in zip(source.pieces, made, strict=True):
            for examples in some:
                drops.add(
                    name, examples.drops, examples.drop_origins, None if rows is None else rows[piece.first :]
                )
                yield examples
            if holds_gil:
                return_free_memory()

    held = {name: list(examples_of(name, chats)) for name, chats in validation.sources.items()}
    avoided = ValidationKeys.of([examples for some in held.values() for examples in some], validation.prompts)
    for name in dict.fromkeys([*sources, *held]):
        key, tally, made = f"{settings.key}.validation", Tally(), iter(held.get(name, ()))
        if name in sources:
            key, scored = f"{settings.key}.sources.{name}", dict[int, str]()
            snapshot = held_out.keep_out(sources[name], listed=scored)
            drops.add_scored(name, sources[name], scored, held.get(name, []))
            # Rows that the snapshot left out count too, so that `read` is what the user's files hold.
            tally.read = snapshot.manifest["read"] - snapshot.manifest["kept"]
            tally.dropped.update(snapshot.manifest["dropped"])
            count_as_used(tally, len(validation.sources.get(name, ())))
            rows = np.delete(np.arange(len(sources[name])), list(scored))
            made = chain(made, examples_of(name, snapshot, rows, avoided))
        if settings.kind == "kto" and tally.dropped["rejected_answer"]:
            raise CorpusmillError(
                f"params.yaml: {key} was read without its {tally.dropped['rejected_answer']} bad answers, "
                "which a KTO set needs. Run `corpusmill build` to read it again with them."
            )
        sums = Counter(truncated=0, unknown_tokens=0)
        for examples in made:
            spool.add(examples.tokens.ids, examples.mask, examples.chats)
            origins.append(origins_of(name, examples.origins, examples.tokens.lengths).cast(_HELD_ORIGINS))
            arrays.append((examples.targets, examples.hashes, examples.labels, examples.uncut_lengths))
            end_ids.update(examples.end_ids)
            sums.update(truncated=examples.truncated, unknown_tokens=examples.unknown)
            tally.add(examples.tally)
        counts[name] = tally.as_metrics() | dict(sums)
        chat_counts.report_losses(key, tally)
        groups[name] = first + np.arange(tally.kept * store.group_size(settings.kind)).reshape(tally.kept, -1)
        first += groups[name].size
    table = pa.concat_tables(origins).unify_dictionaries().combine_chunks()
    targets, hashes, labels, uncut = map(np.concatenate, zip(*arrays, strict=True))
    sizes = {name: sum(examples.tally.kept for examples in held.get(name, ())) for name in groups}
    return Index(
        table, to_numpy(table["tokens"]), targets, hashes, labels, uncut, end_ids, groups, sizes, counts
    )


def _split_and_weigh(index: Index, settings: ChatSetSettings) -> dict[str, dict[str, Ids]]:
    """Return each source's rows of `index.groups` for each split. Weights apply to `train` alone."""
    train, validation = {}, {name: own[: index.validation[name]] for name, own in index.groups.items()}
    sizes = {name: len(own) - index.validation[name] for name, own in index.groups.items()}
    counts = {name: round(weight * sizes[name]) for name, weight in settings.sources.items()}
    if settings.examples:
        counts = _shares_of(settings.examples, sizes, settings)
    if not any(counts.values()):
        raise CorpusmillError(
            f"params.yaml: {settings.key} leaves no example to train on. Raise a weight in "
            f"{settings.key}.sources, or lower {settings.key}.validation_fraction."
        )
    for name, own in index.groups.items():
        repeats, rest = divmod(counts.get(name, 0), sizes[name] or 1)
        sample = permutation(sizes[name], settings.seed, f"sample/{name}")[:rest]
        train[name] = own[
            index.validation[name] + np.append(np.tile(np.arange(sizes[name]), repeats), sample)
        ]
    return {"train": train, "validation": validation}


def _shares_of(examples: int, sizes: Mapping[str, int], settings: ChatSetSettings) -> dict[str, int]:
    """Divide `examples` among the sources in proportion to weight × size, so that none has to repeat."""
    weights = {
        name: Fraction(str(weight)) for name, weight in settings.sources.items() if weight * sizes[name]
    }
    total = sum(weight * sizes[name] for name, weight in weights.items())
    if examples > (most := total // max(weights.values(), default=1)):
        there = ", ".join(f"{name} has {sizes[name]:,}" for name in settings.sources)
        raise CorpusmillError(
            f"params.yaml: {settings.key}.examples is {examples:,}, but at these weights the sources give at "
            f"most {most:,} without a repeat: after every drop and the validation split, {there}. "
            "Lower it, or give the set more chats."
        )
    shares = {name: examples * weight * sizes[name] / total for name, weight in weights.items()}
    counts = {name: int(share) for name, share in shares.items()}
    for name in sorted(shares, key=lambda name: counts[name] - shares[name])[
        : examples - sum(counts.values())
    ]:
        counts[name] += 1
    return counts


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
