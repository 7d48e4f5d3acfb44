import json
import random
import sys
from pathlib import Path

import numpy as np
import pytest

from corpusmill import Project, cli
from corpusmill.core.arrays import as_text_array
from corpusmill.core.documents import documents
from corpusmill.inspect import profile_facts, survey
from corpusmill.inspect.profile_facts import profile_of
from corpusmill.inspect.topics import find_topics
from stages import curate, ingest

ENGLISH = "the of and to that it with for was on this they have from which would there their about".split()  # noqa: SIM905
KINDS = [
    "court judge ruling lawyer verdict appeal trial witness".split(),  # noqa: SIM905
    "protein enzyme tissue genome mutation membrane neuron receptor".split(),  # noqa: SIM905
    ["经济", "市场", "银行", "投资", "价格", "企业", "贸易", "增长"],
]


def prose(rng, kind=0, words=250):
    return " ".join(rng.choices(ENGLISH + KINDS[kind], k=words)) + "."


def tables(texts, size=97):
    for start in range(0, len(texts), size):
        part = texts[start : start + size]
        yield documents(part, "a.jsonl", range(start + 1, start + 1 + len(part)))


def write_rows(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


@pytest.fixture
def profile(tmp_path, monkeypatch, capsys):
    """Run the command in an empty folder, and return what it prints, or its error."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["corpusmill", "profile", *arguments])
        with pytest.raises(SystemExit) as ended:
            cli.main()
        output = capsys.readouterr().out
        return ended.value.code or (json.loads(output) if "--json" in arguments else output)

    return run


def test_topics_keep_kinds_apart():
    rng = random.Random(0)

    def text(kind):
        return "".join(rng.choices(KINDS[2], k=30)) if kind == 2 else prose(rng, kind, 60)

    kinds = [rng.randrange(3) for _ in range(300)]
    topics = find_topics(as_text_array(list(map(text, kinds))))
    sizes = [len(topic.places) for topic in topics]
    assert sizes == sorted(sizes, reverse=True) and sum(sizes) == 300
    for topic in topics:
        (kind,) = {kinds[place] for place in topic.places}
        assert topic.words[0] in KINDS[kind]


def test_texts_that_share_few_words_need_no_topic():
    texts = as_text_array([f"{a}{b}" for a in "abcdefghij" for b in "abcdefghij"] * 2)
    assert 0 < sum(len(topic.places) for topic in find_topics(texts)) < len(texts)


def test_the_settings_that_it_prints_mend_every_problem(profile):
    rng = random.Random(1)
    texts = [
        prose(rng, index % 2) + "\nAll rights reserved by the owner." * (index < 40) for index in range(80)
    ]
    texts += [texts[0], texts[1] + " And more.", "Page not found", prose(rng) + " cafÃ©"]
    texts += [prose(rng) + damage for damage in (" <b>so</b>", "\x00", "\ufffd")]
    texts += ["Der Hund läuft über die Straße, und die Katze schläft auf dem Dach des Hauses. " * 9]
    code = [f"def f{n}(x):\n    with the_lock:\n        return '<b>{n}</b>'\n" * (9 + n) for n in range(12)]
    write_rows("a.jsonl", [{"text": text} for text in [*texts, *code]])
    before = profile("a.jsonl", "--json")
    assert (before["documents"], before["text_bytes"]) == (100, len("".join(texts + code).encode()))
    assert before["repeated_lines"][0] == {"text": "All rights reserved by the owner.", "documents": 40}
    assert {problem["kind"] for problem in before["problems"]} == {
        *("copies", "recurring_lines", "other_languages", "too_short"),
        *("markup", "mojibake", "control_characters", "replacement_characters"),
    }

    entry = profile("a.jsonl").strip().splitlines()[-1].replace("NAME", "a")
    Path("params.yaml").write_text(f"sources:\n  local:\n    a: {{path: a.jsonl}}\n  curated:\n{entry}\n")
    assert "is not built" in profile("clean")
    assert "Did you mean clean?" in profile("claen")
    ingest.main("a")
    curate.main("clean")
    assert profile("a", "--json") == before
    after = profile("clean", "--json")
    assert (after["documents"], after["problems"]) == (96, [])
    assert [each.text for each in Project().documents("clean")][-12:] == code


@pytest.mark.parametrize("sampled", [400, 2000])
def test_a_sample_does_not_understate_the_copies(monkeypatch, sampled):
    monkeypatch.setattr(survey, "SAMPLE_DOCUMENTS", sampled)
    rng = random.Random(2)
    texts = [prose(rng, words=80) for _ in range(1400)]
    texts += [text + " more" for text in texts[:400]] + ["Page not found"] * 200
    rng.shuffle(texts)
    sample = survey.survey(tables(texts)).sample
    assert len(sample) == sampled
    error = 0.05 if sampled < len(texts) else 1e-9
    assert sample["has_exact_copy"].mean() == pytest.approx(199 / 2000, abs=error)
    assert sample["has_near_copy"].mean() == pytest.approx(400 / 2000, abs=error)


def test_the_sample_is_bounded_and_the_same_however_it_is_read(monkeypatch):
    monkeypatch.setattr(survey, "SAMPLE_DOCUMENTS", 50)
    monkeypatch.setattr(survey, "_SAMPLE_BYTES", 1 << 14)
    rng = random.Random(3)
    texts = [prose(rng, 2, rng.randrange(1, 400)) for _ in range(200)]
    found = survey.survey(tables(texts))
    assert sum(map(len, found.sample["text"])) <= 1 << 14
    for record, text in zip(found.sample, found.texts().to_pylist(), strict=True):
        whole = texts[record["line"] - 1]
        assert (text[:20], text[-20:]) == (whole[:20], whole[-20:])
    monkeypatch.setenv("CORPUSMILL_WORKERS", "3")
    assert np.array_equal(survey.survey(tables(texts, 7)).sample["row"], found.sample["row"])


def test_code_and_chats_are_not_told_to_lose_their_lines_or_markup(profile):
    code = [{"text": f"import os\ndef f{n}():\n    x = '<b>{n}</b>'\n    return x"} for n in range(20)]
    write_rows("code.jsonl", code)
    write_rows(
        "chats.jsonl", [{"prompt": f"A page for {n}?", "completion": "Sure:\n<p>Hi</p>"} for n in range(20)]
    )
    found = profile("code.jsonl", "chats.jsonl", "--json")
    assert (found["code"], found["chats"]) == (0.5, 20)
    assert not {problem["kind"] for problem in found["problems"]} & {"recurring_lines", "markup"}


def test_without_the_detector_it_says_what_it_can(profile, monkeypatch):
    monkeypatch.setattr(profile_facts, "find_spec", lambda name: None)
    texts = ["This is the house.", "Это большой дом.", "Das ist nicht der Hund von dem Haus.", "So it is."]
    write_rows("a.jsonl", [{"text": text} for text in texts])
    assert profile("a.jsonl", "--json")["languages"] is None
    assert "About 50% are not English" in profile("a.jsonl") and "pycld2" in profile("a.jsonl")


def test_hosts_are_counted_and_text_stays_text(profile):
    rows = [
        {"body": f"\x1b[2Jhello\u202e ann@example.com\n{n}", "url": "http://A.example\x1b/x"} for n in "ab"
    ]
    write_rows("a\x1b.jsonl", [{"body": "no address"}, *rows, {"body": "c", "url": "https://b.example"}])
    arguments = ["a\x1b.jsonl", "-S", "text_field=body"]
    assert profile(*arguments, "--json")["hosts"] == {"a.example\x1b": 0.5, "b.example": 0.25}
    printed = profile(*arguments)
    assert r"\x1b[2Jhello\u202e [EMAIL]" in printed and not {"\x1b", "\u202e"} & set(printed)


def test_one_long_document_gets_the_topics_of_its_passages():
    rng = random.Random(4)
    found = profile_of(tables([prose(rng, 0, 6000) + prose(rng, 1, 6000)]))
    assert {topic.words[0] in KINDS[0] for topic in found.topics} == {True, False}


def test_bad_input_is_explained(profile):
    Path("empty.txt").touch()
    Path("tiny.txt").write_text("hi")
    write_rows("odd.jsonl", [{"foo": "a b", "bar": "c d"}])
    assert "2 bytes in 1 document" in profile("tiny.txt")
    assert "no documents" in profile("empty.txt")
    assert "no file or folder" in profile("absent")
    assert "--set NAME=VALUE" in profile("odd.jsonl")
    assert "Did you mean text_field?" in profile("odd.jsonl", "-S", "text_fild=foo")
    assert "a name and a value" in profile("odd.jsonl", "-S", "foo")
