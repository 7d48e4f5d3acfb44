"""An archive is read as the folder that it holds, and a hostile or damaged one is refused by name."""

import gzip
import io
import zipfile
from functools import partial

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from corpusmill.core.errors import CorpusmillError
from corpusmill.readers.local import files_of_other_splits
from corpusmill.settings.inputs import LocalSource
from tests.readers.packing import tarred, zipped
from tests.readers.reading import column, jsonl, snapshot_of, texts_of, write

pytestmark = pytest.mark.usefixtures("in_project")

PACKERS = {
    "a.zip": zipped,
    "bzip2.zip": partial(zipped, method=zipfile.ZIP_BZIP2),
    "lzma.zip": partial(zipped, method=zipfile.ZIP_LZMA),
    "a.tar": tarred,
    "a.tgz": partial(tarred, compression="gz"),
    "a.tar.xz": partial(tarred, compression="xz"),
    "download": zipped,
    "download.gz": partial(tarred, compression="gz"),
}


@pytest.mark.parametrize("name", PACKERS)
def test_members_of_any_format_have_their_origin(name):
    pq.write_table(pa.table({"text": ["three"]}), table := io.BytesIO())
    files = {
        "./d/a.txt": "one",
        "d\\b.jsonl.gz": gzip.compress(jsonl([{"text": "two"}]).encode()),
        "d/c.parquet": table.getvalue(),
        "d/e\u0301.zip": zipped({"x.md": "four"}),
        "__MACOSX/d/._a.txt": "litter",
        "d/.DS_Store": "litter",
    }
    snapshot = snapshot_of(name, PACKERS[name](files))
    assert column(snapshot) == ["one", "two", "three", "four"]
    members = ["a.txt", "b.jsonl.gz", "c.parquet", "é.zip/x.md"]
    assert column(snapshot, "file") == [f"{name}/d/{member}" for member in members]
    assert snapshot.manifest["listed"] == {"skipped_hidden": [f"{name}/__MACOSX", f"{name}/d/.DS_Store"]}


@pytest.mark.parametrize("encoding", ["utf-8", "cp437"])
def test_a_name_without_the_utf8_flag(encoding):
    name = "é.txt".encode(encoding)
    content = zipped({"Q" * len(name): "one"}).replace(b"Q" * len(name), name)
    assert column(snapshot_of("a.zip", content), "file") == ["a.zip/é.txt"]


@pytest.mark.parametrize(
    ("include", "texts"),
    [
        (["*.md"], ["a", "c"]),
        (["*.zip"], ["a", "b"]),
        (["*.md", "!*.zip"], ["c"]),
        (["x.zip/b.txt"], ["b"]),
        (["!*.md"], ["b"]),
    ],
)
def test_include_chooses_among_members(include, texts):
    write({"p/x.zip": zipped({"a.md": "a", "b.txt": "b"}), "p/y.md": "c"})
    assert texts_of("p", include=include) == texts


@pytest.mark.parametrize("name", ["a.zip", "a.tgz"])
def test_splits_and_notes_are_left_out(name):
    rows = {f"set/{split}.jsonl": jsonl([{"text": split}]) for split in ("test", "train")}
    write({name: PACKERS[name]({"set/README.md": "About it.", **rows})})
    assert (texts_of(name), texts_of(name, split="test")) == (["train"], ["test"])
    assert files_of_other_splits(LocalSource(path=name)) == [f"{name}/set/test.jsonl"]


def test_a_split_that_no_member_has_is_an_error():
    with pytest.raises(CorpusmillError, match=r"not of its `split`: a\.zip/a\.txt"):
        snapshot_of("a.zip", zipped({"a.txt": "a"}), split="train")


def test_an_archives_own_name_gives_its_split():
    write({f"p/{split}.zip": zipped({"1.txt": split}) for split in ("test", "train")})
    assert (texts_of("p"), texts_of("p", split="test")) == (["train"], ["test"])


def test_a_programs_package_is_not_opened():
    write({"p/a.txt": "a", "p/b.whl": zipped({"b.py": "b"}), "p/model.bin": zipped({"version": "3"})})
    assert texts_of("p") == ["a"]


def encrypted():
    content = bytearray(zipped({"a.txt": "a"}))
    content[content.index(b"PK\x01\x02") + 8] |= 1
    return bytes(content)


TWO = {"a.txt": "first", "b.txt": "second"}
FAULTS = {
    "bomb.zip": (lambda: zipped({"a.txt": bytes(17 << 20)}), "unpacks past"),
    "bomb.tgz": (lambda: tarred({"a.txt": bytes(17 << 20)}, "gz"), "unpacks past"),
    "bombs.zip": (lambda: zipped(dict.fromkeys("abcde", gzip.compress(bytes(4 << 20)))), "unpacks past"),
    "deep.zip": (lambda: zipped({"a.zip": zipped({"a.zip": zipped({"a.zip": zipped(TWO)})})}), "nested"),
    "up.zip": (lambda: zipped({"..\\x": "a"}), "leads outside"),
    "up.tar": (lambda: tarred({"a/../../x": "a"}), "leads outside"),
    "locked.zip": (encrypted, "encrypted"),
    "cut.zip": (lambda: zipped(TWO)[:-30], "cut off"),
    "changed.zip": (lambda: zipped(TWO, zipfile.ZIP_STORED).replace(b"first", b"worst"), "CRC"),
    "page.zip": (lambda: "<html>Not found</html>", "damaged"),
    "twice.zip.gz": (lambda: gzip.compress(zipped(TWO)), "gunzip"),
    "cut.tar": (lambda: tarred(TWO)[:1024], "cut off"),
    "cut.tgz": (lambda: tarred(TWO, "gz")[:-4], "cut off"),
    "row.zip": (lambda: zipped({"a.jsonl": '{"text": "a"}\n{"te\n'}), r"/a\.jsonl, line 2"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_names_the_archive(name):
    content, problem = FAULTS[name]
    with pytest.raises(CorpusmillError, match=f"{name}.*{problem}"):
        snapshot_of(name, content())
