import pytest
from hypothesis import given
from hypothesis import strategies as st

from corpusmill.core.errors import CorpusmillError
from corpusmill.project.editing import REMOVED, inline, load, with_changes

BEFORE = "# Top\na:\n  x: 1   # one\n  y:\n    - 2\n  # About z\n  z: {p: 1, q: 2}\nb: {}\n"


@pytest.mark.parametrize(
    ("key", "value", "old", "new"),
    [
        ("a.x", "1", "x: 1", 'x: "1"'),
        ("a.y", [3], "    - 2", "    [3]"),
        ("a.w", None, "# one\n", "# one\n  w: null\n"),
        ("a.y", REMOVED, "  y:\n    - 2\n", ""),
        ("a.z.p", REMOVED, "p: 1, ", ""),
        ("a.z.q", REMOVED, ", q: 2", ""),
        ("b.c", 0.5, "b: {}", "b: {c: 0.5}"),
    ],
)
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_only_the_setting_changes(key, value, old, new, newline):
    before, after = (text.replace("\n", newline).encode() for text in (BEFORE, BEFORE.replace(old, new)))
    assert with_changes(before, {key: value}) == after


def test_an_edit_that_would_reach_another_setting_is_left_to_the_user():
    with pytest.raises(CorpusmillError, match=r"by hand:\n  a.x: 2"):
        with_changes(b"a: &shared {x: 1}\nb: *shared\n", {"a.x": 2})


@given(st.text() | st.sampled_from(["null", "1e3", "0x1f", "true", "12e4", "a: b", "No", "${x}"]))
def test_any_text_is_read_back_as_that_text(text):
    assert load(f"key: {inline([text])}") == {"key": [text]}
