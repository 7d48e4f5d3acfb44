"""A question keeps its passage and its choices, in every file format."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from corpusmill import CorpusmillError, read
from corpusmill.chat.chat import UnusableChat
from corpusmill.chat.layouts import read_chat
from tests.chat.chats import chat
from tests.helpers import write_jsonl

Q, TEXTS = "Which is a mammal?", ["Cod", "Whale", "Ant"]
LISTED = f"{Q}\n\nA. Cod\nB. Whale\nC. Ant"
QUIZ = {"question": Q, "choices": TEXTS}


@pytest.mark.parametrize(
    ("row", "prompt", "answer"),
    [
        (QUIZ | {"answer": 1}, LISTED, "Whale"),
        (QUIZ | {"answer": 0}, LISTED, "Cod"),
        (QUIZ | {"answer": "(b)"}, LISTED, "Whale"),
        (QUIZ | {"answer": "B, as it has lungs"}, LISTED, "B, as it has lungs"),
        (QUIZ | {"question": LISTED, "answer": "B"}, LISTED, "Whale"),
        ({"question": Q, "options": dict(zip("ABC", TEXTS, strict=True)), "answer": "B"}, LISTED, "Whale"),
        ({"question": Q, "options": str(TEXTS), "answer": "1"}, LISTED, "Whale"),
        ({"Question": Q, "A": "Cod", "B": "Whale", "C": "Ant", "Answer": "B"}, LISTED, "Whale"),
        (
            {"question": Q, "choices": {"text": TEXTS, "label": list("ABC")}, "answerKey": "B"},
            LISTED,
            "Whale",
        ),
        (
            {"question": Q, "choices": {"text": TEXTS[:2], "label": ["1", "2"]}, "answerKey": "1"},
            f"{Q}\n\n1. Cod\n2. Whale",
            "Cod",
        ),
        ({"ctx": Q, "endings": TEXTS, "label": "1"}, LISTED, "Whale"),
        ({"question": "1 + 1?", "choices": ["1", "2"], "answer": 1}, "1 + 1?\n\nA. 1\nB. 2", "2"),
        ({"article": "Sea.", "question": Q, "options": TEXTS, "answer": "B"}, f"Sea.\n\n{LISTED}", "Whale"),
        ({"question": "Is it wet?", "passage": "Sea.", "answer": False}, "Sea.\n\nIs it wet?", "No"),
        (
            {"question": Q, "context": "Sea.", "answers": {"text": ["Whale", "A whale"]}},
            f"{Q}\n\nSea.",
            "Whale",
        ),
        ({"messages": chat(LISTED, "B"), "choices": TEXTS}, LISTED, "B"),
    ],
)
def test_the_parts_are_in_the_prompt_and_the_answer_is_spelled_out(tmp_path, row, prompt, answer):
    write_jsonl(tmp_path / "rows.jsonl", [row])
    pq.write_table(pa.Table.from_pylist([row]), tmp_path / "rows.parquet")
    assert [[turn["content"] for turn in each.turns] for each in read(tmp_path)] == [[prompt, answer]] * 2


def test_named_fields_keep_the_choices_too():
    parsed = read_chat({"q": Q, "a": 1, "choices": TEXTS}, fields={"user": "q", "assistant": "a"})
    assert [turn["content"] for turn in parsed.turns] == [LISTED, "Whale"]


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        (QUIZ | {"answer": "E"}, "unplaced_answer"),
        (QUIZ | {"answer": -1}, "unplaced_answer"),
        (QUIZ | {"answer": [0, 1]}, "unplaced_answer"),
        (QUIZ | {"choices": ["1", "2"], "answer": "1"}, "unplaced_answer"),
        (QUIZ | {"choices": [["Cod"], ["Ant"]], "answer": 1}, "unplaced_choices"),
        ({"question": Q, "passage": {"sentences": ["Sea."]}, "answer": "Whale"}, "unplaced_passage"),
        ({"messages": chat(Q, "B"), "choices": TEXTS}, "unplaced_choices"),
        ({"messages": chat(Q, "Whale"), "context": "Sea."}, "unplaced_passage"),
    ],
)
def test_a_part_that_has_no_place_drops_the_row_by_name(row, reason):
    with pytest.raises(UnusableChat, match=reason):
        read_chat(row)


def test_a_file_that_counts_its_choices_from_one_is_refused(tmp_path):
    write_jsonl(tmp_path / "rows.jsonl", [QUIZ | {"answer": 2}, QUIZ | {"answer": 3}])
    with pytest.raises(CorpusmillError, match=r"line 2.*counted from 0"):
        list(read(tmp_path))
