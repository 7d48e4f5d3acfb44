import json

from hypothesis import given
from hypothesis import strategies as st

from corpusmill.readers.demo import sections


def rows(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


@given(st.lists(st.text("ab .", min_size=1, max_size=12).map(lambda text: f"x{text}x"), min_size=1))
def test_sections_are_long_enough_and_lose_nothing(paragraphs):
    found = sections("\n\n".join(paragraphs), 20)
    assert "\n\n".join(found) == "\n\n".join(paragraphs)
    assert len(found) == 1 or min(map(len, found)) >= 20


def test_the_demo_files(built):
    speeches, chats = rows(built / "data/demo/speeches.jsonl"), rows(built / "data/demo/chats.jsonl")
    assert 8000 < len(speeches) < 9000
    assert min(len(row["text"]) for row in speeches) >= 1000
    assert len({row["language"] for row in chats}) > 20
    for row in chats:
        roles = [turn["role"] for turn in row["messages"]]
        assert (set(roles[::2]), set(roles[1::2])) == ({"user"}, {"assistant"})
