"""The docs' links, and the generated reference of the settings."""

import re

import pytest

from corpusmill.settings.base import Section
from docs import settings_reference as reference
from tests.helpers import ROOT

SETTINGS = (ROOT / reference.PAGE).read_text("utf-8")
README = ROOT / "README.md"
PAGES = sorted((ROOT / "docs").rglob("*.md"))


def prose(page):
    return re.sub(r"(?ms)^ *```.*?^ *```", "", page.read_text("utf-8"))


def links(page):
    """The file and the anchor of each link within the repository."""
    found = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page))
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in found]


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_to_a_file_and_a_heading():
    broken = [
        f"{page.name}: {file.name}#{anchor}"
        for page in [README, *PAGES]
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert broken == []


def test_the_readme_leads_to_every_page():
    assert set(PAGES) <= {file for file, _ in links(README)}


def test_the_pages_that_messages_and_comments_name_exist():
    patterns = ("corpusmill/**/*.py", "stages/*.py", "benchmarks/**/*.py", "recipes/*.yaml")
    text = "".join(file.read_text("utf-8") for pattern in patterns for file in ROOT.glob(pattern))
    named = set(re.findall(r"\bdocs/[\w/-]+\.md", text))
    assert named and [name for name in named if not (ROOT / name).exists()] == []


def test_the_reference_of_the_settings_is_current():
    assert reference.updated(SETTINGS) == SETTINGS, "Run `python -m docs.settings_reference`."


def test_every_setting_is_described():
    models = [Section]
    for model in models:
        models += [each for each in model.__subclasses__() if each.__module__.startswith("corpusmill.")]
        described = {
            name for each in model.__mro__ if each in models for name in reference.descriptions(each)
        }
        assert described == set(model.model_fields), model
        assert all(re.search(rf"[`.]{name}[`.]", SETTINGS) for name in described), model
    assert len(models) > 20


@pytest.mark.parametrize(
    "row",
    [
        "| `jaccard` | number ≥ 0.5, ≤ 1 | `0.8` |",
        "| `seeds` | integer ≥ 2, ≤ 100 | `4` |",
        "| `shuffle.buffer` | count | `30000` |",
        "| `text_field` | text(s) | `null` |",
        "| `gopher_quality.hashes` | share | `0.1` |",
        "| `passage_chars` | integer ≥ 100 / `null` | `1000` |",
        "settings of `sources.local.NAME`, except `path`, `gitignore`.",
        "| `anneal.share` | number > 0, < 1 | required |",
        "| `script` | path | required |",
        "| `dedup` | `exact` / `near` / `null` | `exact` |",
    ],
)
def test_the_reference_gives_types_limits_and_defaults(row):
    assert row in SETTINGS


def test_every_variable_of_ours_is_described():
    code = "".join(path.read_text("utf-8") for path in (ROOT / "corpusmill").rglob("*.py"))
    assert set(re.findall(r"\bCORPUSMILL_[A-Z_]+", code)) <= set(reference.ENVIRONMENT)
