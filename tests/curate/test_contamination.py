import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from corpusmill.chat.chat import text_of_turns
from corpusmill.core import layout
from corpusmill.core.errors import CorpusmillError
from corpusmill.matching.leaks import index_references
from corpusmill.matching.ngrams import words_of
from corpusmill.matching.passages import as_reference
from corpusmill.settings.params import parse_params
from tests.helpers import make_snapshot

LONG = "A farmer sells 12 eggs each day and keeps 3 for her own breakfast. How many are laid in a week?"
SHORT = "Which river flows through the capital city of Hungary?"


def test_thirteen_shared_words_are_a_match_and_twelve_are_not(curate):
    words = LONG.split()
    twelve, thirteen = (f"Quiz: {' '.join(words[2 : 2 + count])} etc." for count in (12, 13))
    result = curate([twelve, thirteen, LONG.upper().replace(" ", ",\n")], questions=[SHORT, LONG])
    assert result.texts == [twelve]
    match = {"source": "chats", "file": "input.jsonl", "line": 2}
    entry = {"file": "input.jsonl", "line": 2, "reason": "contaminated", "matched": match, "row": 1}
    assert result.dropped[0] == entry


def test_a_short_question_is_matched_whole_and_a_tiny_one_is_reported(curate, capsys):
    texts = [f"Trivia. {SHORT} The Danube.", SHORT.replace("Hungary", "France"), "Is it true? Yes."]
    result = curate(texts, questions=["Is it true?", SHORT, LONG])
    assert result.matches == {1: 2}
    assert result.metrics["noted"] == {"references_too_short": 1}
    assert "1 texts of under 8 words" in capsys.readouterr().err


def test_references_that_could_match_nothing_are_an_error(curate):
    with pytest.raises(CorpusmillError, match=r"clean\.decontaminate .* under 8 words.*text_field"):
        curate([LONG], questions=["42", "B"])


def test_several_references_across_pieces(curate, prose, small_pieces):
    make_snapshot(layout.snapshot_path("docs"), prose[:40])
    texts = [SHORT, "Nothing to see.", prose[39][200:500]]
    result = curate(texts, questions=[LONG, SHORT], decontaminate=["docs", "chats"])
    matches = [(entry["matched"]["source"], entry["matched"]["line"]) for entry in result.dropped]
    assert matches == [("chats", 2), ("docs", 40)]


def test_a_chat_reference_is_found_by_its_question_and_not_by_its_system_prompt(curate):
    contents = {"system": LONG, "user": SHORT, "assistant": "It is the Danube, which splits Buda from Pest."}
    turns = [{"role": role, "content": content, "train": False} for role, content in contents.items()]
    make_snapshot(layout.snapshot_path("chats"), ["\n".join(contents.values())], [turns])
    result = curate([f"{LONG} Hello!", f"{SHORT} No idea."], decontaminate="chats")
    assert result.matches == {2: 1}


def exchange(question, answer):
    contents = {"user": question, "assistant": answer}
    return [{"role": role, "content": text, "train": role != "user"} for role, text in contents.items()]


@pytest.mark.parametrize(("text_field", "found"), [("question", [-1, 0]), (None, [0, 0])])
def test_only_a_field_that_the_user_names_goes_before_the_chat(tmp_path, text_field, found):
    params = parse_params(
        json.dumps({"sources": {"local": {"exam": {"path": "x", "text_field": text_field}}}})
    )
    exam = as_reference(make_snapshot(tmp_path / "exam", [SHORT], [exchange("Why?", LONG)]), params)
    assert index_references([exam], 13).matches(words_of([LONG, f"Trivia. {SHORT}"])).tolist() == found


@pytest.mark.parametrize(
    "turns",
    [
        exchange(LONG, SHORT),
        exchange(f"{LONG}\n\n{SHORT}", "Yes"),
        exchange(f"{LONG}\n\n{SHORT}\n\nA. The Danube\nB. The Nile", "The Danube"),
    ],
)
def test_a_short_question_or_answer_is_sought_alone(curate, turns):
    make_snapshot(layout.snapshot_path("chats"), [text_of_turns(turns)], [turns])
    assert curate(["The Danube", f"Trivia. {SHORT} No idea."], decontaminate="chats").matches == {2: 1}


def test_turns_beside_a_text_are_searched_too(curate):
    turns = [None, exchange(SHORT, "The Danube."), exchange("Hi", "Hello"), exchange("Hi", "Hello")]
    result = curate(["Plain.", "A passage.", LONG, "Another."], turns=turns, questions=[LONG, SHORT])
    assert result.matches == {2: 2, 3: 1}


def test_masking_does_not_hide_a_question(curate):
    question = "Ann dials 212-555-0100 twice and then hangs up. How many digits did she press?"
    assert curate([question, SHORT], questions=[question], mask_phones=True).texts == [SHORT]


TEXTS = st.lists(st.text("aab", min_size=1, max_size=16), min_size=1, max_size=5)


@given(texts=TEXTS, references=TEXTS, size=st.integers(1, 11))
def test_matches_equal_a_naive_search(tmp_path, texts, references, size):
    def overlap(text, reference):
        count = min(size, len(reference))
        ngrams = (reference[start : start + count] for start in range(len(reference) - count + 1))
        return count >= min(size, 8) and any(ngram in text for ngram in ngrams)

    texts = [*texts, references[0][:5], references[0][5:], "b" + references[-1]]
    snapshot = make_snapshot(tmp_path / "references", [" ".join(letters) for letters in references])
    matches = index_references([snapshot], size).matches(words_of([" ".join(letters) for letters in texts]))
    for text, match in zip(texts, matches.tolist(), strict=True):
        assert match in ([i for i, reference in enumerate(references) if overlap(text, reference)] or [-1])
