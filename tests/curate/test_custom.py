import json
import os
import py_compile
import sys
from pathlib import Path

import pytest

from corpusmill import Project
from corpusmill.core.errors import CorpusmillError
from corpusmill.core.memo import remembering
from corpusmill.curate.drops import read_dropped
from stages import custom
from tests.helpers import folder_bytes, make_snapshot, read_metrics


@pytest.fixture
def step(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    Path("filters").mkdir()

    def run(code, texts=("a", "bb", "ccc"), turns=None, more=""):
        Path("filters/mine.py").write_text(code)
        Path("params.yaml").write_text(
            "sources:\n  local: {web: {path: x}}\n"
            f"  custom: {{mine: {{source: web, script: filters/mine.py{more}}}}}"
        )
        make_snapshot(Path("data/raw/web"), texts, turns)
        custom.main("mine")
        return list(Project().documents("mine"))

    return run


def test_a_script_keeps_changes_and_drops_with_origins_and_counts(step):
    code = "def process(d, least):\n"
    code += "  return d.text.replace('c', 'C').strip('d') if len(d.text) >= least else None"
    kept = step(code, ["a", "bb", "ccc", "dd"], more=", options: {least: 2}")
    assert [(each.text, each.file, each.line) for each in kept] == [
        ("bb", "input.jsonl", 2),
        ("CCC", "input.jsonl", 3),
    ]
    metrics = read_metrics("custom_mine")
    assert (metrics["read"], metrics["dropped"], metrics["noted"]) == (
        4,
        {"empty": 1, "script": 1},
        {"changed": 1},
    )
    listed = map(json.loads, Path("data/raw/mine/_dropped.jsonl").read_text().splitlines())
    assert [(entry["line"], entry["reason"]) for entry in listed] == [(1, "script"), (4, "empty")]


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_a_file_that_the_script_leaves_open_is_written(step):
    step("log = open('log', 'a')\ndef process(d):\n  log.write(d.text)\n  return d.text")
    assert Path("log").read_text() == "abbccc"


def test_an_exception_names_the_document_and_shows_only_the_users_frames(step):
    with pytest.raises(CorpusmillError) as refusal:
        step("def ratio(text):\n  return 1 / (len(text) - 2)\ndef process(d):\n  return str(ratio(d.text))")
    message = str(refusal.value)
    assert message.startswith("input.jsonl, line 2: filters/mine.py failed")
    assert 'File "filters/mine.py", line 2, in ratio\n    return 1 / (len' in message
    assert "ZeroDivisionError" in message and "custom.py" not in message


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("def process(d):\n  return True", "line 1: filters/mine.py returned bool"),
        ("def process(d):\n  return '\\ud800'", "lone surrogate"),
        ("def process(d):\n  raise SystemExit", "SystemExit"),
        ("def process(d, least):\n  pass", r"does not fit sources.custom.mine.options"),
        (
            "from corpusmill import Drop\ndef process(d):\n  return Drop('Too short')",
            "(?s)line 1: .* no reason",
        ),
        ("def process(d):\n  d.text = 1\n  return d", "returned int as `document.text`"),
        ("def process(d):\n  d.columns['a'] = set()\n  return d", "what JSON can't hold"),
        ("def process(:", r"(?s)could not be loaded.*SyntaxError"),
        ("def keep(d):\n  pass", "defines no function `process`"),
        ("def process(d):\n  pass", "gave no documents"),
    ],
)
def test_a_mistake_in_the_script_is_a_clear_error(step, code, message):
    with pytest.raises(CorpusmillError, match=message):
        step(code)
    assert not Path("data/raw/mine").exists()


def test_a_module_of_the_users_must_be_watched(step, monkeypatch):
    Path("filters/word_list.py").write_text("WORD = 'bb'")
    code = "from word_list import WORD\ndef process(d):\n  return WORD"
    with pytest.raises(CorpusmillError, match=r"imports filters/word_list.py, which DVC does not watch"):
        step(code)
    del sys.modules["word_list"]
    assert {each.text for each in step(code, more=", deps: [filters]")} == {"bb"}
    del sys.modules["word_list"]
    # Python's own cache of bytecode goes by the size and the time.
    before = Path("filters/word_list.py").stat()
    py_compile.compile("filters/word_list.py")
    Path("filters/word_list.py").write_text("WORD = 'cc'")
    os.utime("filters/word_list.py", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert {each.text for each in step(code, more=", deps: [filters]")} == {"cc"}
    del sys.modules["word_list"]


def test_a_script_with_state_gives_the_same_bytes_in_processes(step, prose, small_pieces, monkeypatch):
    code = "seen = []\ndef process(d):\n  seen.append(d)\n  return d.text + str(len(seen))"
    built = []
    for workers in "12":
        monkeypatch.setenv("CORPUSMILL_WORKERS", workers)
        step(code, prose[:80])
        built.append(folder_bytes(Path("data/raw/mine")))
    assert len(built[0]) > 5 and built[0] == built[1]


def test_a_file_that_the_script_reads_must_be_watched(step, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("CORPUSMILL_MEMO", "")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("memo")))
    for folder in ("lists", ".hidden"):
        Path(folder).mkdir()
        Path(folder, "word.txt").write_text("old")
    Path("lists/linked").symlink_to("../.hidden")
    code = "WORD = open('lists/word.txt').read()\ndef process(d):\n  return WORD"
    with pytest.raises(CorpusmillError, match=r"reads lists/word.txt, .* in sources.custom.mine.deps"):
        step(code)
    with pytest.raises(CorpusmillError, match=r"reads .hidden/word.txt"):
        step(code.replace("lists", "lists/linked"), more=", deps: [lists]")
    for word in ("old", "new"):
        Path("lists/word.txt").write_text(word)
        with remembering("custom@mine"):
            assert {each.text for each in step(code, more=", deps: [lists]")} == {word}


def test_files_that_are_not_the_users_data_need_no_watching(step, tmp_path_factory, monkeypatch):
    models, home = tmp_path_factory.mktemp("models"), tmp_path_factory.mktemp("home")
    monkeypatch.setenv("HF_HOME", str(models))
    others = [models / "config.json", home / ".netrc"]
    for file in others:
        file.touch()
    code = f"""import subprocess, tempfile, pytest
from pathlib import Path
Path('log').write_text('written')
temporary = Path(tempfile.mkdtemp(dir='.'), 'made')
subprocess.run(['sh', '-c', f'sleep 0.05; echo made > {{temporary}}'])
for file in ['log', temporary, pytest.__file__, *{list(map(str, others))}]:
  Path(file).read_bytes()
def process(d):
  return d"""
    assert len(step(code)) == 3


def test_a_script_drops_under_its_own_reasons_and_sets_columns(step):
    code = (
        "from corpusmill import Drop\ndef process(d):\n  d.columns['size'] = len(d.text)\n  d.text += '!'\n"
    )
    [kept] = step(code + "  return {1: Drop('tiny'), 2: Drop('small')}.get(d.line, d)")
    assert (kept.text, kept.columns) == ("ccc!", {"size": 3})
    assert read_metrics("custom_mine")["dropped"] == {"small": 1, "tiny": 1}
    assert [entry["reason"] for entry in read_dropped(Path("data/raw/mine"))] == ["tiny", "small"]


def test_reasons_are_few_in_all_pieces_together(step, prose, small_pieces):
    texts = [text[:300] for text in prose[:110]]
    with pytest.raises(CorpusmillError, match="over 100 reasons"):
        step("from corpusmill import Drop\ndef process(d):\n  return Drop(f'line_{d.line}')", texts)
