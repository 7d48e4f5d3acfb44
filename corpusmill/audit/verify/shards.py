"""Checks of trainer shards."""

from functools import partial

import numpy as np

from corpusmill.audit.verify import leaks, tokens
from corpusmill.audit.verify.hashes import file_hash
from corpusmill.audit.verify.outcome import NotAsked, Skipped, expect, pulled
from corpusmill.audit.verify.shard_layouts import LAYOUTS, fingerprint, parts_of
from corpusmill.audit.verify.subject import Check, Subject, compare, expect_setting, held_out_sources
from corpusmill.audit.verify.text import reads_as_text
from corpusmill.core.parallel import thread_map
from corpusmill.core.snapshots import open_snapshot
from corpusmill.project import layout

_INT32_FROM = {"megatron": 65500, "nanochat": 65537}  # entries in the vocabulary


def shape(subject: Subject) -> str:
    manifest, settings, key = subject.contents.manifest, subject.settings, subject.output.entry.key
    expect_setting(f"{key}.format", settings.format, manifest["format"])
    expect_setting(f"{key}.source", settings.source, manifest["source"])
    is_wide = manifest["vocab_size"] >= _INT32_FROM.get(settings.format, 1 << 31)
    tokens.expect_dtype(subject, "int32" if is_wide else "uint16")
    entries = [part.entry for part in parts_of(subject)]
    listed = {name for entry in entries for name in (*entry["files"], *entry.get("text_files", ()))}
    # Trainers take every file that matches a pattern.
    here = (file for pattern in ("*.bin", "*.parquet") for file in subject.path.rglob(pattern))
    strays = sorted({file.relative_to(subject.path).as_posix() for file in here} - listed)
    expect(not strays, f"It holds files that its manifest doesn't list: {', '.join(strays[:5])}.")
    has_validation = bool(
        settings.validation_tokens or held_out_sources(subject.params, subject.contents.held_out)
    )
    expect(has_validation == ("val" in manifest["splits"]), "Its splits are not as set.")
    return f"{len(listed)} {settings.format} files, with {manifest['dtype']} ids"


def file_hashes(subject: Subject) -> str:
    if (recorded := subject.contents.manifest.get("sha256")) is None:
        raise NotAsked  # an earlier release built it, and `checksum` alone covers it
    needed = {name for part in parts_of(subject) for name in part.entry["files"]}
    expect(needed <= recorded.keys(), "shards.json lacks the SHA-256 of a file.")
    found = thread_map(partial(file_hash, algorithm="sha256"), (subject.path / name for name in recorded))
    changed = [name for name, sha256 in zip(recorded, found, strict=True) if sha256 != recorded[name]]
    problem = f"The SHA-256 of {', '.join(changed[:5])} is not that in shards.json."
    expect(not changed, f"{problem} Restore the folder with `dvc checkout --force`.")
    return f"all {len(recorded)} files have the SHA-256 that shards.json gives"


def file_layout(subject: Subject) -> str:
    return LAYOUTS[subject.contents.manifest["format"]](subject)


def delimiters(subject: Subject) -> str:
    token = subject.delimiter
    if subject.tokenizer_path.exists():
        eos = subject.tokenizer.eos_id
        expect(token == eos, f"Its delimiter is {token}, but the tokenizer's end-of-text id is {eos}.")
    for name, split in subject.contents.splits.items():
        edge = "start" if split.delimiter_first else "end"
        expect(len(split), f"{name} is empty.")
        for batch in split.batches(token) if split.offsets is not None else ():
            edges = batch.offsets[:-1] if split.delimiter_first else batch.offsets[1:] - 1
            expect((batch.ids[edges] == token).all(), f"A document of {name} doesn't {edge} with {token}.")
        position = 0 if split.delimiter_first else len(split) - 1
        expect(split.read(position, position + 1)[0] == token, f"{name} doesn't {edge} with {token}.")
    return f"{token} marks each of {sum(found.rows for found in subject.scans.values()):,} documents"


def domains(subject: Subject) -> str:
    """The files in held_out/, which give a loss for each held-out source."""
    contents = subject.contents
    names = held_out_sources(subject.params, contents.held_out)
    if not names and not contents.held_out:
        raise NotAsked
    expect_setting("held_out", names, sorted(contents.held_out))
    if not subject.settings.validation_tokens:
        joined = (batch.ids for name in names for batch in contents.held_out[name].batches())
        is_same = fingerprint(joined) == fingerprint(batch.ids for batch in contents.splits["val"].batches())
        expect(is_same, "Its validation part is not its held_out/ files, one after another.")
    if contents.manifest.get("template"):
        raise Skipped("With a `template`, its held_out/ files are not compared with the documents.")
    for name in names:
        pieces = open_snapshot(pulled(layout.HELD_OUT) / name).pieces
        split, encoded = contents.held_out[name], (subject.fast_tokenizer.encode(p.texts()) for p in pieces)
        filled = (rows.take(np.flatnonzero(rows.lengths)) for rows in encoded)
        due = (rows.delimited(subject.tokenizer.eos_id, before=split.delimiter_first).ids for rows in filled)
        expect(
            fingerprint(ids.astype(contents.manifest["dtype"]) for ids in due)
            == fingerprint(batch.ids for batch in split.batches()),
            f"held_out/{name} is not the documents in {(layout.HELD_OUT / name).as_posix()}.",
        )
    return f"held_out/ has the ids of the held-out documents of {', '.join(names)}"


def counts(subject: Subject) -> str:
    found, settings = {}, subject.settings
    for part in parts_of(subject):
        found[f"{part.key}.tokens"] = len(part.ids)
        if part.scan:
            found[f"{part.key}.documents"] = part.scan.rows
    # Held-out documents come from no row of its source.
    drawn = ["train", "val"] if settings.validation_tokens else ["train"]
    found["kept"] = sum(scan.rows for name, scan in subject.scans.items() if name in drawn)
    for name, split in subject.contents.splits.items():
        setting = "train_tokens" if name == "train" else "validation_tokens"
        budget = getattr(settings, setting) or 0
        expect(len(split) >= budget, f"{name} has {len(split):,} tokens, but {setting} is {budget:,}.")
    if subject.tokenizer_path.exists():
        found["vocab_size"] = subject.tokenizer.vocab_size
    compare(subject.path / "shards.json", subject.contents.manifest, found)
    return compare(subject.metrics_path, subject.metrics, found)


CHECKS: dict[str, Check] = {
    "intact": tokens.intact,
    "files": file_hashes,
    "shape": shape,
    "layout": file_layout,
    "tokenizer": tokens.tokenizer,
    "ids": tokens.ids,
    "delimiters": delimiters,
    "text": reads_as_text,
    "validation": tokens.validation,
    "other_sets": leaks.other_sets,
    "held_out": leaks.held_out_of_tokens,
    "domains": domains,
    "origins": tokens.origins,
    "counts": counts,
}
