"""`show --random` and `show --changed`."""

import json
import random
import re
from collections import Counter

import pytest

from corpusmill.core import snapshots
from corpusmill.inspect import changes
from corpusmill.inspect.documents import draw
from tests.helpers import run_stages
from tests.inspect.report import blended

SCRIPT = """
def process(document):
    number = int(document.text.split()[1])
    return None if number % 3 == 0 else document.text.replace("odd", "\\x1b[2Jstrange")
"""


def section(number):
    return f"Section {number} is {'odd' if number % 2 else 'even'}. " + "It goes on and on. " * 9


@pytest.fixture
def edited(tmp_path, monkeypatch):
    """Sixty sections of one line of one file, in several pieces."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(snapshots, "PIECE_BYTES", 3000)
    (tmp_path / "book.txt").write_text("|".join(map(section, range(60))))
    (tmp_path / "mine.py").write_text(SCRIPT)
    sources = {
        "local": {"book": {"path": "book.txt", "separator": "|"}},
        "custom": {"mine": {"source": "book", "script": "mine.py"}},
    }
    (tmp_path / "params.yaml").write_text(json.dumps({"sources": sources}))
    run_stages(tmp_path, "ingest book", "custom mine")
    return tmp_path


def test_each_change_is_held_against_its_own_section(edited, command):
    shown = json.loads(command("show", "mine", "--changed", "--limit", 99, "--json")[1])
    numbers = [number for number in range(60) if number % 3 and number % 2]
    assert (shown["kept"], shown["changed"]) == (40, len(numbers))
    assert shown["bytes"] - shown["bytes_before"] == 8 * len(numbers)
    assert [each["before"].strip() for each in shown["excerpts"]] == [section(n).strip() for n in numbers]
    drawn = json.loads(command("show", "mine", "--changed", "--random", 4, "--json")[1])["excerpts"]
    assert len(drawn) == 4 and drawn != shown["excerpts"][:4] and all(e in shown["excerpts"] for e in drawn)
    output = command("show", "mine", "--changed")[1]
    assert "\n- Section 1 is odd. It goes" in output and "\n+ Section 1 is \\x1b[2Jstrange. It" in output
    assert output.splitlines()[-1].startswith("Changed 20 of the 40 documents kept")

    (edited / "book.txt").write_text("\n|".join(map(section, range(60))))
    run_stages(edited, "ingest book")
    assert "changed after it was made" in command("show", "mine", "--changed")[0]


def test_a_difference_turns_the_old_text_into_the_new(monkeypatch):
    monkeypatch.setattr(changes, "_WINDOW", 7)
    generator = random.Random(0)
    for _ in range(300):
        old, new = (
            [generator.choice(["", "a", "a b", "c, d"]) for _ in range(generator.randint(1, 30))]
            for _ in "ab"
        )
        new = [*old[: len(old) // 2], *new[:5], *old[len(old) // 3 :]] if generator.random() < 0.7 else new
        patched, at = [], 0
        for sign, runs in changes.differing_lines("\n".join(old), "\n".join(new), 100):
            text = "".join(text for text, _ in runs).replace("␣", " ")
            if sign == "@":
                first = int(text.split()[1]) - 1
                patched, at = patched + old[at:first], first
                continue
            if sign != "+":
                assert old[at] == text
                at += 1
            if sign != "-":
                patched.append(text)
        assert patched + old[at:] == new


def test_a_small_edit_in_a_long_line_is_shown_with_its_context():
    before = f"{'word ' * 5000}ann@example.com{' more' * 5000}"
    lines = changes.differing_lines(before, before.replace("ann@example.com", "[EMAIL]"), 10)
    texts = [sign + "".join(text for text, _ in runs) for sign, runs in lines]
    assert texts[0] == "@line 1" and len(texts) == 3
    assert re.fullmatch(r"\+…word word \[EMAIL\] more more ?…", texts[2])


def test_draws_are_distinct_and_even():
    assert draw(3, 5, 0) == [0, 1, 2] and len(set(draw(10**11, 100, 0))) == 100
    counts = Counter(tuple(draw(4, 2, seed)) for seed in range(3000))
    assert len(counts) == 6 and all(430 < count < 570 for count in counts.values())


def test_random_rows_are_those_at_their_places(tmp_path_factory, prose, monkeypatch, command):
    monkeypatch.chdir(blended.shared(tmp_path_factory, prose))

    def show(*arguments):
        return json.loads(command("show", *arguments, "--json")[1])["excerpts"]

    for name, unit in (("clean", "document"), ("shards/blend", "position"), ("chat_sets/votes", "example")):
        drawn = show(name, "--random", 3)
        assert drawn == show(name, "--random", 3, "--seed", 0) != show(name, "--random", 3, "--seed", 1)
        assert len(drawn) == 3 and drawn == [show(name, each[unit])[0] for each in drawn]
    listed, drawn = (
        show("raw/blend", "--dropped", "--limit", 99),
        show("raw/blend", "--dropped", "--random", 6),
    )
    assert len(drawn) == 6 and all(each in listed for each in drawn)
    assert show("clean", "--dropped", "language", "--random", 2) == show("clean", "--dropped", "language")
    assert command("show", "clean", "--changed")[1] == "Changed 0 of the 60 documents kept.\n"
    for arguments, words in {
        "clean 3 --random 2": "does not go with ROW",
        "clean --random 0": "from 1 to",
        "clean --seed 1": "Add --random",
        "raw/blend --changed": "curated or custom",
        "clean --changed --dropped": "does not go with --dropped",
    }.items():
        assert words in command("show", *arguments.split())[0]
