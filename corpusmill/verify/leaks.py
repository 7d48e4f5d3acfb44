"""Check, from content alone, whether text that is meant for scoring is trained on."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import takewhile

import pyarrow as pa

from corpusmill.artifacts.open import TokenSplit
from corpusmill.core import layout
from corpusmill.core.arrays import Ids, Ragged, as_text_array, offsets_of, to_numpy
from corpusmill.core.errors import CorpusmillError
from corpusmill.core.origins import MIXED_FROM, Origin
from corpusmill.core.parallel import thread_map
from corpusmill.core.snapshots import Piece, open_source
from corpusmill.core.terminal import progress
from corpusmill.verify import Failed, NotAsked, Skipped, Warned, expect, pulled
from corpusmill.verify.matcher import NGRAM, Leak, LeakFinder, NgramSet, distinct, ngrams
from corpusmill.verify.scored import Decoder, ScoredPart, Search, places_of, reference_texts, rows_of
from corpusmill.verify.subject import Subject, expect_no_documents, measured, pulled_source
from corpusmill.verify.words import words_in

REBUILD_OLD = "as an earlier release built it. Run `corpusmill upgrade` and `corpusmill build`."

_BATCH_TOKENS = 1 << 19

_MOST_TRACED = 10_000  # So many rows are looked up in their sources. More are a leak in any case.
_EXPLAINED = 0.9  # of a row's scored n-grams: a template or a cut makes the rest
_VALIDATION_TOKENS = 1 << 21  # So many of each other set of shards are searched for.


def held_out_of_source(subject: Subject) -> str:
    """Check that no document of a mix or a selection is scored text, by its words or by its origin."""
    _require_scored(subject)
    search, is_mix = subject.scored.search(), subject.output.entry.section == "sources.mixed"
    if not is_mix and not any(part.role for part in subject.scored.parts):
        raise NotAsked  # An earlier release kept nothing out of a selection.

    def leaks(piece: Piece) -> dict[int, bool]:
        table = piece.read(["text", "file", "line", MIXED_FROM])
        sources = (
            [subject.settings.source] * len(table) if table[MIXED_FROM].null_count else table[MIXED_FROM]
        )
        found = {leak.row: leak.is_certain for leak in search.leaks(words_in(table["text"]))}
        found |= dict.fromkeys(subject.scored.by_origin(sources, table), True)
        return {piece.first + row: is_certain for row, is_certain in found.items()}

    found = {row: each for some in thread_map(leaks, subject.snapshot.pieces) for row, each in some.items()}
    expect_no_documents(sorted(row for row, is_certain in found.items() if is_certain), "hold scored text")
    return _all_clear(subject, search, len(found), f"none of its {len(subject.snapshot):,} documents is")


def held_out_of_tokens(subject: Subject) -> str:
    """Check that the train split holds no scored text, by its decoded words or by its origins."""
    _require_scored(subject)
    if getattr(subject.settings, "shuffle", None) == "tokens":
        raise Skipped("quality.shuffle is `tokens`, which leaves no documents.")
    decoder, search = _search_of(subject)
    found, count, doubted = dict[int, Leak](), 0, 0
    for position, leak in _leaks(subject, decoder, search):
        if not leak.is_certain:
            doubted += 1
        elif (count := count + 1) <= _MOST_TRACED:
            found[position] = leak
    cleared = set(_cleared(subject, found, decoder, search.finder)) if found else set()
    rows = (found.keys() - cleared) | set(_scored_origins(subject))
    if rows or count > len(found):
        total = max(len(rows), count - len(cleared))
        raise Failed(f"{total:,} training {_first_of(subject, min(rows or found))}")
    return _all_clear(subject, search, doubted, "nothing that it trains on is")


def within_scored(subject: Subject) -> str:
    """Check that the test split or the validation part is text that was set aside for it.

    The other checks search for what was set aside, and would miss a leak of anything else.
    """
    split = subject.contents.splits.get({"windows": "train", "shards": "val"}.get(subject.kind, "validation"))
    if not split or (subject.scored.predates_set_aside and not _parts_of(subject)):
        raise NotAsked
    _require_pulled(subject)
    parts, lineage = _parts_of(subject), _lineage(subject)
    if any(part.role is None for part in parts):
        raise NotAsked  # An earlier release held them out, and validated on them all.
    own = [part for part in parts if part.role != "benchmark"]
    own = [part for part in own if subject.scored.roots(part.snapshot.name) & lineage]
    known = {place for part in own for place in part.places}
    assert split.origins
    pulled(split.origins.path)
    places = [place for table in split.origins.parts(["file", "line"]) for place in places_of(table)]
    if strays := [place for place in places if place not in known]:
        is_exam = any(strays[0] in part.places for part in subject.scored.parts if part.role == "benchmark")
        what = "a benchmark's" if is_exam else "not among those set aside for it from its own sources"
        raise Failed(
            f"{len(strays):,} of the documents that it is scored on are {what}. "
            f"The first is from {strays[0][0]}, line {strays[0][1]}."
        )
    before = {name for part in own for name in subject.params.made_from(part.snapshot.name)}
    if (lineage - before) & rewriters(subject) or subject.contents.manifest.get("template"):
        return f"its {len(places):,} scored documents were set aside for it, by their origins"
    unknown = _unknown_rows(subject, split)
    expect(not unknown, f"{unknown:,} of the documents that it is scored on are not the text set aside.")
    return f"its {len(places):,} scored documents were set aside for it, by their origins and their words"


def other_sets(subject: Subject) -> str:
    """Warn if shards of an earlier release train on the validation part of other shards.

    Each set then chose its validation part by itself. For newer shards, `held_out` fails on this.
    """
    others = [other for other in subject.others("shards") if getattr(other.settings, "validation_tokens", 0)]
    if not others or not subject.scored.predates_set_aside:
        raise NotAsked
    decoder = Decoder(subject.tokenizer)
    texts = {other.name: found for other in others if (found := _validation_texts(other))}
    if not texts:
        raise Skipped(f"The validation part of {others[0].name} can't be read, or its tokenizer can't.")
    owners = [name for name, some in texts.items() for _ in some]
    finder = LeakFinder(decoder.as_stored([text for some in texts.values() for text in some]))
    rows = {row for _, leak in _leaks(subject, decoder, Search(finder, (), None)) for row in leak.references}
    if counts := Counter(owners[row] for row in sorted(rows)):
        parts = (
            f"{n:,} of {len(texts[name]):,} validation documents of {name}" for name, n in counts.items()
        )
        raise Warned(f"Its train part has {', and '.join(parts)}, {REBUILD_OLD}")
    return f"its train part has no validation document of {', '.join(texts)}"


def decontaminated(subject: Subject) -> str:
    """Check that a curated source shares no word n-gram with its references."""
    settings = subject.settings
    if not settings.decontaminate:
        raise Skipped("It has no `decontaminate` setting.")
    size, names = settings.decontaminate_words, ", ".join(settings.decontaminate)
    rows = (row for name in settings.decontaminate for row in rows_of(pulled_source(name), "text", "turns"))
    references = as_text_array([reference_texts(row)[0] for row in rows])
    known = NgramSet.of(ngrams(words_in(references), size)[1])
    if len(known.hashes) == 0:
        raise Skipped(f"No text of {names} has {size} words.")

    def overlapping(piece: Piece) -> Ids:
        return piece.first + distinct(known.found_in(words_in(piece.texts()), size)[0])

    found = measured(subject.snapshot, overlapping)
    expect_no_documents(found, f"share {size} words in a row with {names}")
    return f"no document shares {size} words in a row with {names}"


def rewriters(subject: Subject) -> set[str]:
    """Name the project's sources whose step may change a text."""
    return {*subject.params.sources.curated, *subject.params.sources.custom}


def _require_scored(subject: Subject) -> None:
    """Go on if any scored text is here. A clone that has pulled some of it is searched for that."""
    if subject.scored.parts:
        return
    _require_pulled(subject)
    if subject.params.held_out:
        raise Skipped("No source has enough documents to hold one out.")
    raise NotAsked


def _require_pulled(subject: Subject) -> None:
    if subject.params.held_out:
        pulled(layout.HELD_OUT)
    if subject.scored.has_set_aside and not subject.scored.predates_set_aside:
        pulled(layout.SET_ASIDE)


def _all_clear(subject: Subject, search: Search, doubted: int, what: str) -> str:
    """Word a search that found no leak, or skip the check if this clone lacks what would settle it."""
    _require_pulled(subject)
    if doubted:
        folder = search.absent[0].as_posix()
        raise Skipped(
            f"{doubted:,} of its texts share much with scored text, which may be boilerplate. "
            f"{folder} would tell. Get it with `dvc pull {folder}`."
        )
    return f"{what} like one of the {len(subject.scored):,} scored documents"


def _search_of(subject: Subject) -> tuple[Decoder, Search]:
    # A template writes the roles between the turns, where they would break the n-grams.
    with_roles = subject.kind == "stream" or bool(subject.contents.manifest.get("template"))
    decoder = Decoder(subject.tokenizer)
    return decoder, subject.scored.search(decoder, with_roles=with_roles)


def _parts_of(subject: Subject) -> list[ScoredPart]:
    """Return what was set aside for an artifact. Shards that ask for nothing validate on `held_out`."""
    name = "test" if subject.kind == "windows" else subject.output.entry.key
    if subject.kind == "shards" and subject.contents.manifest.get("validation") == "held_out":
        name = "held_out"
    return [part for part in subject.scored.parts if part.set_name == name]


def _lineage(subject: Subject) -> set[str]:
    """Return the sources whose documents an artifact may be scored on."""
    sources = (each.value for each in subject.output.entry.inputs() if each.role == "source")
    return {name for source in sources for name in subject.params.made_from(source)}


def _unknown_rows(subject: Subject, split: TokenSplit) -> int:
    """Count the rows of a split that the search for scored text would not know again."""
    decoder, search = _search_of(subject)

    def unknown(rows: Ragged) -> int:
        words = decoder.words_in(rows)
        # A window's last word may be cut, and a row that has no whole n-gram says nothing.
        is_unknown = search.finder.word_counts(words) > NGRAM
        is_unknown[[leak.row for leak in search.finder.matches(words)]] = False
        return int(is_unknown.sum())

    return sum(thread_map(unknown, split.batches(subject.delimiter, _BATCH_TOKENS)))


def _validation_texts(other: Subject) -> list[str]:
    try:
        decoder = Decoder(other.tokenizer)
        batches = other.contents.splits["val"].placed_batches(other.delimiter, _BATCH_TOKENS)
        first = (batch for _, batch in takewhile(lambda part: part[0] < _VALIDATION_TOKENS, batches))
        texts = (text for batch in first for text in decoder.texts(batch).view(pa.large_binary()).to_pylist())
        return [text.decode(errors="replace") for text in texts]
    except (Skipped, CorpusmillError, LookupError):  # Its own checks say what is wrong.
        return []


def _leaks(subject: Subject, decoder: Decoder, search: Search) -> Iterator[tuple[int, Leak]]:
    """Yield each row of the train split that leaks, with its position."""

    def in_batch(part: tuple[int, Ragged]) -> tuple[int, list[tuple[int, Leak]]]:
        first, rows = part
        leaks = search.leaks(decoder.words_in(rows))
        return len(rows.ids), [(first + int(rows.offsets[leak.row]), leak) for leak in leaks]

    split = subject.contents.splits["train"]
    with progress(subject.name, total=len(split), unit="token") as bar:
        for tokens, found in thread_map(in_batch, split.placed_batches(subject.delimiter, _BATCH_TOKENS)):
            bar.update(tokens)
            yield from found


def _scored_origins(subject: Subject) -> Iterator[int]:
    """Yield the position of each row of the train split whose origin is a scored document's."""
    first = 0
    with suppress(Skipped, CorpusmillError):  # The check `origins` says that they are absent or damaged.
        for table in subject.origins("train").parts():
            starts = first + offsets_of(to_numpy(table["tokens"]))
            yield from starts[subject.scored.by_origin(table["source"], table)].tolist()
            first = int(starts[-1])


def _cleared(subject: Subject, found: dict[int, Leak], decoder: Decoder, finder: LeakFinder) -> Iterator[int]:
    """Yield the rows that match only because they are a cut or folded form of an allowed document."""
    try:
        origins = subject.origins("train").at(list(found))
        documents = _documents_at(origins)
    except (Skipped, CorpusmillError):
        return
    texts = list({text: None for some in documents.values() for text in some})
    dropped = {texts[leak.row] for leak in subject.scored.search().leaks(words_in(texts))}
    shared = dict(zip(texts, finder.shared(decoder.as_stored(texts)), strict=True))
    for (position, leak), origin in zip(found.items(), origins, strict=True):
        allowed = (shared[text] for text in documents[origin] if text not in dropped)
        if any(len(leak.shared & each) >= _EXPLAINED * len(leak.shared) for each in allowed):
            yield position


def _documents_at(origins: Sequence[Origin]) -> dict[Origin, list[str]]:
    """Read the texts at each origin. Several documents may start on one line."""
    documents: dict[Origin, list[str]] = {origin: [] for origin in origins}
    for source in {origin.source for origin in origins}:
        for row in rows_of(open_source(source), "file", "line", "text"):
            if (origin := Origin(source, row["file"], row["line"])) in documents:
                documents[origin].append(row["text"])
    return documents


def _first_of(subject: Subject, position: int) -> str:
    split = subject.contents.splits["train"]
    unit = {"windows": "rows", "sft": "examples"}.get(subject.kind, "documents")
    index = position if unit == "documents" else split.around(range(position, position), None, 0)[0]
    return f"{unit} hold scored text. See the first with `corpusmill show {subject.name} {index}`."
