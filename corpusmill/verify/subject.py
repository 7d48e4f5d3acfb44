"""Open what a check looks at, and make the checks that all token artifacts share."""

import zipfile
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
import xxhash

from corpusmill.artifacts.open import Contents, Split, open_artifact
from corpusmill.core import layout
from corpusmill.core.arrays import Ids, Ragged, digests, to_numpy
from corpusmill.core.files import read_json
from corpusmill.core.origins import Origins, read_about
from corpusmill.core.terminal import progress
from corpusmill.settings.params import Output, Params
from corpusmill.tokens.tokenizer import Tokenizer, load_tokenizer, on_fast_engine
from corpusmill.verify import Failed, Skipped, expect, pulled
from corpusmill.verify.record import Record

# MERGED One pass over an artifact's ids, in constant memory, for all the checks that need every token.


@dataclass
class Scan:
    """Of one split. A row is a window, an example or a document."""

    lowest: int = 0
    highest: int = 0
    rows: int = 0
    held_out_copies: int = 0  # rows of the train split that the other split has too
    lengths: "xxhash.xxh3_128" = field(default_factory=xxhash.xxh3_128)  # stands in for the list of them


def scan(splits: Mapping[str, Split], delimiter: int | None, label: str) -> dict[str, Scan]:
    """By split, with `train` last, as the origins of shards list them."""
    scans, held_out = {}, set[bytes]()
    sketches: list[Ids] = [np.zeros(0, np.int64)]
    with progress(label, total=sum(map(len, splits.values())), unit="token") as bar:
        for name in sorted(splits, key=lambda name: name == "train"):
            found, known = Scan(), np.sort(np.concatenate(sketches))
            for batch in splits[name].batches(delimiter):
                found.lowest = min(found.lowest, int(batch.ids.min()))
                found.highest = max(found.highest, int(batch.ids.max()))
                found.rows += len(batch)
                found.lengths.update(batch.lengths.data)
                if name != "train":
                    held_out.update(digests(batch.ids, batch.offsets))
                    sketches.append(_sketches(batch))
                elif held_out:
                    ours = _sketches(batch)
                    alike = batch.take(
                        np.flatnonzero(known.take(known.searchsorted(ours), mode="clip") == ours)
                    )
                    found.held_out_copies += sum(row in held_out for row in digests(alike.ids, alike.offsets))
                bar.update(len(batch.ids))
            scans[name] = found
    return scans


def has_lengths(found: Scan, lengths: Iterable[Ids]) -> bool:
    """Whether the scanned rows have just these lengths, which come in any parts."""
    listed = xxhash.xxh3_128()
    for part in lengths:
        listed.update(part.astype(np.int64).data)
    return listed.digest() == found.lengths.digest()


def _sketches(rows: Ragged) -> Ids:
    """A row's length and three of its ids: equal for equal rows, and much cheaper than a hash."""
    sketches = rows.lengths
    for quarter in (1, 2, 3):
        sketches = sketches * 65537 + rows.ids[rows.offsets[:-1] + rows.lengths * quarter // 4]
    return sketches


# MERGED What a check looks at, and the comparisons that many checks make.


@dataclass
class Subject:
    """One output of the pipeline. What several checks need is worked out once."""

    output: Output
    record: Record

    def __post_init__(self) -> None:
        self.name, self.path, self.kind = self.output.name, self.output.path, self.output.reader
        self.params, self.metrics_path = self.output.entry.params, self.output.metrics
        self.tokenizer_path = self.output.tokenizer or self.path
        self.settings: Any = self.output.entry.settings  # of its own section or entry

    def others(self, kind: str) -> list["Subject"]:
        """The project's other outputs of a kind that are here."""
        outputs = (each for each in self.params.outputs() if each.reader == kind and each.name != self.name)
        return [Subject(output, self.record) for output in outputs if output.path.exists()]

    @cached_property
    def contents(self) -> Contents:
        contents = open_artifact(self.path)
        if (
            self.kind == "shards"
            and contents.manifest.get("template")
            and layout.origins_path(self.path).exists()
        ):
            # A template may end each turn with the delimiter.
            return replace(
                contents, splits={n: split.cut_by_origins() for n, split in contents.splits.items()}
            )
        return contents

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return load_tokenizer(pulled(self.tokenizer_path), fast=False)

    @cached_property
    def fast_tokenizer(self) -> Tokenizer:
        """For encoding much text."""
        return on_fast_engine(self.tokenizer, ()) if self.tokenizer.kind == "huggingface" else self.tokenizer

    @cached_property
    def metrics(self) -> dict[str, Any]:
        if not self.metrics_path.exists():
            raise Skipped(f"{self.metrics_path.as_posix()} is not here. It is kept in git.")
        return dict(read_json(self.metrics_path))

    @cached_property
    def about(self) -> dict[str, Any]:
        """What an artifact records of itself: its manifest, or else the header of its origins."""
        return self.contents.manifest or read_about(self.origins("train").path)

    def expect_metrics(self, found: Mapping[str, Any], retired: Mapping[str, Any] | None = None) -> str:
        """Compare the metrics with the figures `found`, by dotted key.

        The `retired` figures are compared only where the metrics have them, as those of earlier releases do.
        """
        old = {key: value for key, value in (retired or {}).items() if _at(self.metrics, key) is not None}
        return compare(self.metrics_path, self.metrics, {**found, **old})

    @cached_property
    def delimiter(self) -> int | None:
        """The id between documents, where there is one and it is known."""
        if self.kind == "stream" and self.tokenizer_path.exists():
            return self.tokenizer.eos_id
        return self.contents.manifest.get("delimiter_id")

    @cached_property
    def scans(self) -> dict[str, Scan]:
        if self.kind == "shards" and self.contents.manifest.get("template"):
            self.origins("train")  # which alone say where its documents end
        return scan(self.contents.splits, self.delimiter, self.name)

    @cached_property
    def held_out_scans(self) -> dict[str, Scan]:
        """Of the held_out/ files of shards, where the delimiter marks their documents."""
        if self.contents.manifest.get("template"):
            return {}
        parts = self.contents.held_out.items()
        return {name: scan({name: ids}, self.delimiter, self.name)[name] for name, ids in parts}

    def origins(self, split: str) -> Origins:
        origins = self.contents.splits[split].origins
        assert origins is not None  # every output has them
        pulled(origins.path)
        return origins


Check = Callable[[Subject], str]


def held_out_sources(params: Params, found: Collection[str]) -> list[str]:
    """Those that an output should have. `auto` takes nothing from a source of one document."""
    return sorted(name for name, count in params.held_out.items() if count != "auto" or name in found)


def expect_setting(setting: str, value: object, found: object) -> None:
    problem = f"params.yaml: {setting} is {value}, but the artifact has {found}."
    expect(value == found, f"{problem} If you changed the setting, run `dvc repro`.")


def compare(where: Path, recorded: Mapping[str, Any], found: Mapping[str, Any]) -> str:
    """Hold recorded figures to those `found`, by dotted key, and each tally among them to its sum."""
    for key, value in found.items():
        claim = _at(recorded, key)
        expect(claim == value, f"{where.as_posix()}: {key} is {claim}, but the content gives {value}.")
    _add_up(where, recorded)
    return f"{len(found)} figures of {where.as_posix()} agree with the content"


def _at(figures: Any, dotted_key: str) -> Any:
    for part in dotted_key.split("."):
        figures = figures.get(part) if isinstance(figures, dict) else None
    return figures


def _add_up(where: Path, counts: Mapping[str, Any]) -> None:
    if isinstance(counts.get("read"), int):
        read, kept, dropped = counts["read"], counts["kept"], sum(counts["dropped"].values())
        expect(
            read == kept + dropped, f"{where.as_posix()}: {read} read, but {kept} kept, {dropped} dropped."
        )
    for inner in counts.values():
        if isinstance(inner, dict):
            _add_up(where, inner)


def expect_checksums(path: Path) -> None:
    """An .npz or .pt file is a zip archive, with a CRC for each member."""
    with zipfile.ZipFile(path) as archive:
        damaged = archive.testzip()
    expect(not damaged, f"{path.as_posix()}: {damaged} fails its checksum. Run `dvc checkout --force`.")


# MERGED Whether a stream or a set of windows still reads as text, in any language and with any tokenizer.
#
# Each sample is held against a shuffled copy of itself. Text differs from that in two ways: its pairs of
# neighbours recur, and it gives the same ids when decoded and encoded again. Either one clears a sample.
# Pairs recur in the ids of another tokenizer too, so some samples must pass the second test.

Verdict = Literal["text", "shuffled", "no order", "unclear"]

_SAMPLE_TOKENS = 8192
_SAMPLES = 128  # of a split, or two for each of its files if that is more
_WINDOW_SAMPLES = 16  # fewer, since windows are quick to build, and their audit should be too
_MOST_SAMPLES = 4096
_ENCODED_AGAIN = 64  # one sample in so many, whatever its pairs show
_ENOUGH_PAIRS = 400  # distinct ones: with fewer, as in a list of digits, text may show no order
_ENOUGH_BREAKS = 25
_SHORTEST_ROW = 16  # a shorter one may be little more than a character that its end cuts
_EASILY_LOST = "".join(map(chr, range(0x800))) + "  e\u0301 ﬁ Ａ 日本語 \u200b\u2028 𝐇👩\U000f0000\r\n\n\n "


def is_lossless(tokenizer: Tokenizer) -> bool:
    """Whether it keeps different texts apart."""
    return tokenizer.decode(tokenizer.encode([_EASILY_LOST]).ids) == _EASILY_LOST


def reads_as_text(subject: Subject) -> str:
    if (seq_len := subject.contents.seq_len) and seq_len < _SHORTEST_ROW:
        raise Skipped(f"Rows of {seq_len} tokens are too short to tell text from shuffled tokens.")
    tokenizer = subject.tokenizer if subject.tokenizer_path.exists() else None
    random, verdicts, first = np.random.default_rng(0), Counter[Verdict](), dict[Verdict, str]()
    samples = _WINDOW_SAMPLES if subject.kind == "windows" else _SAMPLES
    is_exact = tokenizer is not None and is_lossless(tokenizer)
    for name, split in subject.contents.splits.items():
        count = min(-(-len(split) // _SAMPLE_TOKENS), max(samples, 2 * len(split.files)), _MOST_SAMPLES)
        starts = np.linspace(0, max(0, len(split) - _SAMPLE_TOKENS), count, dtype=np.int64)
        for number, start in enumerate(starts.tolist()):
            ids, strict = split.read(start, start + _SAMPLE_TOKENS), number % _ENCODED_AGAIN == 0
            verdict = judge(ids, tokenizer, random, strict=strict and is_exact)
            verdicts[verdict] += 1
            first.setdefault(verdict, f"The first is at {_place(subject, name, start)}.")
    shuffled_on_purpose = subject.name == "quality" and subject.settings.shuffle == "tokens"
    cause = " quality.shuffle is `tokens`." if shuffled_on_purpose else ""
    total, looks_shuffled = verdicts.total(), "samples look like shuffled tokens, or another tokenizer's."
    if verdicts["shuffled"]:
        raise Failed(f"{verdicts['shuffled']} of {total} {looks_shuffled} {first['shuffled']}{cause}")
    # Without the tokenizer, one sample of random words or keys would look the same.
    expect(verdicts["no order"] <= total / 2, f"{verdicts['no order']} of {total} {looks_shuffled}{cause}")
    if verdicts["text"] == 0:
        expect(not shuffled_on_purpose, f"No sample reads as text.{cause}")
        raise Skipped("It has too few tokens, or too few kinds of them, to tell text from shuffled tokens.")
    rest = ", and the rest are unclear" if verdicts["text"] < total else ""
    return f"{verdicts['text']} of {total} samples read as text{rest}"


def _place(subject: Subject, split: str, position: int) -> str:
    seq_len = subject.contents.seq_len
    return f"row {position // seq_len}" if seq_len else f"position {position} of {split}"


def judge(
    ids: Ids, tokenizer: Tokenizer | None, random: np.random.Generator, *, strict: bool = False
) -> Verdict:
    """With `strict`, recurring pairs don't clear a sample that the tokenizer can tell from text."""
    control = random.permutation(ids)
    (recurrence, _), (by_chance, distinct) = _recurrence(ids), _recurrence(control)
    # The difference is a G statistic, whose variance grows with the distinct or the repeated pairs,
    # whichever are fewer. This bound is five standard deviations or more.
    has_order = recurrence - by_chance > 20 * np.sqrt(min(distinct, len(ids) - distinct) + 1)
    if ids.min() < 0 or (tokenizer and ids.max() >= tokenizer.vocab_size):
        tokenizer = None
    if has_order and not (strict and tokenizer):
        return "text"
    if tokenizer is None:
        return "no order" if len(ids) >= _SAMPLE_TOKENS // 2 and distinct >= _ENOUGH_PAIRS else "unclear"
    breaks, by_chance = _breaks(ids, tokenizer), _breaks(control, tokenizer)
    if by_chance < _ENOUGH_BREAKS:
        return "text" if has_order else "unclear"
    return "shuffled" if breaks > by_chance / 2 else "text"


def _pairs(ids: Ids) -> Ids:
    wide = ids.astype(np.int64)
    return wide[:-1] << 32 | wide[1:]


def _recurrence(ids: Ids) -> tuple[float, int]:
    """How strongly pairs of neighbours recur, and how many distinct pairs there are."""
    counts = np.unique(_pairs(ids), return_counts=True)[1]
    return float(2 * (counts * np.log(counts)).sum()), len(counts)


def _breaks(ids: Ids, tokenizer: Tokenizer) -> int:
    """The tokens that are lost when the text between markers is decoded and encoded again."""
    is_marker = np.isin(ids, list(tokenizer.markers.values()))
    # A stretch's ends tell nothing: a tokenizer may trim spaces there, and the sample cuts words.
    stretches = [part[1:] for part in np.split(ids, np.flatnonzero(is_marker)) if len(part) > 3]
    again = tokenizer.encode([tokenizer.decode(stretch) for stretch in stretches]).to_lists()
    return sum(
        (Counter(stretch[1:-1].tolist()) - Counter(encoded)).total()
        for stretch, encoded in zip(stretches, again, strict=True)
    )


# MERGED The checks that all token artifacts share.


def intact(subject: Subject) -> str:
    tokens = sum(map(len, subject.contents.splits.values()))
    if subject.path.is_file() and zipfile.is_zipfile(subject.path):
        expect_checksums(subject.path)
        return f"{tokens:,} tokens, with good checksums"
    return f"{tokens:,} tokens"


def tokenizer(subject: Subject) -> str:
    """Check that the tokenizer has the hash that the artifact records."""
    actual, records = subject.tokenizer.sha256, {}
    if subject.metrics_path.exists() and "tokenizer_sha256" in subject.metrics:  # as earlier releases wrote
        records[subject.metrics_path] = subject.metrics
    try:
        records[subject.path] = subject.about
    except Skipped:
        if not records:
            raise
    for path, record in records.items():
        expect(
            (recorded := str(record.get("tokenizer_sha256"))) == actual,
            f"{path.as_posix()} names the tokenizer {recorded[:12]}, but {subject.tokenizer.path} is "
            f"{actual[:12]}. Run `dvc repro`, or restore the tokenizer.",
        )
    return f"{subject.tokenizer.path} has the recorded hash, {actual[:12]}"


def ids(subject: Subject) -> str:
    lowest = min(found.lowest for found in subject.scans.values())
    highest = max(found.highest for found in subject.scans.values())
    expect(lowest >= 0, f"It has the negative id {lowest}.")
    size = subject.tokenizer.vocab_size
    expect(highest < size, f"It has the id {highest}, but {subject.tokenizer.path} has {size} entries.")
    return f"the highest is {highest}, in a vocabulary of {size}"


def validation(subject: Subject) -> str:
    held_out = sum(found.rows for name, found in subject.scans.items() if name != "train")
    unit = "examples" if subject.kind == "sft" else "documents"
    if held_out == 0:
        raise Skipped(f"It holds out no {unit}.")
    copies = subject.scans["train"].held_out_copies
    expect(copies == 0, f"{copies:,} training {unit} are also held out for validation.")
    return f"none of its {held_out:,} {unit} is in the train split"


def origins(subject: Subject) -> str:
    for split, found in subject.scans.items():
        listed = subject.origins(split)
        lengths = (to_numpy(part["tokens"]) for part in listed.parts([]))
        problem = f"{listed.path.as_posix()} lists other lengths than the content has."
        expect(has_lengths(found, lengths), problem)
    return f"all {sum(found.rows for found in subject.scans.values()):,} have an origin of their own length"


def expect_dtype(subject: Subject, dtype: str) -> None:
    for split in subject.contents.splits.values():
        for file in split.files:
            expect(file.dtype == np.dtype(dtype), f"Its ids are {file.dtype}, and should be {dtype}.")
