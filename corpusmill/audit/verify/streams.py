"""Checks of the communication and quality streams."""

from collections import Counter
from itertools import groupby
from pathlib import Path

from corpusmill.audit.verify import tokens
from corpusmill.audit.verify.leaks import held_out_of_tokens
from corpusmill.audit.verify.outcome import Failed, Skipped, expect
from corpusmill.audit.verify.subject import Check, Subject, compare, expect_setting
from corpusmill.audit.verify.text import is_lossless, reads_as_text
from corpusmill.core.arrays import digests, to_numpy
from corpusmill.project import layout


def shape(subject: Subject) -> str:
    tokens.expect_dtype(subject, "int32")
    return "one row of int32 ids"


def delimiters(subject: Subject) -> str:
    if reason := _why_not_documents(subject):
        raise Skipped(reason)
    stream, token = subject.contents.splits["train"], subject.tokenizer.eos_id
    expect(stream.read(len(stream) - 1)[0] == token, f"Its last document lacks the end-of-text id {token}.")
    return f"{token} ends each of {subject.scans['train'].rows:,} documents"


def duplicates(subject: Subject) -> str:
    tokenizer, copies = subject.tokenizer, Counter[bytes]()
    for batch in subject.contents.splits["train"].batches(tokenizer.eos_id):
        copies.update(digests(batch.ids, batch.offsets))
    # The sources come in order, so the numbers of copies must come in the order of their settings.
    repeats = iter(subject.settings.sources.values())
    if not all(times in repeats for times, _ in groupby(copies.values())):
        if not is_lossless(tokenizer):
            raise Skipped(f"Some documents recur, but {tokenizer.path} gives some unequal texts equal ids.")
        found = ", ".join(f"{count:,} × {times}" for times, count in Counter(copies.values()).most_common(5))
        raise Failed(f"Its documents are not repeated as communication.sources says (it has {found}).")
    return f"{len(copies):,} distinct documents, repeated only as communication.sources says"


def origins(subject: Subject) -> str:
    if subject.delimiter is not None and not _why_not_documents(subject):
        return tokens.origins(subject)
    listed = sum(int(to_numpy(part["tokens"]).sum()) for part in subject.origins("train").parts([]))
    return f"all {listed:,} tokens have an origin"


def counts(subject: Subject) -> str:
    metrics, length = subject.metrics, len(subject.contents.splits["train"])
    settings = subject.settings
    expect_setting(
        f"{subject.name}.sources",
        {name: times for name, times in settings.sources.items() if times},
        {name: source["repeats"] for name, source in metrics["sources"].items()},
    )
    if subject.name == "quality":
        expect_setting("quality.shuffle", settings.shuffle, metrics["shuffle"])
        expect_setting("quality.seed", settings.seed, metrics["seed"])
    found = {"tokens": length}
    if subject.delimiter is not None and not _why_not_documents(subject):
        found["documents"] = subject.scans["train"].rows
    parts = {key: metrics.get("base", {}).get(key, 0) for key in ("documents", "tokens")}
    for source in metrics["sources"].values():
        parts["documents"] += source["kept"] * source["repeats"]
        parts["tokens"] += source["tokens"]
    for key, total in parts.items():
        where = subject.metrics_path.as_posix()
        expect(total == metrics[key], f"{where}: {key} is {metrics[key]}, but its parts add up to {total}.")
    return compare(subject.metrics_path, metrics, found)


def _why_not_documents(subject: Subject) -> str | None:
    """Why the end-of-text ids need not mark this stream's documents."""
    if subject.name == "quality" and subject.settings.shuffle == "tokens":
        return "quality.shuffle is `tokens`, which leaves no documents."
    if subject.name == "quality" and Path(subject.settings.base) != layout.COMMUNICATION:
        return "quality.base is your own stream, which need not mark its documents."
    return None


CHECKS: dict[str, Check] = {
    "intact": tokens.intact,
    "shape": shape,
    "tokenizer": tokens.tokenizer,
    "ids": tokens.ids,
    "delimiters": delimiters,
    "text": reads_as_text,
    "held_out": held_out_of_tokens,
    "origins": origins,
    "counts": counts,
}
COMMUNICATION: dict[str, Check] = {"duplicates": duplicates}
