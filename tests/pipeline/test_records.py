"""A stage's result matches its record whatever is edited meanwhile, and a failure keeps the last shards."""

import json
import sys
from pathlib import Path

import pytest

from corpusmill import stage
from corpusmill.core.errors import CorpusmillError
from corpusmill.core.files import atomic_folder, remove_unfinished, write_bytes
from corpusmill.project.checks import refuse_known_faults
from corpusmill.project.dvc_yaml import dvc_index
from corpusmill.project.lock import md5_of, read_lock
from corpusmill.project.losses import losses_of
from corpusmill.project.record import Failed, LockChecks
from corpusmill.project.spelling import spelled_out
from corpusmill.project.watch import Watch
from corpusmill.settings.params import load_params
from tests.helpers import ROOT, folder_bytes, read_metrics, run, run_module, write_jsonl
from tests.projects import reproduce

SETTINGS = """\
sources:
  local:
    text: {path: text.jsonl}
    other: {path: text.jsonl}
  custom:
    mine: {source: text, script: step.py, deps: [lists], options: {limit: 1}}
tokenizer: {source: text, vocab_size: 300}
shards:
  one: {source: text, train_tokens: 500}
"""
SHARDS = [
    Path("data/shards/one"),
    Path("data/origins/shards/one.parquet"),
    Path("metrics/shards_one_info.json"),
]


def edit(name, old, new):
    assert old in Path(name).read_text()
    Path(name).write_text(Path(name).read_text().replace(old, new))


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("step.py", "lists/names.txt", "stages/custom.py", "data/raw/text/part"):
        write_bytes(Path(name), b"old")
    Path("params.yaml").write_text(SETTINGS)
    Path("revisions.yaml").write_text("custom: 1\nshards: 1\n")
    Path(".dvcignore").write_text("*.log\n")


@pytest.mark.parametrize(
    ("file", "text", "named"),
    [
        ("params.yaml", SETTINGS.replace("limit: 1", "limit: 2"), "params.yaml: sources.custom.mine"),
        ("params.yaml", "sources: [", "params.yaml is not valid YAML"),
        ("revisions.yaml", "custom: 2", "revisions.yaml: custom"),
        *(
            (file, "newer", file)
            for file in ("step.py", "stages/custom.py", "lists/names.txt", "lists/more", "data/raw/text/part")
        ),
    ],
)
def test_a_change_to_what_a_stage_reads_is_an_error(files, file, text, named):
    watch = Watch("custom", "mine")
    watch.refuse_changes()
    Path(file).write_text(text)
    with pytest.raises(CorpusmillError, match=f"{named}.* changed while custom@mine was running"):
        watch.refuse_changes()


def test_other_edits_are_no_error(files):
    watch = Watch("custom", "mine")
    edit("params.yaml", "vocab_size: 300}", "vocab_sise: 400}  # a mistake")
    edit("revisions.yaml", "shards: 1", "shards: 2")
    for name in ("lists/run.log", "lists/__pycache__/names.pyc", "data/raw/other/part"):
        write_bytes(Path(name), b"new")
    watch.refuse_changes()
    Path("lists/names.txt").unlink()
    with pytest.raises(CorpusmillError, match=r"lists/names\.txt changed"):
        watch.refuse_changes()


@pytest.mark.parametrize("recipe", ["demo", "fineweb-10bt", "crawl"])
def test_every_stage_is_spelled_out_as_dvc_spells_it(new_project, recipe):
    settings = (ROOT / "recipes" / f"{recipe}.yaml").read_text()
    new_project(settings)
    with dvc_index() as index:
        for theirs in index.stages:
            ours = spelled_out(settings.encode(), theirs.addressing)
            assert ours.command == theirs.cmd
            assert set(ours.deps) == {Path(dep.def_path) for dep in theirs.deps if dep not in theirs.params}
            assert set(ours.keys) == {
                (Path(dep.def_path), key) for dep in theirs.params for key in dep.params
            }


def test_a_script_that_was_edited_during_its_imports_is_refused(files):
    Path("stages/custom.py").write_text("limit = 2")
    with pytest.raises(CorpusmillError, match=r"stages/custom\.py changed"):
        stage._guarded("custom", "mine", compile("limit = 1", "stages/custom.py", "exec")).__enter__()


def test_a_stage_may_add_to_its_own_record_but_nobody_else(files):
    Path("params.yaml").write_text(SETTINGS + "held_out: {text: 1}")
    record = Path("held_out.json")
    with stage._guarded("held_out", None, sys._getframe().f_code):
        write_bytes(record, b"first")
    with pytest.raises(CorpusmillError, match=r"held_out\.json changed"):  # noqa: SIM117
        with stage._guarded("held_out", None, sys._getframe().f_code):
            record.write_text("the user's")
            write_bytes(record, b"second")
    assert record.read_text() == "the user's"


def rebuild(content, *, outputs=3, meanwhile=lambda: None, afterwards=lambda: None):
    with stage._guarded("shards", "one", sys._getframe().f_code):
        with atomic_folder(SHARDS[0]) as folder:
            (folder / f"{content}.bin").write_text(content)
            meanwhile()
            write_bytes(SHARDS[1], content.encode())
        if outputs == 3:
            write_bytes(SHARDS[2], content.encode())
        afterwards()


def fail():
    raise CorpusmillError("It failed.")


def interrupt():
    """Do as the handler of a signal does, which then exits at once."""
    remove_unfinished()
    assert Path("data/shards/one/good.bin").exists()
    fail()


@pytest.mark.parametrize(
    "fault",
    [
        {"meanwhile": fail},
        {"afterwards": fail},
        {"afterwards": interrupt},
        {"meanwhile": lambda: edit("params.yaml", "500", "600")},
        {"afterwards": lambda: edit("params.yaml", "500", "600")},
        {"outputs": 2},
    ],
)
def test_shards_origins_and_metrics_are_replaced_together_or_not_at_all(files, fault):
    def stored():
        return folder_bytes(Path("data")) | folder_bytes(Path("metrics"))

    rebuild("good")
    before = stored()
    with pytest.raises(CorpusmillError):
        rebuild("bad", **fault)
    assert stored() == before
    rebuild("newer")
    assert sorted(stored().values()) == [b"newer"] * 3 + [b"old"]


def test_a_file_that_the_user_puts_among_the_shards_during_a_rebuild_stays(files):
    rebuild("good")
    with pytest.raises(CorpusmillError, match=r"data/shards/one/ckpt\.pt"):
        rebuild("newer", meanwhile=lambda: (SHARDS[0] / "ckpt.pt").write_text("mine"))
    assert folder_bytes(SHARDS[0]) == {"ckpt.pt": b"mine", "good.bin": b"good"}


def test_dvc_keeps_no_wrong_pair_and_the_last_good_shards(new_project, command, prose):
    project = new_project(SETTINGS.replace("    other: {path: text.jsonl}\n", ""))
    write_jsonl(project / "text.jsonl", [{"text": text} for text in prose[:20]])
    write_bytes(Path("lists/names.txt"), b"Ann")
    Path("step.py").write_text(
        "from pathlib import Path\n"
        "def process(document, limit):\n"
        "    settings = Path('params.yaml')\n"
        "    settings.write_text(settings.read_text().replace('limit: 1', 'limit: 2'))\n"
        "    return document.text\n"
    )
    assert "changed while custom@mine" in run(project, "dvc", "repro", "--keep-going", check=False).stderr
    assert "custom@mine" not in read_lock() and not Path("data/raw/mine").exists()
    runs = [file.read_text() for file in Path(".dvc/cache/runs").rglob("*") if file.is_file()]
    assert runs and not any("stages.custom" in text for text in runs)

    before = folder_bytes(SHARDS[0]), SHARDS[1].read_bytes(), json.loads(SHARDS[2].read_bytes())
    edit("params.yaml", "500", "99999999")
    assert "train_tokens" in run(project, "dvc", "repro", "-s", "shards@one", check=False).stderr
    assert (folder_bytes(SHARDS[0]), SHARDS[1].read_bytes(), json.loads(SHARDS[2].read_bytes())) == before
    assert (
        "but it was built with 500"
        in run_module(project, "corpusmill", "verify", "shards", check=False).stdout
    )


def test_a_write_through_a_link_to_the_cache_is_reported_and_mended(new_project, prose):
    project = new_project("sources: {local: {text: {path: text.jsonl}}}")
    write_jsonl(project / "text.jsonl", [{"text": prose[0]}])
    reproduce(project, "ingest")
    piece = Path("data/raw/text/part-000000.parquet")
    good, md5 = piece.read_bytes(), md5_of(piece.read_bytes())
    cached = Path(".dvc/cache/files/md5", md5[:2], md5[2:])
    assert piece.samefile(cached)
    piece.chmod(0o644)
    piece.write_bytes(good[::-1])
    piece.chmod(0o444)
    with pytest.raises(Failed, match=f"Delete {piece}, {cached}. Then run"):
        LockChecks(load_params()).checksum(load_params().outputs()[0])
    piece.unlink()  # The build removes the other.
    reproduce(project, "ingest")
    assert piece.read_bytes() == cached.read_bytes() == good


@pytest.mark.parametrize(
    ("old", "new", "is_same_build", "is_refused"),
    [
        ("one: {source: text", "one: {source: other", True, True),
        ("one: {source: text", "one: {source: other", False, False),
        ("500", "600", True, False),
        ("mine: {source: text", "mine: {source: other", True, False),
    ],
)
def test_an_edit_between_two_stages_may_not_change_what_dvc_has_spelled_out(
    files, monkeypatch, old, new, is_same_build, is_refused
):
    # This process stands for a stage, and the one above it for DVC.
    monkeypatch.setenv("DVC_STAGE", "check")
    stage.note_start_of_build()
    if not is_same_build:
        note = Path(".dvc/tmp/corpusmill-build")
        note.write_bytes(b"1" + note.read_bytes())
    edit("params.yaml", old, new)
    monkeypatch.setenv("DVC_STAGE", "shards@one")
    if is_refused:
        with pytest.raises(CorpusmillError, match="changed what shards@one reads since this build started"):
            Watch("shards", "one")
    else:
        Watch("shards", "one").refuse_changes()


@pytest.mark.parametrize(
    ("old", "new", "key"),
    [
        ("other: {", "other: {where: {day: {min: 2024-01-31}}, ", "sources.local.other.where.day.min"),
        ("limit: 1", "days: [2024-01-31]", "sources.custom.mine.options.days.0"),
    ],
)
def test_a_date_needs_its_quotes(new_project, command, old, new, key):
    new_project(SETTINGS)
    edit("params.yaml", old, new)
    for name in ("sync", "build", "upgrade"):
        assert f'{key} is a date, which DVC can\'t read. Write it in quotes: "2024-01-31"' in command(name)
    edit("params.yaml", "2024-01-31", '"2024-01-31"')
    assert command("sync").startswith("dvc.yaml")
    with dvc_index() as index:
        assert "custom@mine" in [each.addressing for each in index.stages]


@pytest.mark.parametrize(
    ("folder", "path", "advice"),
    [
        (".", "../web", "Give a path from the project's root"),
        (".dvc/tmp/exps/standalone/tmp1", "../web", "Write a path outside the project in full"),
        (".dvc/tmp/exps/tmp1", "web", "--copy-paths web"),
    ],
)
def test_a_missing_path_is_explained_in_an_experiments_copy(tmp_path, monkeypatch, folder, path, advice):
    write_bytes(tmp_path / folder / "params.yaml", f"sources: {{local: {{web: {{path: {path}}}}}}}".encode())
    monkeypatch.chdir(tmp_path / folder)
    with pytest.raises(CorpusmillError, match=advice):
        refuse_known_faults(load_params())


def test_scratch_files_work_in_a_folder_that_the_locale_cannot_spell(tmp_path, prose):
    project = tmp_path / "q 2é"
    write_jsonl(project / "text.jsonl", [{"text": text} for text in prose[:5]])
    sources = {"local": {"text": {"path": "text.jsonl"}}, "mixed": {"blend": {"sources": {"text": 1}}}}
    (project / "params.yaml").write_text(json.dumps({"sources": sources}))
    ascii_only = {"LC_ALL": "POSIX", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    run_module(project, "stages.ingest", "text", env=ascii_only)
    run_module(project, "stages.mix", "blend", env=ascii_only)
    assert read_metrics("mix_blend", project)["kept"] == 5


def test_the_summary_of_a_build_lists_only_real_losses(files):
    dropped = {"benchmark.exam": 1, "contains_held_out": 2, "where_year": 3, "secret": 4}
    noted = {
        "skipped_other_split": 5,
        "skipped_dataset_metadata": 6,
        "skipped_binary": 7,
        "skipped_markup": 8,
    }
    lost = losses_of(load_params().outputs()[0], {"dropped": dropped, "noted": noted})
    assert lost == {"secret": 4, "skipped_markup": 8}


@pytest.mark.parametrize(
    ("noted", "words"),
    [({"late_turns_dropped": 296}, "chats ended at their last whole answer"), ({}, "truncated")],
)
def test_the_summary_names_the_cut_of_long_chats_once(files, noted, words):
    metrics = {"sources": {"chats": {"dropped": {}, "noted": noted, "truncated": 37}}}
    assert losses_of(load_params().outputs()[0], metrics) == {words: 37}
