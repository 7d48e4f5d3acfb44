"""Test and validation text is not read as training text, and ordinary names are not taken for splits."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from corpusmill.core.errors import CorpusmillError
from corpusmill.project.checks import _refuse_references_without_split
from corpusmill.settings.params import parse_params
from tests.readers.reading import column, jsonl, snapshot_of, texts_of, write
from tests.readers.test_rows import saved, table

pytestmark = pytest.mark.usefixtures("in_project")


@pytest.mark.parametrize(
    ("read", "left_out"),
    [
        ("train.jsonl", "dev.jsonl test.jsonl"),
        ("more.jsonl train.jsonl", "test_matched.jsonl"),
        ("corpus.jsonl", "corpus_val.jsonl test-00000-of-00001.jsonl"),
        ("wiki.train.raw", "wiki.test.raw wiki.valid.raw"),
        ("input.txt", "val.txt"),
        ("imdb/train/pos/1.txt imdb/train/the-acid-test.txt", "imdb/test/how-to-train.txt"),
        ("test.jsonl", ""),
        ("dev.jsonl test.jsonl", ""),
        ("blood_test_results.jsonl contest.jsonl", ""),
        ("how-to-train-a-dog.txt latest.txt the-acid-test.txt", ""),
        ("docs/eval.md docs/train.md requirements-dev.txt test/a.txt test_x.py tests/a.jsonl train.py", ""),
    ],
)
def test_a_folders_default_is_its_training_text(read, left_out, capsys):
    names = sorted([*read.split(), *left_out.split()])
    write({f"p/{name}": jsonl([{"text": name}]) if name.endswith("jsonl") else name for name in names})
    snapshot = snapshot_of("p")
    assert column(snapshot) == read.split()
    listed = snapshot.manifest.get("listed", {}).get("skipped_other_split", [])
    assert listed == [f"p/{name}" for name in left_out.split()]
    assert texts_of("p", split="all") == names
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    "content",
    [jsonl, table, lambda rows: saved(pq.write_table, pa.Table.from_pylist(rows))],
    ids=["json", "csv", "parquet"],
)
def test_a_column_of_several_splits_is_an_error_until_where_names_one(content):
    rows = [{"text": "a", "split": "train"}] * 2000 + [{"text": "b", "split": "Dev"}]
    with pytest.raises(CorpusmillError, match=r"column `split` \(train, validation\).*mine\.where"):
        snapshot_of("rows", content(rows))
    assert texts_of("rows", where={"split": "Dev"}) == ["b"]
    assert texts_of("rows", content([{"text": "a", "split": word} for word in ("test", "even")])) == [
        "a",
        "a",
    ]


@pytest.mark.parametrize(
    "use", ["}, held_out: {exam: null}", ", curated: {clean: {source: web, decontaminate: exam}}}"]
)
def test_a_benchmark_with_several_splits_must_name_one(use):
    def check(split):
        local = f"{{web: {{path: p}}, exam: {{path: p, split: {split}}}}}"
        _refuse_references_without_split(parse_params(f"{{sources: {{local: {local}{use}}}".encode()))

    write({f"p/{split}.jsonl": jsonl([{"text": split}]) for split in ("train", "test")})
    with pytest.raises(
        CorpusmillError, match=r"p/test\.jsonl would not be read\. Set sources\.local\.exam\.split"
    ):
        check("null")
    check("test")
    assert texts_of("p", split="test") == ["test"]
