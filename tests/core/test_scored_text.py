"""What counts as scored text: boilerplate, fragments, prompts, benchmarks and origins."""

import json
from collections import Counter
from itertools import count
from pathlib import Path

import numpy as np
import pytest

from corpusmill.chat.chat import text_of_turns
from corpusmill.core import layout
from corpusmill.core.documents import Tally, documents
from corpusmill.core.files import read_json, write_json
from corpusmill.core.snapshots import MANIFEST
from corpusmill.matching.boilerplate import BOILERPLATE, common_shares, find_boilerplate
from corpusmill.matching.held_out import HeldOut, is_dropped, load_held_out
from corpusmill.settings.params import parse_params
from tests.helpers import make_snapshot

_NUMBERS = count()


def fresh(words):
    """Words that no other text has."""
    return " ".join(f"w{next(_NUMBERS)}" for _ in range(words))


def changed(text, *places):
    return " ".join(fresh(1) if place in places else word for place, word in enumerate(text.split()))


def chat(user, assistant, system=None):
    contents = {"system": system, "user": user, "assistant": assistant}
    return [{"role": role, "content": text, "train": False} for role, text in contents.items() if text]


def chat_snapshot(folder, chats):
    return make_snapshot(folder, list(map(text_of_turns, chats)), chats)


def dropped(held_out, source):
    flags = [is_dropped(held_out.screen_for(source).of_documents(piece.read())) for piece in source.pieces]
    return np.concatenate(flags).tolist()


@pytest.fixture
def drops(tmp_path):
    """Tell which of the other documents of a source go with the scored ones."""

    def judge(scored, others):
        chosen = make_snapshot(tmp_path / "chosen", scored)
        source = make_snapshot(tmp_path / "source", [*scored, *others])
        np.save(tmp_path / "chosen" / BOILERPLATE, find_boilerplate(chosen, source))
        flags = dropped(HeldOut({"chosen": chosen}), source)
        assert all(flags[: len(scored)])
        return flags[len(scored) :]

    return judge


@pytest.mark.parametrize("own_words", [5, 30, 300])
@pytest.mark.parametrize("form", ["{licence} {own}", "{own} {licence}", "{licence} {own} {footer}"])
def test_a_licence_makes_no_copy_and_hides_none(drops, small_pieces, form, own_words):
    shared = {"licence": fresh(90), "footer": fresh(20)}
    scored = form.format(own=fresh(own_words + 3 * form.endswith("footer}")), **shared)
    neighbours = [form.format(own=fresh(words), **shared) for words in (6, 10, 20, 40, 80, 500)]
    pages = [f"{fresh(200)} {scored} {fresh(200)}" for _ in range(10)]
    assert drops([scored], [*neighbours, *pages]) == [False] * 6 + [True] * 10


@pytest.mark.parametrize("changes", [lambda _: (), lambda _: (0, 50, 55, 199), lambda n: (n, 90 + 7 * n)])
def test_pages_that_quote_a_document_make_no_boilerplate(drops, changes):
    scored = fresh(200)
    pages = [f"{fresh(300)} {changed(scored, *changes(number))} {fresh(50)}" for number in range(10)]
    excerpts = [" ".join(scored.split()[: 100 + number]) for number in range(10)]
    assert all(drops([scored], [*pages, *excerpts]))


def test_a_scored_page_that_quotes_a_scored_document_makes_no_boilerplate(drops):
    quoted = fresh(100)
    pages = [f"{fresh(300)} {changed(quoted, 50)}" for _ in range(10)]
    assert all(drops([f"{fresh(300)} {quoted}", quoted], pages))


@pytest.mark.parametrize("scored", [3, 20])
def test_a_header_that_scored_documents_share_is_boilerplate(drops, scored):
    header = fresh(60)
    texts = [f"{header} {fresh(10)}" for _ in range(scored + 1)]
    assert drops(texts[1:], [texts[0], f"{fresh(99)} {texts[1]}"]) == [False, True]


def test_a_document_that_is_all_boilerplate_takes_only_those_that_have_all_of_it(drops):
    licence = fresh(90)
    scored = [licence, *(f"{licence} {fresh(30)}" for _ in range(20))]
    assert drops(scored, [f"{licence} {fresh(30)}", f"{changed(licence, 1)} {fresh(30)}"]) == [True, False]


def test_the_share_that_could_take_others_along_is_measured(tmp_path):
    licence, phrase = fresh(90), fresh(9)
    candidates = [licence, f"{licence} {fresh(30)}", phrase, f"{licence} {fresh(300)}", fresh(9), fresh(2)]
    others = [f"{licence} {fresh(30)} {phrase}" for _ in range(5)]
    source = make_snapshot(tmp_path / "source", [*candidates, *others, *[candidates[4]] * 9])
    assert common_shares(candidates, source).tolist() == [1, 78 / 108, 1, 78 / 378, 0, 0]


def test_the_lines_of_a_scored_document_go_unless_they_are_tiny_or_boilerplate(drops):
    notice, lines = [fresh(10), fresh(10)], [fresh(words) for words in (7, 8, 12, 13)]
    neighbours = ["\n".join([fresh(50), *notice]) for _ in range(6)]
    found = drops(["\n".join([*lines, *notice])], [*lines, *notice, changed(lines[2], 11), *neighbours])
    assert found == [False, True, True, True] + [False] * 9


def test_a_chat_goes_for_its_prompt_unless_that_is_an_everyday_one(tmp_path):
    system, prompt, answer = fresh(40), fresh(8), fresh(60)
    scored = chat_snapshot(tmp_path / "val", [chat(prompt, answer, system), chat("Hello", fresh(20), system)])
    held_out = HeldOut(set_aside={"sft": {"val": scored}})
    leaks = [chat(prompt.upper(), fresh(60)), chat(prompt, fresh(60), fresh(30))]
    innocent = [chat("Hello", "Hi", system), chat(fresh(8), "Yes", system)]
    assert dropped(held_out, chat_snapshot(tmp_path / "chats", leaks + innocent)) == [
        True,
        True,
        False,
        False,
    ]
    plain = make_snapshot(tmp_path / "plain", [f"{fresh(200)} Q: {prompt} A: {answer}", "Hello", system])
    assert dropped(held_out, plain) == [True, False, False]


@pytest.mark.parametrize(
    ("prompt", "goes"),
    [("ジョークを教えてください", False), ("ハンガリーの首都を流れる川の名前は何ですか", True)],
)
def test_an_everyday_prompt_may_have_many_characters(tmp_path, prompt, goes):
    held_out = HeldOut({"val": chat_snapshot(tmp_path / "val", [chat(prompt, fresh(40))])})
    assert dropped(held_out, chat_snapshot(tmp_path / "chats", [chat(prompt, fresh(40))])) == [goes]


def held_out_of(params, **manifest):
    """Open the held-out folders of a project, with more keys in their manifests."""
    for path in layout.HELD_OUT.glob(f"*/{MANIFEST}"):
        write_json(path, read_json(path) | manifest)
    return load_held_out(parse_params(json.dumps(params)))


def test_each_benchmark_is_sought_by_one_ngram_and_counted_by_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    question, answer, short, other = fresh(30), fresh(60), fresh(9), fresh(40)
    chat_snapshot(layout.HELD_OUT / "exam", [chat(question, answer), chat(short, fresh(50))])
    make_snapshot(layout.HELD_OUT / "quiz", [other])
    sources = {"local": {"exam": {"path": "a"}, "quiz": {"path": "b"}}}
    held_out = held_out_of({"sources": sources, "held_out": {"exam": None, "quiz": None}})
    quotes = [question.split()[:13], answer.split()[9:22], [short], other.split()[:13], other.split()[:12]]
    pages = make_snapshot(Path("pages"), [f"{fresh(200)} {' '.join(quote)}" for quote in quotes])
    tally = Tally()
    assert len(held_out.keep_out(pages, tally)) == 1
    assert +tally.dropped == Counter({"benchmark.exam": 3, "benchmark.quiz": 1})


@pytest.mark.parametrize(
    ("name", "by_origin", "goes"),
    [
        ("masked", True, True),
        ("masked", False, False),
        ("again", True, True),
        ("other_field", True, False),
        ("outside", True, False),
        ("hub", True, False),
    ],
)
def test_a_rewritten_document_is_known_by_its_origin(tmp_path, monkeypatch, name, by_origin, goes):
    monkeypatch.chdir(tmp_path)
    local = {"path": "input.jsonl"}
    sources = {
        "local": {
            "mail": local,
            "again": local | {"max_documents": 2},
            "other_field": local | {"text_field": "title"},
            "outside": {"path": str(tmp_path.parent / "input.jsonl")},
        },
        "hub": {"hub": {"dataset": "some/mail"}},
        "curated": {"masked": {"source": "mail", "mask_emails": True}},
    }
    make_snapshot(layout.HELD_OUT / "mail", [fresh(20)])
    held_out = held_out_of({"sources": sources, "held_out": {"mail": 1}}, by_origin=by_origin)
    source = make_snapshot(layout.snapshot_path(name), [fresh(20), fresh(20)])
    assert len(held_out.keep_out(source)) == 2 - goes
    parts = documents([fresh(5), fresh(5), fresh(5)], "input.jsonl", [1, 1, 2])
    assert is_dropped(held_out.screen_for(source).of_documents(parts)).tolist() == [goes, goes, False]
