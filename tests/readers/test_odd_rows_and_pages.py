"""Splits inside a JSON file, and pages that are not what their headers say."""

import gzip
import json

import pytest

import corpusmill
from corpusmill.core.errors import CorpusmillError
from tests.readers.reading import column, snapshot_of, texts_of

pytestmark = pytest.mark.usefixtures("in_project")

SENTENCE = "The café by the harbour opens when the first ferry comes in."
PAGE = f"<html><body><p>{SENTENCE}"


def record(kind, body, *headers):
    lines = ["WARC/1.0", f"WARC-Type: {kind}", *headers, f"Content-Length: {len(body)}", "", ""]
    return "\r\n".join(lines).encode() + body + b"\r\n\r\n"


def response(body):
    head = b"HTTP/1.1 200 OK\r\nContent-Type: text/html; charset=iso-8859-1\r\n\r\n"
    return record("response", head + body, "Content-Type: application/http")


@pytest.mark.parametrize("split", [["a", "b"], {"text": ["a", "b"]}, {"text": {"0": "a", "1": "b"}}], ids=str)
def test_a_split_may_be_texts_or_columns(split):
    splits = {"train": split, "test": ["held"]}
    for settings in ({}, {"text_field": "train.text"}):
        with pytest.raises(CorpusmillError, match=r"\(train, test\), such as splits.*rows_field"):
            snapshot_of("a.json", json.dumps(splits), **settings)
    assert texts_of("a.json", split="train") == ["a", "b"]
    with pytest.raises(CorpusmillError, match=r"\(data\.train, data\.test\), such as splits"):
        snapshot_of("a.json", json.dumps({"data": splits}))
    assert texts_of("a.json", rows_field="data.train") == ["a", "b"]
    assert texts_of("a.json", json.dumps({"text": "A puzzle", **splits})) == ["A puzzle"]


def test_a_description_beside_splits_is_no_document():
    content = json.dumps({"content": "About", "train": [{"text": "a"}], "test": [{"text": "b"}]})
    with pytest.raises(CorpusmillError, match="such as splits"):
        snapshot_of("a.json", content)
    assert texts_of("a.json", text_field="content") == ["About"]


def test_html_in_json_may_be_bare_or_hold_half_a_surrogate_pair():
    rows = json.dumps([PAGE, {"html": PAGE + "\ud83d"}])
    assert texts_of("a.json", rows, html="main_text") == [SENTENCE, SENTENCE + "\ufffd"]


def test_a_body_that_is_not_text_is_no_page():
    bodies = [gzip.compress(PAGE.encode()), b"%PDF-1.4 " + bytes(range(256)), PAGE.encode()]
    snapshot = snapshot_of("a.warc", b"".join(map(response, bodies)))
    assert column(snapshot) == [SENTENCE]
    assert snapshot.manifest["dropped"] == {"not_a_page": 1, "undecodable_page": 1}


def test_a_page_cut_inside_a_character_is_still_utf8():
    plain = "The old mill by the river is now a caf"
    bodies = [(PAGE + "é").encode()[:-1], f"<p>{plain}é".encode("latin-1")]
    assert texts_of("a.warc", b"".join(map(response, bodies))) == [SENTENCE, plain + "é"]


def test_section_chars_cuts_pages():
    page = f"{PAGE}<p>{SENTENCE.upper()}"
    sections = [SENTENCE, SENTENCE.upper()]
    assert texts_of("a.html", page, html="main_text", section_chars=70) == sections
    assert texts_of("a.jsonl", json.dumps({"html": page}), html="main_text", section_chars=70) == sections
    crawl = response(b"<p>") + response(page.encode()) + record("conversion", "\n".join(sections).encode())
    snapshot = snapshot_of("a.warc", crawl, section_chars=70)
    assert (column(snapshot), column(snapshot, "line")) == (sections * 2, [2, 2, 3, 3])
    assert snapshot.manifest["dropped"] == {"no_main_text": 1}


def test_a_nested_text_field_that_no_row_has_is_an_error():
    rows = json.dumps([{"article": {"body": "a"}}, {"article": {}}])
    assert texts_of("a.json", rows, text_field="article.body") == ["a"]
    with pytest.raises(CorpusmillError, match=r"'article\.bdoy' is missing or blank.*text_field"):
        list(corpusmill.read("a.json", text_field="article.bdoy"))


def test_a_wet_record_needs_no_media_type():
    assert texts_of("a.wet", record("conversion", SENTENCE.encode())) == [SENTENCE]
