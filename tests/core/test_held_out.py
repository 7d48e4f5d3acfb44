import json
import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from corpusmill.chat.chat import text_of_turns
from corpusmill.core.documents import Tally, documents, with_chat
from corpusmill.core.errors import CorpusmillError
from corpusmill.core.snapshots import write_snapshot
from corpusmill.matching.held_out import NOTHING_HELD_OUT, HeldOut, is_dropped, open_held_out
from corpusmill.matching.leaks import HeldTexts, Likeness
from tests.helpers import make_snapshot

QUESTION = "Which river flows through the capital city of Hungary?"


def ngrams(words, size=13):
    return [tuple(words[start : start + size]) for start in range(len(words) - size + 1)]


def naive_likeness(words, held):
    own = ngrams(words)
    shared = sum(any(ngram in ngrams(text) for text in held) for ngram in own)
    sought = [(set(ngrams(text, size)), size) for text in held if (size := min(13, len(text))) >= 8]
    found = [len(wanted & set(ngrams(words, size))) / len(wanted) for wanted, size in sought]
    if words in held:
        return Likeness.SAME
    if own and shared / len(own) >= 0.5:
        return Likeness.NEAR
    runs = {run for text in held for run in ngrams(text, 8)}
    if 8 <= len(words) < 13 and runs.issuperset(ngrams(words, 8)):
        return Likeness.NEAR
    return Likeness.CONTAINS if max(found, default=0) >= 0.5 else Likeness(any(found))


RUNS = st.tuples(st.integers(0, 12), st.integers(1, 30)).map(lambda run: list(range(run[0], sum(run))))
WORDS = st.lists(RUNS, min_size=1, max_size=3).map(lambda runs: [word for run in runs for word in run])
TEXTS = st.lists(WORDS, min_size=1, max_size=6)


@given(TEXTS, TEXTS)
def test_likeness_equals_that_of_plain_sets(monkeypatch, texts, held):
    monkeypatch.setattr("corpusmill.matching.ngrams._BYTES_AT_ONCE", 100)
    texts = [*texts, held[0], [*held[-1], *range(50, 99)]]
    found = HeldTexts.of([str(text) for text in held]).likeness([str(text) for text in texts])
    assert found.tolist() == [naive_likeness(text, held) for text in texts]


def test_short_texts_are_matched_whole_and_tiny_ones_only_alone():
    held = HeldTexts.of([QUESTION, "Is it true?", "?!"])
    dropped = [f"Quiz. {QUESTION} The Danube.", "IS IT  TRUE", "?!"]
    kept = [QUESTION.replace("Hungary", "France"), "Is it true? Yes.", "!?"]
    assert is_dropped(held.likeness(dropped + kept)).tolist() == [True] * 3 + [False] * 3


def chats(*contents):
    """A table of chats, each given as the contents of a system, a user and an assistant turn."""
    roles = ("system", "user", "assistant")
    turns = [
        [{"role": role, "content": text, "train": False} for role, text in zip(roles, chat, strict=True)]
        for chat in contents
    ]
    return documents(list(map(text_of_turns, turns)), "chats", range(len(turns)), turns)


def held_out_of(folder, table):
    return HeldOut({"held": make_snapshot(folder, table["text"], table["turns"].combine_chunks())})


def test_a_shared_system_turn_is_no_secret_and_hides_no_copy(tmp_path, prose):
    held = chats((prose[0], QUESTION, "The Danube."), (prose[0], "Hi", "Hello"), (prose[1], "Who?", "He."))
    others = chats((prose[0], "Why?", "Because."), (prose[2], "Hi", "Hello"), (prose[1], "When?", "Then."))
    screen = held_out_of(tmp_path / "held", held).screen
    assert is_dropped(screen.of_documents(held)).all()
    assert is_dropped(screen.of_documents(others)).tolist() == [False, True, True]


def test_all_that_a_chat_would_train_on_is_searched(tmp_path, prose):
    screen = held_out_of(tmp_path / "held", documents(prose[:1], "held", [1])).screen
    table = chats(("", "Q", prose[0]), ("", "Q", "A"), (prose[0], "Q", "A"), ("", "Q", "A"))
    table = table.set_column(0, "text", documents(["A passage."] * 4, "", range(4))["text"])
    reasoning = json.dumps({"messages": [{"role": "assistant", "reasoning": prose[0].replace(" ", "\n")}]})
    table = with_chat(table, [None, reasoning, None, "{}"])
    assert is_dropped(screen.of_documents(table)).tolist() == [True, True, True, False]


def test_the_rejected_side_of_a_held_out_pair_is_held_out(tmp_path, prose):
    rejected = {"turns": chats(("", "Q", prose[0]))["turns"][0].as_py()}
    table = with_chat(chats(("", "Q", "A")), [json.dumps({"rejected": rejected})])
    write_snapshot(tmp_path / "held", [table], tally=Tally(read=1), about={}, setting="held")
    screen = open_held_out(tmp_path, ["held"]).screen
    assert is_dropped(screen.of_texts(prose[:2])).tolist() == [True, False]


def texts_of(snapshot):
    return [
        text for piece in snapshot.pieces for text in pickle.loads(pickle.dumps(piece)).texts().to_pylist()
    ]


def test_a_view_lacks_the_held_out_documents_and_counts_them(tmp_path, prose, small_pieces):
    source = make_snapshot(tmp_path / "web", [prose[0], *prose[:60], prose[3].upper(), prose[60]])
    (tmp_path / "held").mkdir()
    make_snapshot(tmp_path / "held/web", prose[:30])
    held_out, tally = open_held_out(tmp_path / "held", ["web"]), Tally()
    assert texts_of(held_out.snapshots["web"]) == prose[:30]
    view = held_out.keep_out(source, tally)
    assert (texts_of(view), len(view), texts_of(view.head(20))) == (prose[30:61], 31, prose[30:50])
    assert tally.as_metrics() == {"read": 32, "kept": 0, "dropped": {"held_out": 32}}
    assert (view.manifest["kept"], view.manifest["dropped"]) == (31, {"held_out": 32})
    head = held_out.keep_out(source, head=20)
    assert (texts_of(head), head.manifest["dropped"]) == (prose[30:50], {"held_out": 31})
    assert NOTHING_HELD_OUT.keep_out(source) == source
    with pytest.raises(CorpusmillError, match="leaves nothing of web"):
        held_out.keep_out(held_out.snapshots["web"])
