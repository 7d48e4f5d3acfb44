"""A missing optional library is named, and only a stage that uses a library checks its version."""

import pickle
import sys
import tomllib
from pathlib import Path

import pytest

from corpusmill import CorpusmillError, read
from corpusmill.core.errors import EXTRAS, library_name, naming_extras, project_pins
from corpusmill.project import revisions
from corpusmill.project.init import requirements
from corpusmill.settings.params import load_params
from tests.helpers import ROOT, run_module

SETTINGS = """\
sources:
  hub: {web: {dataset: acme/web}}
  local: {notes: {path: notes}}
  selected: {best: {source: notes, model: acme/grader, keep: 0.5}}
tokenizer: {source: web}
"""
PULLED = """\
schema: "2.0"
stages:
  fetch@web:
    cmd: python -m stages.fetch web
    params: {params.yaml: {sources.hub.web: {dataset: acme/web}}}
  ingest@notes:
    cmd: python -m stages.ingest notes
    params: {params.yaml: {sources.local.notes: {path: notes}}}
  score@best:
    cmd: python -m stages.score best
    params: {params.yaml: {sources.selected.best.model: acme/grader}}
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("notes").mkdir()
    Path("params.yaml").write_text(SETTINGS)


def pretend(monkeypatch, **versions):
    real = revisions.installed_version
    monkeypatch.setattr(revisions, "installed_version", lambda name: versions.get(name, real(name)))


def test_the_table_of_extras_is_that_of_pyproject_and_the_repository_installs_them():
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert declared.pop("all") == [f"corpusmill[{','.join(EXTRAS)}]"]
    assert declared == {extra: list(lines) for extra, lines in EXTRAS.items()}
    lines = [line for name in ROOT.glob("requirements*.txt") for line in name.read_text().splitlines()]
    assert {library_name(line) for each in EXTRAS.values() for line in each} <= set(map(library_name, lines))


def test_a_failed_import_names_its_extra_and_the_projects_pin(monkeypatch):
    monkeypatch.setitem(sys.modules, "pypdf", None)
    Path("requirements.txt").write_text("pypdf==7.0.1  # ours\n")
    advice = r'^Reading needs the extra `pdf`. Run `.* -m pip install "pypdf==7.0.1"`'
    with pytest.raises(CorpusmillError, match=advice), naming_extras("Reading"):
        import pypdf  # noqa: F401


def test_a_workers_failed_import_is_named_and_that_of_another_library_is_left_alone():
    from_worker = pickle.loads(pickle.dumps(ModuleNotFoundError("gone", name="fastwarc.warc")))
    with pytest.raises(CorpusmillError, match="the extra `crawl`"), naming_extras("Reading"):
        raise from_worker
    with pytest.raises(ModuleNotFoundError, match=r"^gone$"), naming_extras("Reading"):
        raise ModuleNotFoundError("gone", name="my_own_module")


def test_pins_are_read_in_the_forms_that_pip_reads():
    Path("requirements.txt").write_text("# a==1\nZ_Lib[x] == 2.0 ; os_name=='posix'\nb>=1\nc==1.*\nd==3 \\\n")
    assert project_pins() == {"z-lib": "2.0", "d": "3"}


def test_only_a_stage_that_has_to_run_needs_its_extra(monkeypatch):
    pretend(monkeypatch, datasets=None, torch=None, transformers=None)
    hub, model = revisions.missing_extras(load_params())
    assert hub.startswith("sources.hub.web needs the extra `hub`.") and "corpusmill[" not in hub
    assert model.startswith("sources.selected.best needs the extras `torch` and `chat`.")
    Path("dvc.lock").write_text(PULLED)
    assert revisions.missing_extras(load_params()) == []
    Path("params.yaml").write_text(SETTINGS.replace("{path: notes}", "{path: notes, max_documents: 5}"))
    assert revisions.missing_extras(load_params()) == [model]


def test_only_a_stage_that_uses_a_library_checks_its_version():
    Path("requirements.txt").write_text("pypdf==1.0\nrensa==0.0.1\ntorch==1.0\n")
    revisions.refuse_other_versions(load_params())
    Path("requirements.txt").write_text("tokenizers==0.1\n")
    with pytest.raises(CorpusmillError, match=r"^tokenizer could .*: tokenizers is [\d.]+, not 0.1. [^\n]*$"):
        revisions.refuse_other_versions(load_params())
    assert "tokenizers is" in run_module(Path(), "stages.tokenizer", check=False).stderr


def test_a_new_project_pins_what_is_installed_and_only_the_extras_that_it_uses(monkeypatch):
    pretend(monkeypatch, tokenizers="0.22.2", datasets=None)
    Path("requirements.txt").write_text(requirements(load_params()))
    pins = project_pins()
    assert pins["tokenizers"] == "0.22.2" and "pycld2" not in pins
    assert f"datasets=={pins['datasets']}\n" in (ROOT / "requirements.txt").read_text()
    revisions.refuse_other_versions(load_params())


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (["stages.pretrained", "gpt2"], "params.yaml has no `pretrained` section."),
        (["stages.ingest", "other"], "params.yaml: sources.local has no entry 'other'. It has: notes."),
    ],
)
def test_a_stage_that_the_settings_lack_is_refused(command, message):
    assert run_module(Path(), *command, check=False).stderr.startswith(f"error: {message}")


def test_a_script_whose_own_import_fails_names_the_extra():
    Path("mine.py").write_text("import sys, corpusmill.stage\nsys.modules['torch'] = None\nimport torch")
    result = run_module(Path(), "mine", check=False)
    assert result.returncode and result.stderr.startswith("error: This stage needs the extra `torch`.")


def test_a_reader_is_needed_only_for_a_file_that_is_read(monkeypatch):
    pretend(monkeypatch, pypdf=None)
    Path("notes/paper.PDF").write_bytes(b"%PDF-1.4\n")
    (advice,) = revisions.missing_extras(load_params())
    assert advice.startswith("sources.local.notes needs the extra `pdf`.")
    monkeypatch.setitem(sys.modules, "pypdf", None)
    with pytest.raises(CorpusmillError, match="Reading notes needs the extra `pdf`"):
        list(read("notes"))
    Path("notes/.gitignore").write_text("*.PDF\n")
    assert revisions.missing_extras(load_params()) == []
