"""Check chat data: its shapes, masks, pairs, packing and counts."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from corpusmill.chat.chat import prompts_of
from corpusmill.chat.rendering import chat_template_for
from corpusmill.core.arrays import Ids, Ragged, digests, offsets_of, text_buffers
from corpusmill.core.errors import CorpusmillError
from corpusmill.curate.drops import read_dropped
from corpusmill.sft import store
from corpusmill.verify import Failed, NotAsked, Skipped, Warned, expect
from corpusmill.verify.leaks import REBUILD_OLD, held_out_of_tokens, within_scored
from corpusmill.verify.masks import Headers, compare_with_transformers
from corpusmill.verify.subject import (
    Check,
    Subject,
    compare,
    expect_dtype,
    expect_setting,
    ids_in_vocabulary,
    origin_lengths,
    tokenizer_hash,
    tokens_intact,
    validation_apart,
)

# What the manifest of the first release leaves out.
_OLD_MANIFEST = {"kind": "sft", "loss": "assistant", "split_by": "chat", "template_args": {}}


def shape(subject: Subject) -> str:
    """Check the manifest against the settings, and the dtypes and lengths of the examples."""
    manifest, settings, key = _manifest(subject), subject.settings, subject.output.entry.key
    names = ["block_size", "template_args", "kind"]
    if "split_by" in settings.model_fields_set:  # Earlier releases had another default.
        names.append("split_by")
    if settings.template != "auto":
        names.append("template")
    if manifest["kind"] == "sft":
        names.append("loss")
    for name in names:
        expect_setting(f"{key}.{name}", getattr(settings, name, "sft"), manifest[name])
    expect_dtype(subject, "uint16" if manifest["vocab_size"] <= 1 << 16 else "int32")
    for part in _batches(subject):
        expect(part.mask.dtype == np.uint8, f"Its mask is {part.mask.dtype}, and should be uint8.")
        part.refuse(part.starts[part.rows.lengths > settings.block_size + 1], "is longer than the block")
    examples = " and ".join(f"{found.rows:,} {name}" for name, found in reversed(subject.scans.items()))
    return f"{examples} examples, of at most {settings.block_size + 1} tokens"


def masks(subject: Subject) -> str:
    """Check that each run of targets is well formed, and goes on to its turn's end marker."""
    manifest, settings = _manifest(subject), subject.settings
    # Earlier releases did not record the setting, and truncated unless it was written out.
    is_written = "too_long" in settings.model_fields_set
    too_long = settings.too_long if is_written else manifest.get("too_long", "truncate")
    for part in _batches(subject):
        ids, target = part.rows.ids, part.mask > 0
        part.refuse(np.flatnonzero(part.mask > 1), "has a mask value other than 0 and 1")
        part.refuse(part.starts[target[part.starts]], "has its first token as a target")
        if manifest["loss"] == "all":
            part.refuse(np.setdiff1d(np.flatnonzero(~target), part.starts), "has a token that is no target")
            continue
        if manifest["loss"] == "last_turn":
            runs = np.add.reduceat(target & ~np.append(False, target[:-1]), part.starts, dtype=int)
            part.refuse(part.starts[runs > 1], "has targets in more than one turn")
        is_end = np.isin(ids, manifest["end_ids"], kind="table")
        if not _is_published(subject):  # A published template may put markers inside an answer.
            is_marker = np.isin(ids, list(manifest["markers"].values()), kind="table")
            part.refuse(
                np.flatnonzero(target & is_marker & ~is_end), "has a target marker that ends no answer"
            )
        stops_short = target & ~is_end & ~np.append(target[1:], False)
        if too_long == "truncate" and manifest["kind"] == "sft":
            stops_short[part.rows.offsets[1:][part.rows.lengths > manifest["block_size"]] - 1] = False
        part.refuse(np.flatnonzero(stops_short), "has targets that stop before their turn's end marker")
    if manifest["loss"] == "all":
        return "every token but an example's first is a target"
    return "targets run to their turn's end marker, or to where the block cuts them"


def answers(subject: Subject) -> str:
    """Check that each run of targets starts where an answer does."""
    manifest, count = _manifest(subject), 0
    if _is_published(subject):
        return compare_with_transformers(list(_splits(subject).values()), subject.tokenizer)
    if manifest["loss"] == "all":
        raise NotAsked
    headers = Headers.of(subject.tokenizer, manifest["template"], manifest["markers"])
    strays = set(manifest["end_ids"]) - headers.end_ids
    expect(not strays, f"Its manifest says that {sorted(strays)} end an answer, but the template doesn't.")
    for part in _batches(subject):
        target = part.mask > 0
        goes_on = target & ~np.isin(part.rows.ids, manifest["end_ids"], kind="table")
        starts = np.flatnonzero(target[1:] & ~goes_on[:-1]) + 1
        part.refuse(headers.misplaced(part.rows, starts), "has targets that don't start where an answer does")
        count += len(starts)
    return f"each of {count:,} runs of targets starts right after the assistant's header"


def targets(subject: Subject) -> str:
    for part in _batches(subject):
        part.refuse(part.starts[np.maximum.reduceat(part.mask, part.starts) == 0], "has no target")
    return "every example has at least one"


def pairs(subject: Subject) -> str:
    """Check that each preference pair has one prompt and two different answers."""
    if _manifest(subject)["kind"] != "dpo":
        raise NotAsked
    count = 0
    for split in _splits(subject).values():
        expect(len(split) % 2 == 0, f"{split.folder.name} has half a pair.")
        for index in range(len(split) // 2):
            prompt, chosen, rejected = split.pair(index)
            same_prompt = np.array_equal(prompt, split.example(2 * index + 1)[0][: len(prompt)])
            expect(same_prompt, f"Pair {index} of {split.folder.name} has two different prompts.")
            expect(
                not np.array_equal(chosen, rejected),
                f"Pair {index} of {split.folder.name} has equal answers.",
            )
        count += len(split) // 2
    return f"each of {count:,} pairs has one prompt and two different answers"


def prompts(subject: Subject) -> str:
    """Check that no validation prompt is in the train split. Only warn if the split is by chat."""
    if len(_splits(subject)["validation"]) == 0:
        raise NotAsked
    held = _prompt_hashes(subject, "validation")
    if shared := len(held & _prompt_hashes(subject, "train")):
        found = f"{shared:,} of its {len(held):,} validation prompts are in the train split too"
        expect(_manifest(subject)["split_by"] != "prompt", f"{found}.")
        raise Warned(f"{found}, with other answers. Build it with `split_by: prompt`, the default.")
    return f"none of its {len(held):,} validation prompts is in the train split"


def other_prompts(subject: Subject) -> str:
    """Check that the train split has no validation prompt of another chat set that is split by prompt."""
    others = []
    for other in subject.others("sft"):
        with suppress(Skipped, CorpusmillError):  # Its own checks say what is wrong.
            if _manifest(other)["split_by"] == "prompt" and (held := _prompt_hashes(other, "validation")):
                others.append((other.name, held))
    if not others:
        raise NotAsked
    trained = _prompt_hashes(subject, "train")
    for name, held in others:
        if shared := len(held & trained):
            found = f"It trains on {shared:,} of the {len(held):,} validation prompts of {name}"
            expect(subject.scored.predates_set_aside, f"{found}.")
            raise Warned(f"{found}, {REBUILD_OLD}")
    return f"it trains on no validation prompt of {', '.join(name for name, _ in others)}"


def packing(subject: Subject) -> str:
    """Check that the packed rows hold each example once, and fit the block."""
    rows, capacity = 0, subject.contents.manifest["block_size"] + 1
    for name, split in _splits(subject).items():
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
    """Check the counts in the manifest and the metrics, and that each source has its weight."""
    found, splits = {}, _splits(subject)
    for name, split in splits.items():
        found[f"{name}.examples"], found[f"{name}.tokens"] = len(split), len(split.tokens.ids)
        found[f"{name}.target_tokens"] = int(np.count_nonzero(split.mask.ids))
        found[f"{name}.packed_rows"] = len(split.packed)
        if split.kind == "dpo":
            answers = np.add.reduceat(split.mask.ids, split.mask.offsets[:-1], dtype=np.int64)
            found[f"{name}.pairs"] = len(split) // 2
            found[f"{name}.chosen_longer"] = int((answers[::2] > answers[1::2]).sum())
        if (labels := split.labels) is not None:
            found[f"{name}.desirable"], found[f"{name}.undesirable"] = int(labels.sum()), int((~labels).sum())
    compare(subject.path / "manifest.json", subject.contents.manifest["splits"], found)
    for name, split in splits.items():
        examples = dict.fromkeys(subject.settings.sources, 0) | _examples_by_source(split)
        found |= {f"sources.{source}.{name}.examples": count for source, count in examples.items()}
    size, wanted = store.group_size(splits["train"].kind), subject.settings.examples
    due, taken = {}, {}
    for source, weight in subject.settings.sources.items():
        kept = subject.metrics["sources"].get(source, {}).get("kept", 0)
        due[source] = weight * (kept - found[f"sources.{source}.validation.examples"] // size)
        taken[source] = found[f"sources.{source}.train.examples"] // size
    if wanted:
        distinct = len(np.unique(splits["train"].chat_numbers())) // size
        expect(distinct == sum(taken.values()) == wanted, f"It should train on {wanted} different examples.")
        due = {source: share * wanted / sum(due.values()) for source, share in due.items()}
    for source, count in taken.items():
        is_due = abs(count - due[source]) < 1 if wanted else count == round(due[source])
        expect(is_due, f"By its weight, {source} should give {round(due[source])} examples, not {count}.")
    if (dropped := subject.contents.manifest.get("dropped")) is not None:
        listed = Counter(entry["reason"] for entry in read_dropped(subject.path))
        expect(listed == Counter(dropped), "Its list of dropped chats has other counts than its manifest.")
    return subject.expect_metrics(found)


def _prompt_hashes(subject: Subject, split: str) -> set[int]:
    if "sources" not in subject.contents.manifest:
        raise Skipped("It was built before chat data held its chats. `dvc repro -f` builds it again.")
    parts = (digests(*text_buffers(prompts_of(chats["turns"]))) for chats in store.stored_chats(subject.path))
    hashes = np.frombuffer(b"".join(map(b"".join, parts)), "<u8")[::2]
    return set(hashes[_splits(subject)[split].chat_numbers()].tolist())


def _examples_by_source(split: store.ChatSplit) -> dict[str, int]:
    """Count by the stored chats if there are any, as origins name the sources behind a mix."""
    if (sources := split.manifest.get("sources")) is None:
        return {n["values"]: n["counts"] for n in split.origins()["source"].value_counts().to_pylist()}
    bounds = np.searchsorted(np.sort(split.chat_numbers()), offsets_of(list(sources.values())))
    return dict(zip(sources, np.diff(bounds).tolist(), strict=True))


def _manifest(subject: Subject) -> dict[str, Any]:
    return _OLD_MANIFEST | subject.contents.manifest


def _splits(subject: Subject) -> dict[str, store.ChatSplit]:
    return {name: store.open_split(subject.path, name, any_kind=True) for name in subject.contents.splits}


def _is_published(subject: Subject) -> bool:
    """Tell whether a template other than ours wrote the set, and the set still holds its chats."""
    manifest = subject.contents.manifest
    if manifest["template"] != "tokenizer" or "sources" not in manifest:
        return False
    return bool(subject.tokenizer.config.get("chat_template") != chat_template_for(list(manifest["markers"])))


class _Examples:
    """A batch of examples of one split, with their mask."""

    def __init__(self, split: str, first: int, rows: Ragged, mask: Ids) -> None:
        self.split, self.first, self.rows, self.mask = split, first, rows, mask
        self.starts: NDArray[np.int64] = rows.offsets[:-1]

    def refuse(self, positions: Ids, problem: str) -> None:
        """Fail if there are any positions, and name the first example that holds one."""
        if len(positions):
            example = self.first + np.searchsorted(self.starts, positions.min(), side="right") - 1
            raise Failed(f"Example {example} of {self.split} {problem}.")


def _batches(subject: Subject) -> Iterator[_Examples]:
    for name, split in subject.contents.splits.items():
        assert split.mask is not None
        first = 0
        for position, rows in split.placed_batches():
            yield _Examples(name, first, rows, split.mask[position : position + len(rows.ids)])
            first += len(rows)


CHECKS: dict[str, Check] = {
    "intact": tokens_intact,
    "shape": shape,
    "tokenizer": tokenizer_hash,
    "ids": ids_in_vocabulary,
    "masks": masks,
    "answers": answers,
    "targets": targets,
    "pairs": pairs,
    "packing": packing,
    "validation": validation_apart,
    "scored": within_scored,
    "prompts": prompts,
    "other_sets": other_prompts,
    "origins": origin_lengths,
    "counts": counts,
    "held_out": held_out_of_tokens,
}
