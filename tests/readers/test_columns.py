import datetime
import decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pydantic import ValidationError

from corpusmill.core.documents import columns_by_row
from corpusmill.core.errors import CorpusmillError
from corpusmill.settings.inputs import LocalSource
from tests.readers.reading import jsonl, snapshot_of, texts_of, write
from tests.readers.test_rows import CHAT, saved, table

pytestmark = pytest.mark.usefixtures("in_project")

FIELDS = ["text", "Score", "lang", "ok", "day"]
ROWS = [
    dict(zip(FIELDS, cells, strict=True))
    for cells in [
        ("a", 10, "en", True, "2023-12-31T23:00"),
        (" ", 5, "en", True, None),
        ("b", 2.5, "de", False, "2024-01-01"),
        ("c", 3, "fr", None, "2024-06-01"),
        ("d", None, None, True, None),
    ]
]
SAVERS = {"a.jsonl": jsonl, "a.csv": table, "a.parquet": lambda rows: saved(pq.write_table, rows)}


def columns_of(*arguments, **settings):
    return columns_by_row(snapshot_of(*arguments, **settings).pieces[0].read())


@pytest.mark.parametrize("name", SAVERS)
def test_where_decides_alike_in_every_format(name):
    write({name: SAVERS[name](ROWS)})
    for where, kept in [
        ({"score": {"min": 3}}, "ac"),
        ({"score": {"min": 2.5, "max": 3, "not": 3.0}}, "b"),
        ({"score": [10, "3"]}, "ac"),
        ({"score": None}, "d"),
        ({"lang": ["en", "de"], "ok": True}, "a"),
        ({"lang": {"not": ["en", None]}}, "bc"),
        ({"day": {"max": datetime.date(2023, 12, 31)}}, "a"),
    ]:
        snapshot = snapshot_of(name, where=where)
        assert ("".join(snapshot.pieces[0].texts().to_pylist()), snapshot.columns) == (kept, []), where
    snapshot = snapshot_of(name, where={"lang": {"not": "en"}}, columns=["lang"], max_documents=2)
    assert snapshot.pieces[0].read()["column.lang"].to_pylist() == ["de", "fr"]
    assert snapshot.manifest["dropped"] == {"blank": 1, "past_max_documents": 1, "where_lang": 1}


@pytest.mark.parametrize("name", SAVERS)
@pytest.mark.parametrize(
    "setting", [{"columns": ["scor"]}, {"where": {"scor": 1}}, {"columns": ["scor"], "max_documents": 1}]
)
def test_an_unknown_column_is_an_error_that_lists_the_known(name, setting):
    with pytest.raises(CorpusmillError, match=r"column 'scor'.*found: Score, day, lang, ok, text\)"):
        snapshot_of(name, SAVERS[name](ROWS), **setting)


def test_a_misspelt_column_does_not_read_the_whole_source(monkeypatch):
    monkeypatch.setattr("corpusmill.readers.source._ROWS_TO_FIND_A_COLUMN", 3)
    with pytest.raises(CorpusmillError, match="column 'scor'"):
        snapshot_of("a.jsonl", jsonl(ROWS) + "not reached", where={"scor": 1})


def test_columns_may_be_nested_mixed_or_missing():
    rows = [
        {"text": "a"},
        {"text": "b", "id": 1, "meta": {"tags": ["x", "y"]}},
        {"messages": CHAT, "id": "k"},
    ]
    write({"p/0.txt": "plain", "p/a.jsonl": jsonl(rows)})
    found = columns_of("p", columns=["id", "meta.tags"])
    assert [tuple(row.values()) for row in found] == [
        (None, None),
        (None, None),
        (1, ["x", "y"]),
        ("k", None),
    ]
    assert texts_of("p", where={"meta.tags": "y"}) == ["b"]


def test_a_tables_own_types_become_plain_values():
    row = {
        "at": datetime.datetime(2024, 1, 2, 3),
        "cost": decimal.Decimal("1.5"),
        "nan": float("nan"),
        "b": b"x",
    }
    content = saved(pq.write_table, [{"text": "a", "in": row}])
    assert columns_of("a", content, columns=["in"]) == [
        {"in": {"at": "2024-01-02T03:00:00", "cost": 1.5, "nan": None, "b": "x"}}
    ]


@pytest.mark.parametrize(
    "condition", [[], {}, {"least": 3}, {"min": [1]}, {"min": 3, "max": 2}, [{"min": 1}]]
)
def test_a_malformed_condition_is_refused(condition):
    with pytest.raises(ValidationError, match=r"where\.score"):
        LocalSource(path="a", where={"score": condition})


def test_a_number_in_another_spelling_is_not_dropped_in_silence(capsys):
    snapshot = snapshot_of("a.csv", "text;score\na;4\nb;3,5\nc;1\nd;\n", where={"score": {"min": 3}})
    assert snapshot.manifest["dropped"] == {"where_score": 2, "where_score_not_a_number": 1}
    assert "no plain number (write 1200.5, not 1,200.5): a.csv, line 3" in capsys.readouterr().err


def test_a_32_bit_float_meets_its_own_bound():
    rows = pa.table({"text": ["a", "b"], "score": pa.array([0.7, 0.6], pa.float32())})
    assert texts_of("a", saved(pq.write_table, rows), where={"score": {"min": 0.7}}) == ["a"]
