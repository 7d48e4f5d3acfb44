import pytest

from corpusmill.curate import web

FOOTER = "© Example Ltd. All rights reserved."


def test_recurring_lines_go_and_the_rest_stays(curate, prose, small_pieces, monkeypatch):
    monkeypatch.setattr(web, "_PAIRS_AT_ONCE", 20)
    bodies = [f"{text}\n}}\n\n\n    Rare line {number // 9}" for number, text in enumerate(prose[:40])]
    pages = [f"Home\r\n\n{body}\n\n  {FOOTER} \n" for body in bodies]
    result = curate([*pages, f"Home\n\n{FOOTER}", "\nUntouched\n\n"], dedup_lines=True)
    assert result.texts == [*bodies, "\nUntouched\n\n"]
    assert result.reasons == {41: "only_recurring_lines"}
    assert result.metrics["noted"] == {"recurring_lines_removed": 80}


@pytest.mark.parametrize(
    ("page", "left"),
    [
        ("a{0}\nAd\nb{0}", "a0\nb0"),
        ("a{0}\n\nAd\n\nAd\n\nb{0}", "a0\n\nb0"),
        ("a{0}\nAd\n\nb{0}\n", "a0\n\nb0\n"),
    ],
)
def test_a_removed_line_leaves_no_wider_gap(curate, page, left):
    assert curate([page.format(number) for number in range(2)], dedup_lines=2).texts[0] == left


def test_copies_and_repeats_within_a_text_count_once(curate):
    texts = [*["An article.\nIts end."] * 12, "\n".join(["A chorus."] * 12)]
    assert curate(texts, dedup_lines=2, dedup="exact").texts == texts[-2:]


def test_chats_are_neither_counted_nor_changed(curate):
    texts = ["Hello\nOne", "Hello\nTwo", "Bye\nThree", "Bye\nFour", "Bye\nFive"]
    turns = [[{"role": "user", "content": text, "train": False}] for text in texts]
    turns[1:4] = [None] * 3
    assert curate(texts, turns=turns, dedup_lines=2).texts == [*texts[:2], "Three", "Four", texts[4]]
