"""Checks of data/held_out itself. leaks.py looks for its text in everything else."""

from collections.abc import Iterator
from itertools import islice, zip_longest

from corpusmill.audit.verify.outcome import expect, pulled
from corpusmill.audit.verify.snapshots import checked_hash
from corpusmill.audit.verify.subject import Check, Subject, compare, expect_setting, held_out_sources
from corpusmill.core.snapshots import Snapshot, open_snapshot
from corpusmill.project import layout


def intact(subject: Subject) -> str:
    folders = sorted(path for path in subject.path.iterdir() if path.is_dir())
    for folder in folders:
        checked_hash(folder)
    return f"the snapshots of {len(folders)} sources have their recorded hashes"


def documents(subject: Subject) -> str:
    for name in _sources(subject):
        held, source = open_snapshot(subject.path / name), open_snapshot(pulled(layout.snapshot_path(name)))
        wanted = subject.params.held_out[name]
        count = len(held) if wanted == "auto" else wanted
        pairs = zip_longest(_contents(held), islice(_distinct(source), count))
        problem = f"Its {name} is not the first distinct documents of that source."
        expect(all(ours == theirs for ours, theirs in pairs), problem)
    return "it has the first distinct documents of each source"


def counts(subject: Subject) -> str:
    found: dict[str, object] = {}
    for name in _sources(subject):
        snapshot, count = open_snapshot(subject.path / name), subject.params.held_out[name]
        if isinstance(count, int):
            expect_setting(f"held_out.{name}", count, len(snapshot))
        found |= {
            f"sources.{name}.kept": len(snapshot),
            f"sources.{name}.sha256": snapshot.manifest["sha256"],
        }
    return compare(subject.metrics_path, subject.metrics, found)


def _sources(subject: Subject) -> list[str]:
    here = sorted(path.name for path in subject.path.iterdir() if path.is_dir())
    expect_setting("held_out", held_out_sources(subject.params, here), here)
    return here


def _contents(snapshot: Snapshot) -> Iterator[tuple[str, str]]:
    """Each document's text, and that of its turns."""
    for piece in snapshot.pieces:
        for row in piece.read(["text", "turns"]).to_pylist():
            yield row["text"], "\n".join(turn["content"] for turn in row["turns"] or ())


def _distinct(source: Snapshot) -> Iterator[tuple[str, str]]:
    seen = set()
    for content in _contents(source):
        if content not in seen:
            seen.add(content)
            yield content


CHECKS: dict[str, Check] = {"intact": intact, "documents": documents, "counts": counts}
