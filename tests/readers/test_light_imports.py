"""The plain install reads text, JSON, CSV and parquet, and a missing extra is not blamed on the data."""

import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.readers.crawling import response
from tests.readers.reading import snapshot_of, write

pytestmark = pytest.mark.usefixtures("in_project")

OPTIONAL = {"fastwarc", "turbohtml", "trafilatura", "pypdf", "mwparserfromhell", "datasets", "ray"}


def modules_after(code):
    script = f"import sys; {code}; print(*sys.modules)"
    return set(subprocess.check_output([sys.executable, "-c", script], text=True).split())


def test_plain_formats_need_no_optional_library():
    write({"p/a.txt": "a", "p/b.jsonl": '{"text": "b"}\n', "p/c.csv": "id,text\n1,c\n"})
    pq.write_table(pa.table({"text": ["d"]}), "p/d.parquet")
    assert not OPTIONAL & modules_after("import corpusmill; assert len(list(corpusmill.read('p'))) == 4")


def test_the_demos_text_needs_no_arrow():
    assert "pyarrow" not in modules_after("import corpusmill.readers.demo")


@pytest.mark.parametrize(
    ("module", "name", "content"),
    [
        ("pypdf", "a.pdf", b"%PDF-1.7\n%%EOF\n"),
        ("fastwarc.warc", "a.warc", response("<p>A page.</p>")),
        ("turbohtml", "a.html", b"<html><p>A page.</p></html>"),
    ],
    ids=["pdf", "warc", "html"],
)
def test_a_missing_library_is_no_bad_row_and_no_damaged_file(module, name, content, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ModuleNotFoundError, match=module):
        snapshot_of(name, content, html="main_text", max_bad_rows=9)
