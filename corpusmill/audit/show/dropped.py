"""Dropped documents, as text and as JSON."""

from dataclasses import asdict
from typing import Any

from corpusmill.audit.documents import Document
from corpusmill.audit.drops import Drop, sources_read
from corpusmill.audit.show.excerpts import column_lines, describe_origin
from corpusmill.audit.terminal import one_line, paint
from corpusmill.core.errors import printable, warn
from corpusmill.core.snapshots import Snapshot
from corpusmill.outputs.lock import read_lock
from corpusmill.project import layout

_NO_TEXT = "(its text can't be told from the source as it is here)"


def warn_of_other_sources(snapshot: Snapshot, drops: list[Drop]) -> None:
    """The texts come from the sources as they are now, which may not be what the step read."""
    made, runs = layout.snapshot_path(snapshot.name), read_lock().values()
    for source in map(layout.snapshot_path, sources_read(snapshot)):
        read = {run.deps[source] for run in runs if made in run.outs and source in run.deps}
        written = {run.outs[source] for run in runs if source in run.outs}
        lost = [drop for drop in drops if drop.origin.source == source.name and drop.document is None]
        if not source.exists():
            warn(f"{source.as_posix()} has the texts. Get it with `dvc pull {source.as_posix()}`.")
        elif any(drop.row is not None for drop in lost) or (read and written and not read & written):
            warn(f"{source.name} changed after {made.name} was made, so texts may differ. Run `dvc repro`.")


def drop_as_json(artifact: str, drop: Drop, characters: int | None) -> dict[str, Any]:
    def content(document: Document | None) -> dict[str, Any]:
        columns = {"columns": document.columns} if document and document.columns else {}
        return {"text": document and document.text[:characters], **columns}

    return {
        "artifact": artifact,
        "reason": drop.reason,
        "document": drop.row,
        "origin": asdict(drop.origin),
        **drop.details,
        **content(drop.document),
        "matched": drop.matched and {**asdict(drop.matched), **content(drop.matched_document)},
    }


def drop_as_text(artifact: str, drop: Drop, characters: int, *, color: bool) -> str:
    def heading(text: str) -> str:
        return paint(one_line(text), "1" if color else "")

    def content(document: Document | None) -> str:
        if document is None:
            return _NO_TEXT
        return printable(document.text[:characters]) + "…" * (len(document.text) > characters)

    lines = [heading(f"{artifact} dropped as {drop.reason}: {describe_origin(drop.origin)}")]
    lines += column_lines((drop.document.columns if drop.document else {}) | drop.details, color=color)
    lines.append(content(drop.document))
    if drop.matched:
        lines.append(heading(f"matched {describe_origin(drop.matched)}"))
        same = drop.document and drop.matched_document and drop.document.text == drop.matched_document.text
        lines.append("(the same text)" if same else content(drop.matched_document))
    return "\n".join(lines)
