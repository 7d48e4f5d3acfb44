import pytest
from hypothesis import given
from hypothesis import strategies as st

from corpusmill.core.errors import CorpusmillError
from corpusmill.project.editing import REMOVED, inline, load, set_params, with_changes
from tests.helpers import ROOT

BEFORE = "# Top\na:\n  x: 1   # one\n  y:\n    - 2\n  # About z\n  z: {p: 1, q: 2}\nb: {}\n"


@pytest.mark.parametrize(
    ("key", "value", "old", "new"),
    [
        ("a.x", "1", "x: 1", "x: '1'"),
        ("a.y", [3], "  y:\n    - 2", "  y: [3]"),
        ("a.w", None, "2}\nb", "2}\n  w: null\nb"),
        ("a.y", REMOVED, "  y:\n    - 2\n", ""),
        ("a.z.p", REMOVED, "p: 1, ", ""),
        ("a.z.q", REMOVED, ", q: 2", ""),
        ("a.z", REMOVED, "  z: {p: 1, q: 2}\n", ""),
        ("b.c", {"d": 0.5}, "b: {}", "b:\n  c: {d: 0.5}"),
    ],
)
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_only_the_setting_changes(key, value, old, new, newline):
    before, after = (text.replace("\n", newline).encode() for text in (BEFORE, BEFORE.replace(old, new)))
    assert with_changes(before, {key: value}) == after


@pytest.mark.parametrize("recipe", sorted(ROOT.glob("recipes/*.yaml")), ids=lambda path: path.stem)
def test_a_recipe_comes_through_a_round_trip_unchanged(recipe):
    assert with_changes(recipe.read_bytes(), {}) == recipe.read_bytes()


def test_a_files_mark_anchors_quotes_and_mode_survive(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = (
        "\ufeffuser:\n  a: &one {x: 'y'}\n  b: *one\n  c: &spare [1]\n  d: |\n    # Text.\n  e: 1\n# End.\n"
    )
    (file := tmp_path / "params.yaml").write_bytes(text.encode())
    file.chmod(0o640)
    set_params({"user.e": 2})
    assert file.read_bytes() == text.replace("e: 1", "e: 2").encode()
    assert file.stat().st_mode & 0o777 == 0o640


def test_an_edit_that_would_reach_another_setting_is_left_to_the_user():
    with pytest.raises(CorpusmillError, match=r"by hand:\n  a.x: 2"):
        with_changes(b"a: &shared {x: 1}\nb: *shared\n", {"a.x": 2})


@given(st.text() | st.sampled_from(["null", "1e3", "0x1f", "true", "12e4", "a: b", "No", "${x}"]))
def test_any_text_is_read_back_as_that_text(text):
    assert load(f"key: {inline([text])}") == {"key": [text]}
