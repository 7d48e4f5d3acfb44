"""Whether a curated source still shares a word n-gram with its references."""

from collections.abc import Iterator

import numpy as np

from corpusmill.audit.verify.matcher import Known, ngrams
from corpusmill.audit.verify.outcome import Skipped, expect, pulled
from corpusmill.audit.verify.subject import Subject
from corpusmill.audit.verify.words import Lexicon
from corpusmill.core.arrays import Ids, as_text_array
from corpusmill.core.parallel import thread_map
from corpusmill.core.snapshots import Piece, open_snapshot
from corpusmill.project import layout


def decontaminated(subject: Subject) -> str:
    settings = subject.settings
    if not settings.decontaminate:
        raise Skipped("It has no `decontaminate` setting.")
    size, names = settings.decontaminate_words, ", ".join(settings.decontaminate)
    references = as_text_array([text for name in settings.decontaminate for text in _reference_texts(name)])
    lexicon = Lexicon.of(references)
    known = Known.of(ngrams(lexicon.numbered(references), size)[1])
    if len(known.hashes) == 0:
        raise Skipped(f"No text of {names} has {size} words.")

    def overlapping(piece: Piece) -> Ids:
        return piece.first + np.unique(known.found_in(lexicon.numbered(piece.texts()), size)[0])

    found = np.concatenate(list(thread_map(overlapping, open_snapshot(subject.path).pieces)))
    problem = f"{len(found):,} documents share {size} words in a row with {names}."
    expect(len(found) == 0, f"{problem} The first is document {found[:1].sum()}.")
    return f"no document shares {size} words in a row with {names}"


def _reference_texts(name: str) -> Iterator[str]:
    for piece in open_snapshot(pulled(layout.snapshot_path(name))).pieces:
        for row in piece.read(["text", "turns"]).to_pylist():
            if row["turns"] is None:
                yield row["text"]
            else:
                yield "\n".join(turn["content"] for turn in row["turns"] if turn["role"] != "system")
