"""Junk is never text: base64, JSON that was encoded twice, and the files that come with pages and exports."""

import base64
import json
import random
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import feather

from corpusmill.core.errors import CorpusmillError
from tests.readers.reading import column, jsonl, snapshot_of, texts_of, write
from tests.readers.test_misreadings import SAVERS
from tests.readers.test_rows import saved

pytestmark = pytest.mark.usefixtures("in_project")

NOISE = random.Random(7).randbytes(3001)
RUN, WRAPPED = base64.b64encode(NOISE).decode(), base64.encodebytes(NOISE).decode()
CHAT = [{"role": "user", "content": "Ripe?"}, {"role": "assistant", "content": "Not yet."}]


@pytest.mark.parametrize("name", SAVERS)
def test_base64_goes_and_its_lookalikes_stay(name):
    changed = {
        f'A ![pear](data:image/png;base64,{RUN} "Ripe") here.': "A pear here.",
        f"Pears\n[image1]: <data:image/png;base64,{RUN}>": "Pears\n",
        f'<img src="data:image/gif;base64,{RUN[:60]}">': '<img src="">',
        f"Attached:\n{WRAPPED}Thanks": "Attached:\n\nThanks",
        **{f"{'. ' * gap}{RUN[:400]}.": f"{'. ' * gap}." for gap in range(0, 140, 7)},
    }
    same = [
        "ACGTacgt" * 99,
        NOISE.hex(),
        "31415" * 200,
        f"id {RUN[:88]}",
        'url = "data:image/png;base64," + data',
    ]
    snapshot = snapshot_of(name, SAVERS[name]([{"text": text} for text in [*changed, RUN, *same]]))
    assert column(snapshot) == [*changed.values(), *same]
    assert snapshot.manifest["dropped"] == {"blank": 1}
    assert texts_of(name, base64="keep") == [*changed, RUN, *same]


def test_base64_goes_from_every_side_of_a_chat():
    row = {"prompt": f"See {RUN}.", "chosen": "A pear.", "rejected": f"This:\n{WRAPPED}"}
    snapshot = snapshot_of("a.jsonl", jsonl([{"text": "Plain."}, row]))
    assert column(snapshot) == ["Plain.", "See .\nA pear."]
    assert column(snapshot, "turns")[1][0]["content"] == "See ."
    rejected = json.loads(column(snapshot, "chat")[1])["rejected"]["turns"]
    assert [turn["content"] for turn in rejected] == ["See .", "This:\n\n"]


@pytest.mark.parametrize("length", [100, 1990])
def test_sections_leave_no_piece_of_a_picture(length):
    texts = texts_of("a.md", f"Before.\n\ndata:image/png;base64,{RUN}\n\nAfter.", section_chars=length)
    assert "".join(texts).split() in (["Before.", "After."], ["Before.After."])


def test_rows_that_were_encoded_twice():
    rows = [
        {"text": "Pêche\n"},
        {"messages": CHAT},
        CHAT,
        [{"text": "a"}, {"text": "b"}],
        json.dumps({"text": "c"}),
    ]
    lines = [*map(json.dumps, rows), '"A quotation."', "[1] and [2]"]
    chat = "Ripe?\nNot yet."
    assert texts_of("a.jsonl", jsonl(lines)) == ["Pêche\n", chat, chat, "a", "b", "c", *lines[-2:]]


@pytest.mark.parametrize("name", SAVERS)
def test_cells_that_were_encoded_twice(name):
    same = ['"A quotation."', '{"name": "pear", "message": "ok"}', *["Filler. " * 300] * 9]
    cells = [*map(json.dumps, [{"id": 1, "text": "Pêche"}, "Two\nlines", {"messages": CHAT}, CHAT]), *same]
    texts = texts_of(name, SAVERS[name]([{"text": cell} for cell in cells]))
    assert texts == ["Pêche", "Two\nlines", "Ripe?\nNot yet.", "Ripe?\nNot yet.", *same]
    rows = [{"messages": json.dumps(json.dumps(CHAT))}]
    assert texts_of(name, SAVERS[name](rows)) == ["Ripe?\nNot yet."]


def runs(texts):
    return pa.RunEndEncodedArray.from_arrays(range(1, len(texts) + 1), texts)


ENCODINGS = {
    **{
        str(kind): lambda texts, kind=kind: pa.array(texts).cast(kind)
        for kind in (pa.large_string(), pa.binary())
    },
    **{
        str(kind): lambda texts, kind=kind: pa.array(texts, kind)
        for kind in (pa.string_view(), pa.binary_view())
    },
    "dictionary": lambda texts: pa.array(texts).dictionary_encode(),
    "dictionary of bytes": lambda texts: pa.array(texts, pa.large_binary()).dictionary_encode(),
    "json": lambda texts: pa.array(texts, pa.json_()),
    "dictionary of views": lambda texts: pa.DictionaryArray.from_arrays(
        range(len(texts)), pa.array(texts, pa.string_view())
    ),
    "runs": runs,
    "runs of views": lambda texts: runs(pa.array(texts, pa.binary_view())),
}
# Parquet has no form for the last three.
STORED = [(name, feather.write_feather) for name in ENCODINGS] + [
    (name, pq.write_table) for name in [*ENCODINGS][:-3]
]


@pytest.mark.parametrize(("encoding", "save"), STORED)
def test_every_arrow_encoding_reads_like_plain_text(encoding, save):
    encode, texts = ENCODINGS[encoding], ["Une pêche bien mûre ?", "Pas encore."]
    turns = pa.StructArray.from_arrays([encode(["user", "assistant"]), encode(texts)], ["role", "content"])
    rows = pa.table({"text": encode([texts[0], None, texts[1]]), "site": encode(["a", "b", "c"])})
    snapshot = snapshot_of("a", saved(save, rows), columns=["site"], where={"site": ["a", "b", "c"]})
    assert (column(snapshot), snapshot.manifest["dropped"]) == (texts, {"blank": 1})
    for chats in (
        {"messages": pa.LargeListArray.from_arrays([0, 2], turns)},
        {"prompt": encode(texts[:1]), "completion": encode(texts[1:])},
    ):
        assert texts_of("a", saved(save, pa.table(chats))) == ["\n".join(texts)]


def test_a_long_run_is_refused_before_it_fills_memory(monkeypatch):
    monkeypatch.setattr("corpusmill.readers.formats.parquet._MAX_REPEATED_BYTES", 1 << 20)
    monkeypatch.setattr("corpusmill.readers.files._UNPACKED_ALLOWANCE", 4 << 20)
    rows = pa.table({"text": pa.RunEndEncodedArray.from_arrays([100_000], ["pear " * 20_000])})
    with pytest.raises(CorpusmillError, match="unpacks past the limit"):
        snapshot_of("a", saved(feather.write_feather, rows))


def test_a_repository_keeps_its_scripts_but_not_its_bundles():
    write(
        {
            "app/main.js": "let a = 1;\n",
            "app/site.css": "a {}\n",
            "app/dist/x.js": "/*! x */\n" + "f(a);" * 400,
        }
    )
    snapshot = snapshot_of("app")
    assert column(snapshot) == ["let a = 1;\n", "a {}\n"]
    assert snapshot.manifest["listed"]["skipped_minified"] == ["app/dist/x.js"]


def page(words):
    return f"<!DOCTYPE html><html><body><p>{words}</p></body></html>"


@pytest.mark.parametrize(
    ("files", "skipped"),
    [
        ({"Birne-Dateien/ad.html": page("Buy."), "Birne-Dateien/a.js.Download": "f()"}, 2),
        ({"b.html": page("Pears."), "c.html": page("Pears."), "a.css?ver=3": "a {}", "js/a.js": "f()"}, 2),
        ({"app.js": "Pears.", "other_files/a.css": "Pears."}, 0),
    ],
)
def test_what_comes_with_saved_pages(files, skipped):
    write({f"site/{name}": content for name, content in (files | {"Birne.html": page("Pears.")}).items()})
    snapshot = snapshot_of("site")
    assert set(column(snapshot)) == {"Pears."}
    assert len(snapshot.manifest.get("listed", {}).get("skipped_page_asset", [])) == skipped


@pytest.mark.parametrize("is_packed", [False, True])
def test_an_export_gives_its_chats_alone(is_packed):
    said = [{"sender": "human", "text": "Ripe?"}, {"sender": "assistant", "text": "Not yet."}]
    files = {
        "conversations-000.json": json.dumps([{"chat_messages": said}]),
        "user.json": '{"id": 1}',
        "message_feedback.json": '[{"content": "{}"}]',
        "newer.json": '[{"id": 1}]',
        "chat.html": page("All of it again."),
        f"file-{'a1' * 11}-notes.txt": "An upload.",
    }
    write({f"export/{name}": content for name, content in files.items()})
    snapshot = snapshot_of(shutil.make_archive("export", "zip", "export") if is_packed else "export")
    assert column(snapshot) == ["Ripe?\nNot yet."]
    assert len(snapshot.manifest["listed"]["skipped_export_file"]) == 5


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("config.json", '{"input": "src", "output": "dist",}'),
        ("theme.json", '{"body": {"color": "red"}}'),
        *((name, save([{"x": 1, "y": 2}, {"x": 3, "y": 4}])) for name, save in SAVERS.items()),
    ],
)
def test_a_stray_file_is_named_and_stops_nothing(name, content, capsys):
    write({"code/a.py": "a = 1\n", "code/b.py": "b = 2\n", f"code/{name}": content})
    assert texts_of("code") == ["a = 1\n", "b = 2\n"]
    assert f"code/{name}" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_a_cut_off_file_among_code_is_still_an_error(name):
    write(
        {
            "code/a.py": "a = 1\n",
            "code/b.py": "b = 2\n",
            f"code/{name}": SAVERS[name]([{"text": "Pear"}])[:-4],
        }
    )
    with pytest.raises(CorpusmillError, match=name):
        snapshot_of("code")
