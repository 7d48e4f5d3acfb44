"""Check, from content alone, whether text that is meant for scoring is trained on."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import takewhile

import numpy as np
import pyarrow as pa

from corpusmill.chat.chat import ROLES
from corpusmill.core import layout
from corpusmill.core.arrays import Ids, Ragged, Texts, as_text_array, offsets_of, texts_from
from corpusmill.core.errors import CorpusmillError
from corpusmill.core.origins import Origin
from corpusmill.core.parallel import thread_map
from corpusmill.core.snapshots import Piece, open_snapshot
from corpusmill.core.terminal import progress
from corpusmill.tokens.tokenizer import Spelling, Tokenizer
from corpusmill.verify import Failed, NotAsked, Skipped, Warned, pulled
from corpusmill.verify.matcher import Leak, LeakFinder, Lexicon, NgramSet, expanded, ngrams
from corpusmill.verify.subject import Subject, expect_no_documents, held_out_sources, pulled_source

_BATCH_TOKENS = 1 << 19

_MOST_TRACED = 10_000  # So many rows are looked up in their sources. More are a leak in any case.
_EXPLAINED = 0.9  # of a row's held-out n-grams: a template or a cut makes the rest
_VALIDATION_TOKENS = 1 << 21  # So many of each other set of shards are searched for.

# Characters and spacing that a tokenizer may fold, normalize or drop.
_EASILY_LOST = "".join(map(chr, range(0x800))) + "  e\u0301 ﬁ Ａ 日本語 \u200b\u2028 𝐇👩\U000f0000\r\n\n\n "


def held_out_of_mix(subject: Subject) -> str:
    """Check that no document of a mix holds held-out text."""
    texts = _held_out_texts(subject)
    finder, snapshot = LeakFinder(texts), subject.snapshot

    def leaks(piece: Piece) -> list[int]:
        return [piece.first + match.row for match in finder.matches(piece.texts())]

    found = [row for rows in thread_map(leaks, snapshot.pieces) for row in rows]
    expect_no_documents(found, "hold held-out text")
    return f"none of {len(snapshot):,} documents is like one of the {len(texts):,} that are held out"


def held_out_of_tokens(subject: Subject) -> str:
    """Check that the decoded train split holds no held-out text."""
    texts = _held_out_texts(subject)
    if getattr(subject.settings, "shuffle", None) == "tokens":
        raise Skipped("quality.shuffle is `tokens`, which leaves no documents.")
    decoder = _Decoder(subject.tokenizer)
    # A template writes the roles between the turns, where they would break the n-grams.
    has_roles = subject.kind == "stream" or subject.contents.manifest.get("template")  # streams name them too
    finder = LeakFinder(decoder.as_stored(texts), ROLES if has_roles else ())
    found, count = dict[int, Leak](), 0
    for count, (position, match) in enumerate(_matches(subject, decoder, finder), 1):
        if count <= _MOST_TRACED:
            found[position] = match
    cleared = set(_cleared(subject, found, LeakFinder(texts), decoder, finder)) if found else set()
    if count > len(cleared):
        first = min(found.keys() - cleared, default=max(found))
        raise Failed(f"{count - len(cleared):,} training {_first_of(subject, first)}")
    return f"nothing that it trains on is like one of the {len(texts):,} held-out documents"


def other_sets(subject: Subject) -> str:
    """Warn if shards train on the validation part of other shards.

    Without `held_out`, each set of shards chooses its validation part by itself.
    """
    others = [other for other in subject.others("shards") if getattr(other.settings, "validation_tokens", 0)]
    if not others:
        raise NotAsked
    decoder = _Decoder(subject.tokenizer)
    texts = {other.name: found for other in others if (found := _validation_texts(other))}
    if not texts:
        raise Skipped(f"The validation part of {others[0].name} can't be read, or its tokenizer can't.")
    owners = [name for name, some in texts.items() for _ in some]
    finder = LeakFinder(decoder.as_stored([text for some in texts.values() for text in some]))
    rows = {row for _, match in _matches(subject, decoder, finder) for row in match.references}
    if counts := Counter(owners[row] for row in sorted(rows)):
        parts = (
            f"{n:,} of {len(texts[name]):,} validation documents of {name}" for name, n in counts.items()
        )
        raise Warned(
            f"Its train part has {', and '.join(parts)}. Don't score its models on those. To keep one text "
            "out of every set, use `held_out` and no `validation_tokens`."
        )
    return f"its train part has no validation document of {', '.join(texts)}"


def decontaminated(subject: Subject) -> str:
    """Check that a curated source shares no word n-gram with its references."""
    settings = subject.settings
    if not settings.decontaminate:
        raise Skipped("It has no `decontaminate` setting.")
    size, names = settings.decontaminate_words, ", ".join(settings.decontaminate)
    references = as_text_array([text for name in settings.decontaminate for text in _reference_texts(name)])
    lexicon = Lexicon.of(references)
    known = NgramSet.of(ngrams(lexicon.numbered(references), size)[1])
    if len(known.hashes) == 0:
        raise Skipped(f"No text of {names} has {size} words.")

    def overlapping(piece: Piece) -> Ids:
        return piece.first + np.unique(known.found_in(lexicon.numbered(piece.texts()), size)[0])

    found = np.concatenate(list(thread_map(overlapping, subject.snapshot.pieces)))
    expect_no_documents(found, f"share {size} words in a row with {names}")
    return f"no document shares {size} words in a row with {names}"


def is_lossless(tokenizer: Tokenizer) -> bool:
    """Tell whether a tokenizer keeps different texts apart."""
    return tokenizer.decode(tokenizer.encode([_EASILY_LOST]).ids) == _EASILY_LOST


class _Decoder:
    """A decoder that is fast enough for a whole artifact. Markers and unknown tokens become spaces."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        spelling = Spelling(tokenizer)
        silent = spelling.unknown_ids | set(tokenizer.markers.values())
        pieces = [b" " if token in silent else piece for token, piece in enumerate(spelling.pieces)]
        self._bytes = Ragged(np.frombuffer(b"".join(pieces), np.uint8), offsets_of(list(map(len, pieces))))
        self._tokenizer = tokenizer
        self._is_lossless = is_lossless(tokenizer)

    def texts(self, rows: Ragged) -> pa.Array:
        """Decode each row. A text may be cut inside a character."""
        spelled = expanded(rows, self._bytes)
        return texts_from(spelled.ids.view(np.uint8), spelled.offsets)

    def as_stored(self, texts: Texts) -> Texts:
        """Return what would be left of the texts in an artifact of this tokenizer."""
        return texts if self._is_lossless else self.texts(self._tokenizer.encode(texts))


def _held_out_texts(subject: Subject) -> list[str]:
    if not subject.params.held_out:
        raise NotAsked
    names = held_out_sources(subject.params, [folder.name for folder in pulled(layout.HELD_OUT).iterdir()])
    if not names:
        raise Skipped("No source has enough documents to hold one out.")
    return [text for name in names for text in _texts_to_protect(name)]


def _texts_to_protect(source: str) -> Iterator[str]:
    """Yield a source's held-out texts, without any system turn that several of its chats share."""
    pieces = open_snapshot(layout.HELD_OUT / source).pieces
    rows = [row for piece in pieces for row in piece.read(["text", "turns"]).to_pylist()]
    prompts = ({turn["content"] for turn in row["turns"] or () if turn["role"] == "system"} for row in rows)
    uses = Counter(prompt for some in prompts for prompt in some)
    for row in rows:
        turns = row["turns"] or ()
        own = [turn["content"] for turn in turns if turn["role"] != "system" or uses[turn["content"]] == 1]
        yield "\n".join(own) if own else row["text"]


def _validation_texts(other: Subject) -> list[str]:
    try:
        decoder = _Decoder(other.tokenizer)
        batches = other.contents.splits["val"].placed_batches(other.delimiter, _BATCH_TOKENS)
        first = (batch for _, batch in takewhile(lambda part: part[0] < _VALIDATION_TOKENS, batches))
        texts = (text for batch in first for text in decoder.texts(batch).view(pa.large_binary()).to_pylist())
        return [text.decode(errors="replace") for text in texts]
    except (Skipped, CorpusmillError, LookupError):  # Its own checks say what is wrong.
        return []


def _matches(subject: Subject, decoder: _Decoder, finder: LeakFinder) -> Iterator[tuple[int, Leak]]:
    """Yield each row of the train split that leaks, with its position."""

    def search(part: tuple[int, Ragged]) -> tuple[int, list[tuple[int, Leak]]]:
        first, rows = part
        matches = finder.matches(decoder.texts(rows))
        return len(rows.ids), [(first + int(rows.offsets[match.row]), match) for match in matches]

    split = subject.contents.splits["train"]
    with progress(subject.name, total=len(split), unit="token") as bar:
        for tokens, found in thread_map(search, split.placed_batches(subject.delimiter, _BATCH_TOKENS)):
            bar.update(tokens)
            yield from found


def _cleared(
    subject: Subject, found: dict[int, Leak], rule: LeakFinder, decoder: _Decoder, finder: LeakFinder
) -> Iterator[int]:
    """Yield the rows that match only because they are a cut or folded form of an allowed document."""
    try:
        origins = subject.origins("train").at(list(found))
        documents = _documents_at(origins)
    except (Skipped, CorpusmillError):
        return
    texts = list({text: None for some in documents.values() for text in some})
    dropped = {texts[match.row] for match in rule.matches(texts)}
    shared = dict(zip(texts, finder.shared(decoder.as_stored(texts)), strict=True))
    for (position, match), origin in zip(found.items(), origins, strict=True):
        allowed = (shared[text] for text in documents[origin] if text not in dropped)
        if any(len(match.shared & each) >= _EXPLAINED * len(match.shared) for each in allowed):
            yield position


def _documents_at(origins: Sequence[Origin]) -> dict[Origin, list[str]]:
    """Read the texts at each origin. Several documents may start on one line."""
    documents: dict[Origin, list[str]] = {origin: [] for origin in origins}
    for source in {origin.source for origin in origins}:
        for piece in open_snapshot(layout.snapshot_path(source)).pieces:
            places = piece.read(["file", "line"]).to_pydict()
            here = enumerate(map(partial(Origin, source), places["file"], places["line"]))
            if wanted := [(row, origin) for row, origin in here if origin in documents]:
                texts = piece.texts()
                for row, origin in wanted:
                    documents[origin].append(texts[row].as_py())
    return documents


def _first_of(subject: Subject, position: int) -> str:
    split = subject.contents.splits["train"]
    unit = {"windows": "rows", "sft": "examples"}.get(subject.kind, "documents")
    index = position if unit == "documents" else split.around(range(position, position), None, 0)[0]
    return f"{unit} hold held-out text. See the first with `corpusmill show {subject.name} {index}`."


def _reference_texts(name: str) -> Iterator[str]:
    for piece in pulled_source(name).pieces:
        for row in piece.read(["text", "turns"]).to_pylist():
            if row["turns"] is None:
                yield row["text"]
            else:
                yield "\n".join(turn["content"] for turn in row["turns"] if turn["role"] != "system")
