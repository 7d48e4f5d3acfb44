"""Checks of chat data."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from corpusmill.audit.verify import tokens
from corpusmill.audit.verify.headers import Headers
from corpusmill.audit.verify.subject import Check, Subject, compare, expect, expect_setting
from corpusmill.core.arrays import Ids, Ragged, offsets_of
from corpusmill.sft.store import open_split


def shape(subject: Subject) -> str:
    manifest, settings = subject.contents.manifest, subject.params.sft
    expect_setting("sft.block_size", settings.block_size, manifest["block_size"])
    expect_setting("sft.template", settings.template, manifest["template"])
    tokens.expect_dtype(subject, "uint16" if manifest["vocab_size"] <= 1 << 16 else "int32")
    for part in _parts(subject):
        expect(part.mask.dtype == np.uint8, f"Its mask is {part.mask.dtype}, and should be uint8.")
        part.refuse(part.starts[part.rows.lengths > settings.block_size + 1], "is longer than the block")
    examples = " and ".join(f"{found.rows:,} {name}" for name, found in reversed(subject.scans.items()))
    return f"{examples} examples, of at most {settings.block_size + 1} tokens"


def masks(subject: Subject) -> str:
    manifest = subject.contents.manifest
    for part in _parts(subject):
        ids, target = part.rows.ids, part.mask > 0
        part.refuse(np.flatnonzero(part.mask > 1), "has a mask value other than 0 and 1")
        part.refuse(part.starts[target[part.starts]], "has its first token as a target")
        is_end = np.isin(ids, manifest["end_ids"], kind="table")
        is_marker = np.isin(ids, list(manifest["markers"].values()), kind="table")
        part.refuse(np.flatnonzero(target & is_marker & ~is_end), "has a target marker that ends no answer")
        stops_short = target & ~is_end & ~np.append(target[1:], False)
        if subject.params.sft.too_long == "truncate":
            stops_short[part.rows.offsets[1:][part.rows.lengths > manifest["block_size"]] - 1] = False
        part.refuse(np.flatnonzero(stops_short), "has targets that stop before their turn's end marker")
    return "targets run to their turn's end marker, or to where the block cuts them"


def answers(subject: Subject) -> str:
    manifest, count = subject.contents.manifest, 0
    headers = Headers.of(subject.tokenizer, manifest["template"], manifest["markers"])
    strays = set(manifest["end_ids"]) - headers.end_ids
    expect(not strays, f"Its manifest says that {sorted(strays)} end an answer, but the template doesn't.")
    for part in _parts(subject):
        target = part.mask > 0
        goes_on = target & ~np.isin(part.rows.ids, manifest["end_ids"], kind="table")
        starts = np.flatnonzero(target[1:] & ~goes_on[:-1]) + 1
        part.refuse(headers.misplaced(part.rows, starts), "has targets that don't start where an answer does")
        count += len(starts)
    return f"each of {count:,} runs of targets starts right after the assistant's header"


def targets(subject: Subject) -> str:
    for part in _parts(subject):
        part.refuse(part.starts[np.maximum.reduceat(part.mask, part.starts) == 0], "has no target")
    return "every example has at least one"


def packing(subject: Subject) -> str:
    rows, capacity = 0, subject.contents.manifest["block_size"] + 1
    for name in subject.contents.splits:
        split = open_split(subject.path, name)
        order, bounds = split.packed.ids, split.packed.offsets
        is_whole = bounds[0] == 0 and bounds[-1] == len(order) and (np.diff(bounds) > 0).all()
        expect(
            is_whole and (np.sort(order) == np.arange(len(split))).all(),
            f"The packed rows of {name} don't hold each example once.",
        )
        too_long = np.flatnonzero(np.diff(offsets_of(split.tokens.lengths[order])[bounds]) > capacity)
        expect(len(too_long) == 0, f"{len(too_long):,} packed rows of {name} have over {capacity} tokens.")
        rows += len(split.packed)
    return f"{rows:,} rows hold each example once, in at most {capacity} tokens"


def counts(subject: Subject) -> str:
    found = {}
    for name in subject.contents.splits:
        split = open_split(subject.path, name)
        found[f"{name}.examples"], found[f"{name}.tokens"] = len(split), len(split.tokens.ids)
        found[f"{name}.target_tokens"] = int(np.count_nonzero(split.mask.ids))
        found[f"{name}.packed_rows"] = len(split.packed)
    compare(subject.path / "manifest.json", subject.contents.manifest["splits"], found)
    for name in subject.contents.splits:
        listed = open_split(subject.path, name).origins()["source"].value_counts().to_pylist()
        examples = dict.fromkeys(subject.params.sft.sources, 0) | {n["values"]: n["counts"] for n in listed}
        found |= {f"sources.{source}.{name}.examples": count for source, count in examples.items()}
    for source, weight in subject.params.sft.sources.items():
        kept = subject.metrics["sources"].get(source, {}).get("kept", 0)
        due = round(weight * (kept - found[f"sources.{source}.validation.examples"]))
        there = found[f"sources.{source}.train.examples"]
        expect(due == there, f"At weight {weight}, {source} should give {due} examples, not {there}.")
    return compare(subject.metrics_path, subject.metrics, found)


class _Part:
    """Some examples of one split."""

    def __init__(self, split: str, first: int, rows: Ragged, mask: Ids) -> None:
        self.split, self.first, self.rows, self.mask = split, first, rows, mask
        self.starts: NDArray[np.int64] = rows.offsets[:-1]

    def refuse(self, positions: Ids, problem: str) -> None:
        example = self.first + np.searchsorted(self.starts, positions.min(initial=1 << 62), side="right") - 1
        expect(len(positions) == 0, f"Example {example} of {self.split} {problem}.")


def _parts(subject: Subject) -> Iterator[_Part]:
    for name, split in subject.contents.splits.items():
        assert split.mask is not None
        first = position = 0
        for rows in split.batches():
            yield _Part(name, first, rows, split.mask[position : position + len(rows.ids)])
            first, position = first + len(rows), position + len(rows.ids)


CHECKS: dict[str, Check] = {
    "intact": tokens.intact,
    "shape": shape,
    "tokenizer": tokens.tokenizer,
    "ids": tokens.ids,
    "masks": masks,
    "answers": answers,
    "targets": targets,
    "packing": packing,
    "validation": tokens.validation,
    "origins": tokens.origins,
    "counts": counts,
}
