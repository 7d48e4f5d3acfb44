"""Snapshots to chat data: encode each source, hold some out, mix by weight, pack and store."""

import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from corpusmill.core.arrays import Ids, Ragged, offsets_of, to_arrow, to_numpy
from corpusmill.core.counts import Tally
from corpusmill.core.errors import CorpusmillError, warn
from corpusmill.core.files import atomic_folder
from corpusmill.core.order import permutation
from corpusmill.core.origins import origins_of
from corpusmill.core.snapshots import Piece, Snapshot
from corpusmill.sft import checks, mixing, store
from corpusmill.sft.examples import Examples, make_examples
from corpusmill.sft.jinja import agrees_with_own_template, own_template
from corpusmill.sft.markers import Markers, alias_markers
from corpusmill.sft.packing import pack
from corpusmill.sft.templates import FixedTemplate, Template
from corpusmill.tokens.tokenizer import load_tokenizer


@dataclass(frozen=True)
class _Source:
    """What stays in memory of a source's examples. Their tokens wait on disk."""

    origins: pa.Table
    targets: Ids
    hashes: NDArray[np.uint64]
    text_hashes: NDArray[np.uint64]
    end_ids: set[int]
    counts: dict[str, Any]


def build_sft(
    folder: Path,
    snapshots: Mapping[str, Snapshot],
    weights: Mapping[str, float],
    *,
    tokenizer_path: Path,
    template_name: str,
    block_size: int,
    truncate: bool,
    validation_fraction: float,
    seed: int,
) -> dict[str, Any]:
    """Write `folder`, and return the metrics."""
    tokenizer = load_tokenizer(tokenizer_path, fast=False)
    markers = alias_markers(tokenizer)
    template = _template_named(template_name, markers)
    markers = checks.on_checked_engine(markers, template, snapshots.values())
    checks.warn_if_auto_tokenizer_differs(tokenizer, snapshots.values())
    capacity = block_size + 1
    encode = partial(
        make_examples, template=template, markers=markers, max_tokens=capacity, truncate=truncate
    )
    dtype = np.dtype("<u2" if tokenizer.vocab_size <= 1 << 16 else "<i4")
    with (
        atomic_folder(folder) as unfinished,
        tempfile.TemporaryFile(dir=unfinished) as token_file,
        tempfile.TemporaryFile(dir=unfinished) as mask_file,
    ):
        spool = partial(_spool, token_file, mask_file, dtype)
        sources = {
            name: _encode_source(name, snapshot, encode, spool, holds_gil=template.holds_gil)
            for name, snapshot in snapshots.items()
        }
        choices = _choose(sources, weights, validation_fraction, seed)
        origins = pa.concat_tables(source.origins for source in sources.values())
        lengths = to_numpy(origins["tokens"])
        targets = np.concatenate([source.targets for source in sources.values()])
        tokens = Ragged(np.memmap(token_file, dtype, "r"), offsets_of(lengths))
        mask = Ragged(np.memmap(mask_file, np.uint8, "r"), tokens.offsets)
        measure = partial(_measure, lengths=lengths, targets=targets, capacity=capacity)
        splits, by_source = {}, _source_counts(sources, weights)
        for split, choice in choices.items():
            chosen = np.concatenate(list(choice.values()))
            chosen = chosen[permutation(len(chosen), seed, f"order/{split}")]
            packed = pack(lengths[chosen], capacity)
            packed = packed.take(permutation(len(packed), seed, f"rows/{split}"))
            listed = origins.take(to_arrow(chosen))
            store.write_split(
                unfinished / split, chosen, tokens=tokens, mask=mask, origins=listed, packed=packed
            )
            splits[split] = measure(chosen, len(packed))
            for name, own in choice.items():
                rows = len(packed if len(own) == len(chosen) else pack(lengths[own], capacity))
                by_source[name][split] = measure(own, rows)
        about = {**tokenizer.as_metrics(), "template": template_name, "block_size": block_size}
        store.write_manifest(
            unfinished,
            {
                "tokenizer": None if tokenizer_path.is_absolute() else tokenizer.path,
                **about,
                # Padding is never a target, so any id will do where the tokenizer names none.
                "pad_id": tokenizer.roles.get("pad", tokenizer.roles.get("eos", 0)),
                "markers": markers.ids,
                "end_ids": sorted({token for source in sources.values() for token in source.end_ids}),
                "splits": splits,
            },
        )
    return {**about, "seed": seed, **splits, "sources": by_source}


def _template_named(name: str, markers: Markers) -> Template:
    if name == "tokenizer":
        return own_template(markers)
    template = FixedTemplate(name, markers)
    if not agrees_with_own_template(template):
        warn(
            f"sft.template is {name}, but the chat template of {markers.tokenizer.path} writes other text, "
            "so inference with it would differ from training. To use that one, set sft.template: tokenizer."
        )
    return template


def _spool(token_file: IO[bytes], mask_file: IO[bytes], dtype: np.dtype[Any], examples: Examples) -> None:
    for file, values in ((token_file, examples.tokens.ids.astype(dtype)), (mask_file, examples.mask)):
        file.write(values.data)
        file.flush()


def _encode_source(
    name: str,
    snapshot: Snapshot,
    encode: Callable[[Piece], Examples],
    spool: Callable[[Examples], None],
    *,
    holds_gil: bool,
) -> _Source:
    # Rows that the snapshot left out count too, so that `read` is what the user's files hold.
    tally = Tally(read=snapshot.manifest["read"] - snapshot.manifest["kept"])
    tally.dropped.update(snapshot.manifest["dropped"])
    origins, targets, hashes, text_hashes, end_ids, truncated = [], [], [], [], set(), 0
    for examples in snapshot.map(encode, name, holds_gil=holds_gil):
        spool(examples)
        origins.append(origins_of(name, examples.origins, examples.tokens.lengths))
        targets.append(examples.targets)
        hashes.append(examples.hashes)
        text_hashes.append(examples.text_hashes)
        end_ids.update(examples.end_ids)
        truncated += examples.truncated
        tally.add(examples.tally)
    counts = tally.as_metrics() | {"truncated": truncated}
    _tell_user(name, tally, truncated)
    return _Source(
        pa.concat_tables(origins),
        np.concatenate(targets),
        np.concatenate(hashes),
        np.concatenate(text_hashes),
        end_ids,
        counts,
    )


def _tell_user(name: str, tally: Tally, truncated: int) -> None:
    dropped = +tally.dropped
    reasons = ", ".join(f"{count} {reason}" for reason, count in dropped.most_common())
    if not tally.kept:
        raise CorpusmillError(
            f"params.yaml: sft.sources.{name} gave no examples (dropped: {reasons}). docs/chat.md explains "
            "each reason. Mend the source, raise sft.block_size if its chats are too long, or remove it."
        )
    if dropped.total() - dropped["past_max_documents"] > tally.kept / 10:
        warn(f"sft.sources.{name}: kept {tally.kept} of {tally.read} rows (dropped: {reasons}).")
    if truncated > tally.kept / 10:
        warn(f"sft.sources.{name}: {truncated} of {tally.kept} chats were cut. Consider a larger block_size.")
    if count := tally.noted["marker_like_text"]:
        warn(
            f"sft.sources.{name}: {count} chats spell out a special token, such as <|endoftext|> or </s>. "
            "It is kept as ordinary text."
        )


def _choose(
    sources: Mapping[str, _Source], weights: Mapping[str, float], fraction: float, seed: int
) -> dict[str, dict[str, Ids]]:
    """For each split and source, its examples, numbered through all the sources."""
    held_out = mixing.choose_validation([source.text_hashes for source in sources.values()], fraction, seed)
    # Chats that differ can still give one example, when they are cut or normalized.
    hashes = np.concatenate([source.hashes for source in sources.values()])
    held_out = np.isin(hashes, hashes[held_out])
    train, validation = {}, {}
    for name, own in _numbers(sources).items():
        train[name] = mixing.weighted(own[~held_out[own]], weights[name], seed, name)
        validation[name] = own[held_out[own]]
    if not any(map(len, train.values())):
        raise CorpusmillError(
            "params.yaml: sft leaves no example to train on. Raise a weight in sft.sources, or lower "
            "sft.validation_fraction."
        )
    return {"train": train, "validation": validation}


def _numbers(sources: Mapping[str, _Source]) -> dict[str, Ids]:
    firsts = offsets_of([len(source.hashes) for source in sources.values()])
    return {name: np.arange(firsts[index], firsts[index + 1]) for index, name in enumerate(sources)}


def _source_counts(sources: Mapping[str, _Source], weights: Mapping[str, float]) -> dict[str, dict[str, Any]]:
    is_repeat = mixing.repeated(np.concatenate([source.hashes for source in sources.values()]))
    return {
        name: {"weight": weights[name], **sources[name].counts, "duplicates": int(is_repeat[own].sum())}
        for name, own in _numbers(sources).items()
    }


def _measure(chosen: Ids, packed_rows: int, *, lengths: Ids, targets: Ids, capacity: int) -> dict[str, Any]:
    tokens, target_tokens = int(lengths[chosen].sum()), int(targets[chosen].sum())
    return {
        "examples": len(chosen),
        "tokens": tokens,
        "target_tokens": target_tokens,
        "packed_rows": packed_rows,
        "target_share": _share(target_tokens, tokens),
        "fill_padded": _share(tokens, len(chosen) * capacity),
        "fill_packed": _share(tokens, packed_rows * capacity),
    }


def _share(part: int, whole: int) -> float:
    return round(part / whole, 6) if whole else 0.0
