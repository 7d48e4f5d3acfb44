"""Read and write the tracked records of which documents are scored: set_aside.json and held_out.json.

A stage depends on its record and also writes to it. DVC hashes deps after a run, so the lock and the run
cache tie each output to the record that it agrees with. One file for both stages would rerun the first of
them whenever the second had chosen. An entry is one line, so that it is easy to delete and to merge.
"""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from corpusmill.core.errors import CorpusmillError
from corpusmill.core.files import check_version, write_bytes
from corpusmill.settings.scored import Request

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Choice:
    """The documents that one set has had from one source."""

    place: str  # the path or dataset that they were read from
    # By unit, the most that has been asked for, and how many of the first documents served that.
    asked: dict[str, tuple[float, int]] = field(default_factory=dict)
    hashes: list[int] = field(default_factory=list)  # of their content, in the order of use


def entry_name(request: Request) -> str:
    """Return the name of a request's entry. Whole chats have other hashes than prompts, and so another."""
    return f"{request.set_name}/{request.source}{' by chat' if request.unit == 'chats' else ''}"


def unit_name(request: Request) -> str:
    """Return the key of `Choice.asked` under which a request's amount compares with earlier ones."""
    return f"rows of {request.row_tokens + 1}" if request.unit == "rows" else request.unit


def read_choices(path: Path) -> dict[str, Choice]:
    """Return a record's entries by name, or none if there is no record yet."""
    return parse_choices(path.read_bytes(), path) if path.is_file() else {}


def parse_choices(content: bytes, path: Path) -> dict[str, Choice]:
    try:
        record = dict(json.loads(content))
        check_version(path, record.pop("format_version"), FORMAT_VERSION)
        return {
            name: Choice(
                str(entry["from"]),
                {unit: (amount + 0, int(count)) for unit, (amount, count) in entry["asked"].items()},
                [_number(word) for word in entry["hashes"].split()],
            )
            for name, entry in record.items()
        }
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise CorpusmillError(
            f"{path.as_posix()} can't be read. If it has a merge conflict, run `corpusmill build`, which "
            "mends that. Else restore it from git."
        ) from None


def choices_bytes(choices: Mapping[str, Choice]) -> bytes:
    """Return a record's content. The version comes last, so that each entry's line ends in a comma."""
    lines = []
    for name, choice in sorted(choices.items()):
        hashes = " ".join(f"{number:016x}" for number in choice.hashes)
        entry = {"from": choice.place, "asked": dict(sorted(choice.asked.items())), "hashes": hashes}
        lines.append(f"  {json.dumps(name)}: {json.dumps(entry)},\n")
    return f'{{\n{"".join(lines)}  "format_version": {FORMAT_VERSION}\n}}\n'.encode()


def write_choices(path: Path, choices: Mapping[str, Choice]) -> None:
    """Write a record, unless it already has these entries."""
    if not path.is_file() or read_choices(path) != choices:
        write_bytes(path, choices_bytes(choices))


def joined_choices(ours: Mapping[str, Choice], theirs: Mapping[str, Choice]) -> dict[str, Choice]:
    """Join two branches' entries, or raise a `ValueError`. Of two versions, one must continue the other."""
    joined = {**ours, **theirs}
    for name in ours.keys() & theirs.keys():
        shorter, longer = sorted((theirs[name], ours[name]), key=lambda choice: len(choice.hashes))
        if longer.hashes[: len(shorter.hashes)] != shorter.hashes:
            raise ValueError(f"each side chose other documents for {name}, so keep the line of one")
        asked = shorter.asked | longer.asked
        asked |= {unit: max(each, asked[unit]) for unit, each in shorter.asked.items()}
        joined[name] = Choice(longer.place, asked, longer.hashes)
    return joined


def _number(word: str) -> int:
    if not re.fullmatch("[0-9a-f]{16}", word):
        raise ValueError(word)
    return int(word, 16)
