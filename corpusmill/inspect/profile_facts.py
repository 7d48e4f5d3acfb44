"""Say what some documents are, and which settings would mend their problems.

Each problem is found by the code of the rule that mends it. A share is of the documents, unless it says more.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from typing import Any, get_args

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import yaml

from corpusmill.core.arrays import (
    Flags,
    Ids,
    as_text_array,
    batches,
    to_arrow,
    to_booleans,
    to_flags,
    to_numpy,
)
from corpusmill.core.errors import CorpusmillError
from corpusmill.curate.foreign import has_stop_words, in_another_script
from corpusmill.curate.parts import Lines, lengths_of, lines_of
from corpusmill.curate.prose import is_code
from corpusmill.curate.repair import repaired
from corpusmill.curate.rules import languages_of
from corpusmill.curate.web import DEFAULT_DOCUMENTS, may_recur
from corpusmill.inspect.chat_profile import ChatProfile, chat_profile
from corpusmill.inspect.documents import masked
from corpusmill.inspect.survey import Records, Survey, survey
from corpusmill.inspect.topics import MOST_TEXTS, READ_CHARS, find_topics, middle_of
from corpusmill.settings.sources import Damage

_LISTED = 10  # hosts and lines
_EXAMPLES = 3  # of a topic
_QUOTED_CHARS, _CHARS_BEFORE = 200, 30
_FEWEST_FOR_TOPICS = 100  # documents; fewer are cut into passages
_FEWEST_RECURRENCES = 3  # in a sample, that show a line to recur in the source
_BYTES_AT_ONCE = 4 << 20

# These shares make a problem. Damage is worth repairing sooner, since its repair costs no document.
_NOTABLE, _NOTABLE_DAMAGE = 0.01, 0.001
_MAIN_LANGUAGE = 0.7  # Under this share, the source is taken to be multilingual on purpose.
_SHORT_CHARS, _LONG_BYTES = 200, 1000  # A short document is a scrap only where the median one is long.

_DAMAGE_NAMES = {
    "markup": "leftover HTML",
    "mojibake": "mojibake",
    "control_characters": "control characters",
    "replacement_characters": "lost characters (U+FFFD)",
}
# For the setting of each rule for answers: its drop reason, and what the chats have.
_ANSWER_FAULTS = {
    "refusals": ("refusal", "an answer that refuses"),
    "other_assistants": ("other_assistant", "an answer that names another assistant as its author"),
    "looping_answers": ("looping_answer", "an answer that loops"),
    "unfinished_answers": ("unfinished_answer", "an answer that stops in mid-sentence"),
}
# Without a tokenizer, a chat's tokens are estimated from these: about those of English, and of ChatML.
BYTES_A_TOKEN, _TOKENS_A_TURN = 4, 5


@dataclass(frozen=True)
class Example:
    """A stretch of a document, with its addresses and phone numbers masked."""

    text: str
    file: str
    line: int


@dataclass(frozen=True)
class Topic:
    share: float
    words: list[str]
    examples: list[Example]


@dataclass(frozen=True)
class RepeatedLine:
    text: str
    documents: int  # of the sample, with exact copies counted once


@dataclass(frozen=True)
class Problem:
    kind: str
    share: float
    summary: str  # in whole sentences
    setting: dict[str, Any]  # of a curated source
    example: Example | None = None


@dataclass(frozen=True)
class Profile:
    """The facts. Those after `sampled` come from a random sample of so many documents."""

    documents: int
    chats: int
    text_bytes: int
    shortest: int  # bytes
    longest: int
    sampled: int
    sampled_bytes_each: int | None  # where only the two ends of longer texts were looked at
    length_percentiles: dict[int, int]
    code: float
    languages: dict[str, float] | None  # of the documents that are not code; None without the detector
    not_english: float  # likewise; without the detector, a guess from scripts and common words
    hosts: dict[str, float]
    topics: list[Topic]
    repeated_lines: list[RepeatedLine]
    exact_copies: float
    near_copies: float  # that are not exact
    damaged: dict[str, float]
    chat_profile: ChatProfile | None
    problems: list[Problem]  # the largest first


def profile_of(tables: Iterable[pa.Table], *, in_full: bool = True) -> Profile:
    """Profile the documents of these tables, which are read once. `in_full` adds topics and languages."""
    found = survey(tables)
    if not found.documents:
        raise CorpusmillError("There are no documents to profile. Check the files.")
    sample, texts = found.sample, found.texts()
    code = ~sample["is_chat"] & _flagged(texts, is_code)
    # Chats and code have their repeated lines and their markup for a reason.
    is_prose = ~sample["is_chat"] & ~code
    sparing = {"keep_code": "all"} if code.mean() >= _NOTABLE else {}
    languages, not_english = _languages(texts.filter(to_booleans(~code))) if in_full else (None, 0)
    repeated_lines, recurring = _repeated_lines(found, lines_of(texts), is_prose)
    damaged = {damage: _flagged(texts, partial(_is_damaged, damage)) for damage in get_args(Damage)}
    damaged["markup"] &= is_prose
    problems = [
        *_copies(sample, texts),
        *_recurring(recurring, found, sparing),
        *_other_languages(languages or {}, sparing),
        *_scraps(sample, texts),
        *_bad_answers(sample[sample["is_chat"]]),
        *(each for kind, flags in damaged.items() for each in _damage(kind, flags, sample, texts, sparing)),
    ]
    percents = [5, 25, 50, 75, 95]
    return Profile(
        documents=found.documents,
        chats=found.chats,
        text_bytes=found.text_bytes,
        shortest=found.shortest,
        longest=found.longest,
        sampled=len(sample),
        sampled_bytes_each=found.text_limit if sample["bytes"].max() > found.text_limit else None,
        length_percentiles={p: int(np.percentile(sample["bytes"], p, method="lower")) for p in percents},
        code=_share(code),
        languages=languages,
        not_english=not_english,
        hosts=_shares([host for host in sample["host"] if host], len(sample), _LISTED),
        topics=_topics(sample, texts) if in_full else [],
        repeated_lines=repeated_lines,
        exact_copies=_share(sample["has_exact_copy"]),
        near_copies=_share(sample["has_near_copy"] & ~sample["has_exact_copy"]),
        damaged={damage: _share(flags) for damage, flags in damaged.items()},
        chat_profile=_chats(sample[sample["is_chat"]]),
        problems=sorted(problems, key=lambda problem: -problem.share),
    )


def as_yaml(settings: dict[str, Any]) -> str:
    """Write settings as they would stand between the braces of a mapping."""
    return str(yaml.safe_dump(settings, default_flow_style=True, sort_keys=False, width=1000)).strip()[1:-1]


def percent(share: float) -> str:
    """Write a share with about two digits: 0.0042 -> 0.42%"""
    return f"{100 * share:.{0 if share >= 0.1 or not share else 1 if share >= 0.01 else 2}f}%"


def _share(flags: Flags) -> float:
    return round(int(flags.sum()) / max(len(flags), 1), 4)


def _shares(values: list[str], total: int, most: int | None = None) -> dict[str, float]:
    return {value: round(count / total, 4) for value, count in Counter(values).most_common(most)}


def _quoted(texts: list[str]) -> list[str]:
    return masked((" ".join(text[: 4 * _QUOTED_CHARS].split()) for text in texts), _QUOTED_CHARS)


def _example(record: np.void, text: str) -> Example:
    return Example(_quoted([text])[0], record["file"], int(record["line"]))


def _first(flags: Flags, sample: Records, texts: pa.Array) -> Example:
    place = int(flags.argmax())
    return _example(sample[place], texts[place].as_py())


def _languages(texts: pa.Array) -> tuple[dict[str, float] | None, float]:
    """Return each language's share if the detector is installed, and the share that is not English."""
    if len(texts) and find_spec("pycld2"):
        codes = languages_of(texts)
        return _shares(codes, len(codes)), _share(np.isin(codes, ["en", "und"], invert=True))
    heads = pc.utf8_slice_codeunits(texts[:MOST_TEXTS], 0, READ_CHARS)
    is_foreign = in_another_script(heads)
    return {} if find_spec("pycld2") else None, _share(is_foreign | has_stop_words(heads, ~is_foreign))


def _topics(sample: Records, texts: pa.Array) -> list[Topic]:
    texts, owners = texts[:MOST_TEXTS], np.arange(len(texts))
    if len(texts) < _FEWEST_FOR_TOPICS:
        step = max(READ_CHARS, int(lengths_of(texts).sum()) // MOST_TEXTS)
        parts = [[_from_a_word(text, at) for at in range(0, len(text), step)] for text in texts.to_pylist()]
        texts = as_text_array([passage for passages in parts for passage in passages])
        owners = np.repeat(owners, list(map(len, parts)))

    def example(place: int) -> Example:
        text = texts[place].as_py()
        return _example(sample[owners[place]], _from_a_word(text, middle_of(text)))

    topics = []
    for topic in find_topics(texts):
        share = round(len(topic.places) / min(len(texts), MOST_TEXTS), 4)
        topics.append(Topic(share, topic.words, list(map(example, topic.places[:_EXAMPLES]))))
    return topics


def _from_a_word(text: str, start: int) -> str:
    """Return the passage that starts at a place, or with the word there."""
    if start <= 0:
        return text[:READ_CHARS]
    space = text.rfind(" ", max(start - _CHARS_BEFORE, 0), start)
    start = start if space < 0 else space + 1
    return "…" + text[start : start + READ_CHARS]


def _repeated_lines(found: Survey, lines: Lines, is_prose: Flags) -> tuple[list[RepeatedLine], float]:
    """Return the lines that the most texts have, and the share of all text that is recurring prose."""
    is_distinct = np.zeros(len(found.sample), bool)
    is_distinct[np.unique(found.sample["digest"], return_index=True)[1]] = True
    counted = may_recur(lines) & ~lines.repeats() & is_distinct[lines.document]

    def uses(flags: Flags) -> Ids:
        return np.bincount(lines.ids[flags], minlength=len(lines.distinct))

    counts, in_prose = uses(counted), is_prose[lines.document]
    top = np.argsort(-counts, kind="stable")[:_LISTED]
    top = top[counts[top] > 1]
    quoted = _quoted(lines.distinct.take(to_arrow(top)).to_pylist())
    least = max(DEFAULT_DOCUMENTS * len(found.sample) / found.documents, _FEWEST_RECURRENCES)
    recurs = in_prose & (uses(counted & in_prose) >= least)[lines.ids]
    sizes = to_numpy(pc.binary_length(lines.distinct))[lines.ids]
    share = round(int(sizes[recurs].sum()) / max(int(sizes.sum()), 1), 4)
    return list(map(RepeatedLine, quoted, counts[top].tolist())), share


def _flagged(texts: pa.Array, test: Callable[[pa.Array], Flags]) -> Flags:
    """Test the texts a batch at a time, since a test may take ten times their memory."""
    return np.concatenate(list(map(test, batches(texts, _BYTES_AT_ONCE))))


def _is_damaged(damage: Damage, texts: pa.Array) -> Flags:
    return to_flags(pc.not_equal(texts, repaired(texts, damage)))


def _chats(chats: Records) -> ChatProfile | None:
    if not len(chats):
        return None
    names = {key: as_text_array(list(chats[key])) for key in ("source", "file") if all(chats[key])}
    tokens = chats["bytes"] // BYTES_A_TOKEN + chats["turns"] * _TOKENS_A_TURN
    return chat_profile("bytes", chats["bytes"], chats["answer_bytes"], names, (tokens, tokens))


def _bad_answers(chats: Records) -> Iterator[Problem]:
    for setting, (reason, fault) in _ANSWER_FAULTS.items():
        if (share := _share(flags := np.array([setting in each for each in chats["faults"]], bool))) > 0:
            first = chats[flags.argmax()]
            summary = f"{percent(share)} of the chats have {fault}."
            yield Problem(
                reason, share, summary, {setting: "drop"}, _example(first, first["faults"][setting])
            )


def _copies(sample: Records, texts: pa.Array) -> Iterator[Problem]:
    is_copy = sample["has_exact_copy"] | sample["has_near_copy"]
    if (share := _share(is_copy)) >= _NOTABLE:
        how = "exact" if np.array_equal(is_copy, sample["has_exact_copy"]) else "near"
        summary = f"{percent(share)} of the documents are copies of others."
        yield Problem("copies", share, summary, {"dedup": how}, _first(is_copy, sample, texts))


def _recurring(share: float, found: Survey, sparing: dict[str, str]) -> Iterator[Problem]:
    if share >= _NOTABLE:
        # A line that recurs in the source may be too rare to recur in a sample.
        amount = percent(share) if len(found.sample) == found.documents else f"At least {percent(share)}"
        summary = f"{amount} of the text is lines that {DEFAULT_DOCUMENTS} or more documents have."
        yield Problem("recurring_lines", share, summary, {"dedup_lines": True, **sparing})


def _other_languages(languages: dict[str, float], sparing: dict[str, str]) -> Iterator[Problem]:
    main, most = next(iter(languages.items()), ("und", 0))
    if main != "und" and _MAIN_LANGUAGE <= most <= 1 - _NOTABLE:
        summary = f"{percent(1 - most)} of the documents are not in the main language."
        yield Problem("other_languages", round(1 - most, 4), summary, {"language": [main], **sparing})


def _scraps(sample: Records, texts: pa.Array) -> Iterator[Problem]:
    is_short = (lengths_of(texts) < _SHORT_CHARS) & ~sample["is_chat"]
    if (share := _share(is_short)) >= _NOTABLE and np.median(sample["bytes"]) >= _LONG_BYTES:
        summary = f"{percent(share)} of the documents have under {_SHORT_CHARS} characters."
        yield Problem(
            "too_short", share, summary, {"min_chars": _SHORT_CHARS}, _first(is_short, sample, texts)
        )


def _damage(
    damage: Damage, flags: Flags, sample: Records, texts: pa.Array, sparing: dict[str, str]
) -> Iterator[Problem]:
    if (share := _share(flags)) >= _NOTABLE_DAMAGE:
        place = int(flags.argmax())
        text, mended = texts[place].as_py(), repaired(texts.slice(place, 1), damage)[0].as_py()
        first = next((at for at, character in enumerate(mended) if character != text[at]), len(mended))
        example = _example(sample[place], _from_a_word(text, first - _CHARS_BEFORE))
        summary = f"{percent(share)} of the documents have {_DAMAGE_NAMES[damage]}."
        setting = {"repair": [damage], **(sparing if damage == "markup" else {})}
        yield Problem(damage, share, summary, setting, example)
