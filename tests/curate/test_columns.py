"""The rules that read or add a column: language, blocked domains and `where`."""

from pathlib import Path

import pytest

from corpusmill.core.arrays import as_text_array
from corpusmill.core.documents import column_values
from corpusmill.core.errors import CorpusmillError
from corpusmill.curate.rules import languages_of
from corpusmill.settings.params import load_params

SENTENCES = {
    "en": "The old bridge was closed for repairs, so the children walked to school along the river.",
    "de": "Die alte Brücke war gesperrt, deshalb gingen die Kinder am Fluss entlang zur Schule.",
    "he": "הגשר הישן היה סגור לתיקונים, ולכן הילדים הלכו לבית הספר לאורך הנהר.",
    "zh": "舊橋因為維修而關閉，所以孩子們沿著河邊走路去學校。",
    "nb": "Den gamle broen var stengt, så barna måtte gå til skolen langs elven hver eneste dag.",
    "und": "12345 67890",
}


def test_languages_get_iso_codes_and_a_column(curate):
    result = curate(list(SENTENCES.values()), language=["en", "he", "zh", "no"])
    assert column_values(result.table, "language") == ["en", "he", "zh", "nb"]
    assert result.found == {2: "de", 6: "und"}
    assert result.metrics["languages"] == dict.fromkeys(SENTENCES, 1)


def test_a_long_text_is_not_judged_by_its_start_nor_cut_inside_a_character():
    texts = [
        f"{SENTENCES['en']} " * 12 + " " * shift + SENTENCES[code] * 90
        for code in ("de", "zh")
        for shift in range(3)
    ]
    assert languages_of(as_text_array(texts)) == ["de"] * 3 + ["zh"] * 3


def test_no_character_stops_the_detector():
    points = [point for point in range(0x110000) if not 0xD800 <= point < 0xE000]
    texts = ["".join(map(chr, points[start : start + 350])) for start in range(0, len(points), 350)]
    assert len(languages_of(as_text_array(texts))) == len(texts)
    assert languages_of(as_text_array([f"\0\x92{SENTENCES['de']}\ufffe"])) == ["de"]


BLOCKED = [
    *("https://spam.example/a", "HTTP://WWW.Spam.Example.:8080", "spam.example/page", "//a.b.spam.example?x"),
    *("https://user:good.example@spam.example/", "https://xn--bcher-kva.example", "https://bücher.example/"),
]
ALLOWED = [
    "https://notspam.example",
    "https://spam.example.org",
    "https://a.org/spam.example",
    "http://[::1",
    None,
]


@pytest.mark.parametrize(
    "saved",
    [
        None,
        "spam.example\nbücher.example",
        "\ufeff# Mine\r\n\r\n0.0.0.0 SPAM.example # ads\r\n*.bücher.example\r\n",
    ],
)
def test_a_domain_is_blocked_with_its_subdomains(curate, saved):
    urls, domains = BLOCKED + ALLOWED, ["spam.example", "https://bücher.example/"]
    if saved:
        Path(domains := "blocked.txt").write_bytes(saved.encode())
    result = curate([f"Page {url}" for url in urls], columns={"url": urls}, block_urls=domains)
    assert column_values(result.table, "url") == ALLOWED
    assert result.found[2] == "spam.example"
    assert result.metrics["noted"] == {"documents_without_url": 1}
    watched = [each.value for each in load_params().source("clean").inputs() if each.role == "file"]
    assert watched == (["blocked.txt"] if saved else [])


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (b"a.example\nb.example/ads\n", "blocked.txt, line 2: 'b.example/ads' is not a domain"),
        (b"a.example, b.example", "line 1: .* is not a domain"),
        ("a.example".encode("utf-16"), "blocked.txt is not UTF-8"),
        (b"# none\n", "lists no domain"),
    ],
)
def test_a_bad_list_is_refused(curate, saved, message):
    Path("blocked.txt").write_bytes(saved)
    with pytest.raises(CorpusmillError, match=message):
        curate(["a"], columns={"url": ["https://a.org"]}, block_urls="blocked.txt")


def test_where_reads_the_columns_and_the_language_found_here(curate):
    texts, columns = [SENTENCES[code] for code in ("en", "en", "de")], {"stars": ["4", "2.5", "5"]}
    result = curate(
        texts, columns=columns, language=["en", "de"], where={"stars": {"min": 3}, "language": "en"}
    )
    assert result.reasons == {2: "where_stars", 3: "where_language"}
    assert result.found == {2: '"2.5"', 3: '"de"'}
    assert column_values(result.table, "stars") == ["4"]


def test_text_where_a_number_is_wanted_gets_its_own_reason_and_a_warning(curate, capsys):
    result = curate(["a", "b", "c"], columns={"stars": ["4", "3,5", "1"]}, where={"stars": {"min": 3}})
    assert result.reasons == {2: "where_stars_not_a_number", 3: "where_stars"}
    assert "dropped 1 documents as where_stars_not_a_number" in capsys.readouterr().err


@pytest.mark.parametrize("settings", [{"where": {"star": 1}}, {"block_urls": ["a.example"]}])
def test_a_missing_column_is_an_error_that_lists_the_others(curate, settings):
    with pytest.raises(CorpusmillError, match="columns found: stars"):
        curate(["a"], columns={"stars": [1]}, **settings)
