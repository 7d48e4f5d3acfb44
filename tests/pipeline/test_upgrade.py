"""Revisions, and `corpusmill upgrade` of both kinds of project."""

import json
from pathlib import Path

import pytest

from corpusmill.core.errors import CorpusmillError
from corpusmill.project import revisions
from corpusmill.project.lock import lock_bytes, read_locked_stages
from corpusmill.project.sync import fingerprint
from corpusmill.settings.params import load_params
from stages import check
from tests.helpers import folder_bytes, run, write_jsonl, write_params
from tests.projects import stages_run
from tests.released.frozen import unpack

SHARDS = "sources: {local: {text: {path: text.jsonl}}}\ntokenizer: {source: text, vocab_size: 300}\n"
OWN_STAGE = (
    "\n  # Mine.\n  mine: {cmd: python mine.py, deps: [data/raw/tales, corpusmill], params: [user.x]}\n"
)


def edit(name, old, new):
    text = Path(name).read_text()
    assert old in text
    Path(name).write_text(text.replace(old, new))


@pytest.fixture
def old(tmp_path, monkeypatch, gpt2):
    """A project that the first release made and built. Two files stand for its copy of the package."""
    monkeypatch.chdir(unpack(tmp_path, gpt2))
    run(tmp_path, "git", "init", "--quiet")
    Path("corpusmill/__pycache__").mkdir(parents=True)
    Path("corpusmill/__pycache__/__init__.pyc").touch()
    Path("corpusmill/py.typed").touch()
    Path("corpusmill/__init__.py").write_text(
        '"""corpusmill: reproducible training data for small language models."""\n'
    )
    return tmp_path


def test_a_project_from_an_older_library_stops_until_it_is_upgraded(new_project, command, prose):
    project = new_project(SHARDS + "vocab_bundle: {source: text, vocab_size: 100}\n")
    write_jsonl(project / "text.jsonl", [{"text": text} for text in prose[:20]])
    ingest = Path("stages/ingest.py").read_bytes()
    Path("stages/ingest.py").write_bytes(ingest + b"# As an older release worded it.\n")
    edit("revisions.yaml", fingerprint(ingest), fingerprint(Path("stages/ingest.py").read_bytes()))
    run(project, "dvc", "repro")
    now = revisions.installed()["vocab_bundle"]
    for name in ("revisions.yaml", "dvc.lock"):
        edit(name, f"vocab_bundle: {now}\n", "vocab_bundle: 0\n")
    with Path("requirements.txt").open("a") as file:
        file.write("mine==1  # for my stage\n")
    before = folder_bytes(project / "data")

    assert f"vocab_bundle (0 here, {now} installed)" in command("sync")
    with pytest.raises(CorpusmillError, match="run `corpusmill upgrade`"):
        check.main()
    assert "corpusmill upgrade" in run(project, "python", "-m", "stages.vocab_bundle", check=False).stderr
    assert "These stages will rerun: vocab_bundle. Nothing was changed." in command("upgrade", "--dry-run")
    assert "vocab_bundle: 0" in Path("revisions.yaml").read_text()

    command("upgrade")
    assert Path("stages/ingest.py").read_bytes() == ingest
    assert Path("requirements.txt").read_text().endswith("\nmine==1  # for my stage\n")
    assert stages_run(run(project, "dvc", "repro").stdout) == ["check", "vocab_bundle"]
    assert folder_bytes(project / "data") == before
    assert command("upgrade") == "This project is up to date."


def test_a_project_from_a_newer_library_is_not_taken_back(new_project, command):
    new_project(SHARDS)
    edit("revisions.yaml", f"\ningest: {revisions.installed()['ingest']}", "\ningest: 99")
    assert "pip install -r requirements.txt" in command("upgrade")
    assert "upgrade" not in command("sync").partition("pip install")[2]


def test_an_edited_script_stays_unless_ours_has_changed_too(new_project, command):
    new_project(SHARDS)
    ours = fingerprint(Path("stages/ingest.py").read_bytes())
    Path("stages/ingest.py").write_text("mine")
    assert command("upgrade") == "This project is up to date."
    edit("revisions.yaml", ours, "older")
    assert "\n  stages/ingest.py\n" in command("upgrade")
    assert Path("stages/ingest.py").read_text() == "mine"


def test_another_version_of_a_pinned_library_is_refused(new_project, command, tmp_path, monkeypatch):
    new_project(SHARDS)
    (tmp_path / "site/pyarrow-1.0.dist-info").mkdir(parents=True)
    (tmp_path / "site/pyarrow-1.0.dist-info/METADATA").write_text("Name: pyarrow\nVersion: 1.0\n")
    monkeypatch.syspath_prepend(tmp_path / "site")
    assert "pyarrow is 1.0, not " in command("sync")


def test_a_first_release_project_becomes_small_and_keeps_its_tokens(old, command):
    before = folder_bytes(old / "data")
    with Path("dvc.yaml").open("a") as file:
        file.write(OWN_STAGE)
    Path("mine.py").write_text("import corpusmill\nassert next(corpusmill.Project().documents('tales')).text")
    Path("README.md").write_text("Mine.")
    code = {"sources.local.code": {"path": "corpusmill", "include": ["**/*.py"]}, "quality.sources.code": 0}
    Path("recipes/mine").mkdir()
    Path("recipes/mine/a.txt").write_text("Mine.")
    code |= {"sources.local.own": {"path": "recipes", "include": ["mine/"]}}
    write_params(old, code | {"user": {"x": 1}, "probe": {}}, start=old / "params.yaml")
    assert "corpusmill upgrade" in command("sync")

    said = command("upgrade")
    assert "sources.local.code is removed" in said and "your stage mine stops depending on corpusmill" in said
    assert "code" not in load_params().sources.local and load_params().sources.local["own"].path == "recipes"
    assert not any(Path(name).exists() for name in ("corpusmill", "recipes/demo.yaml", "stages/card.py"))
    assert Path("README.md").read_text() == "Mine." and "# Mine.\n" in Path("dvc.yaml").read_text()
    # The frozen project has no DVC cache, so every output counts as changed. Look at the deps instead.
    status = json.loads(run(old, "dvc", "status", "--json").stdout)
    stale = {
        name
        for name, changes in status.items()
        if any("changed deps" in each or each == "changed command" for each in changes)
    }
    assert {name for name in stale if name not in said and "_stamp@" not in name} == {"ingest@own"}
    assert "pretrained@gpt2" not in said
    ran = stages_run(run(old, "dvc", "repro", "mine", "shards@megatron", "corpus").stdout)
    assert {"mine", "ingest@tales", "corpus"} <= set(ran)
    assert "0 failed" in command("verify", "corpus", "shards/megatron")
    after = folder_bytes(old / "data")
    tokens = [name for name in before if name.endswith((".npz", ".pt", ".bin", ".npy", "tokenizer.json"))]
    assert len(tokens) > 20 and [name for name in tokens if after[name] != before[name]] == []


def test_a_first_release_download_is_kept_with_its_commit(old, command):
    write_params(old, {"sources.hub.web": {"dataset": "a/b"}}, start=old / "params.yaml")
    Path("metrics/fetch_web_info.json").write_text(
        json.dumps({"dataset": "a/b", "revision": "main", "commit": "c" * 40})
    )
    lock = read_locked_stages()
    Path("dvc.lock").write_bytes(lock_bytes(lock | {"fetch@web": {"cmd": "python -m stages.fetch web"}}))
    said = command("upgrade")
    assert "web stays as it was downloaded" in said and "fetch@web" not in said.partition("will rerun")[2]
    assert json.loads(Path("commits.json").read_text()) == {"datasets/a/b@main": "c" * 40}


@pytest.mark.parametrize(
    "name", ["corpusmill/__init__.py", "corpusmill/mine.py", "stages/sft.py", "stages/stamp.py"]
)
def test_a_changed_file_stops_the_upgrade_before_anything_is_written(old, command, name):
    with Path(name).open("a") as file:
        file.write("# Mine.\n")
    edit("dvc.yaml", "outs: [data/sft]", "outs: [data/sft, data/more]")
    before = folder_bytes(old)
    refusal = command("upgrade")
    assert f"\n  {name}\n" in refusal and "\n  dvc.yaml: the stage sft\n" in refusal
    assert folder_bytes(old) == before
