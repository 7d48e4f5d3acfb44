"""Install the package outside the checkout, as users do, and make a project with it."""

import os
import re
import shutil
import sys
import sysconfig
import tomllib
import venv
import zipfile
from importlib import metadata

import pytest
from packaging.requirements import Requirement
from ruamel.yaml import YAML

from corpusmill.core.errors import EXTRAS, library_name
from tests.helpers import ROOT, run, write_jsonl
from tests.projects import commit, stages_run

RECIPE = ("--recipe", "pretrain")
TOOLS = ("pip", "hatchling")
DIST_INFO = "environment/lib/*/site-packages/*.dist-info"
PIP_INSTALL = ("install", "--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed")


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The checkout as a git repository, with any changes that are not committed yet."""
    folder = tmp_path_factory.mktemp("repository")
    names = run(ROOT, "git", "ls-files", "-z", "--cached", "--others", "--exclude-standard").stdout.split(
        "\0"
    )
    for name in filter(lambda name: (ROOT / name).is_file(), names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    run(folder, "git", "init", "--quiet")
    run(folder, "git", "config", "user.name", "Test")
    run(folder, "git", "config", "user.email", "test@example.com")
    commit(folder)
    return folder


def link_libraries(folder, requirements):
    """Fill `folder` with links to these installed libraries and all that they need, and no others."""
    folder.mkdir(parents=True, exist_ok=True)
    waiting, seen = [(line, "") for line in requirements], set()
    while waiting:
        line, extra = waiting.pop()
        wanted = Requirement(line)
        if (wanted.marker and not wanted.marker.evaluate({"extra": extra})) or line in seen:
            continue
        seen.add(line)
        for library in metadata.distributions(name=wanted.name):
            waiting += [(needed, each) for needed in library.requires or [] for each in ("", *wanted.extras)]
            for top in {file.parts[0] for file in library.files} - {"..", "__pycache__"}:
                if not (folder / top).exists():
                    (folder / top).symlink_to(library.locate_file(top))
    return folder


def project_from(folder, *requirement):
    """Install into a new environment that has no extra, and run its `init`. Give the project and its PATH."""
    environment = folder / "environment"
    venv.create(environment, symlinks=True)
    plain = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    link_libraries(environment / sysconfig.get_path("purelib", vars={"base": environment}), [*plain, *TOOLS])
    python = environment / "bin" / "python"
    variables = {"PATH": f"{python.parent}{os.pathsep}{os.environ['PATH']}", "PYTHONPATH": ""}
    run(folder, python, "-m", "pip", *PIP_INSTALL, *requirement, env=variables)
    package = run(folder, python, "-c", "import corpusmill; print(corpusmill.__file__)", env=variables).stdout
    assert package.startswith(str(folder))
    run(folder, python.with_name("corpusmill"), "init", "project", *RECIPE, env=variables)
    return folder / "project", variables


@pytest.fixture(scope="module")
def from_wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    # With no other option, `build` makes the wheel from the sdist, so both must be whole.
    run(folder, sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, repository)
    return project_from(folder, *folder.glob("*.whl"))


def committed(project):
    """The mode, hash and name of each file but the requirements, which say where corpusmill came from."""
    assert run(project, "git", "status", "--porcelain").stdout == ""
    files = run(project, "git", "ls-files", "--stage").stdout.splitlines()
    return [line for line in files if not line.endswith("requirements.txt")]


def test_every_kind_of_install_gives_the_same_project_and_names_itself(repository, from_wheel, tmp_path):
    run(repository, sys.executable, "-m", "corpusmill", "init", tmp_path / "from_checkout", *RECIPE)
    expected = committed(tmp_path / "from_checkout")
    from_git = project_from(tmp_path / "git", f"git+{repository.as_uri()}")[0]
    assert committed(from_wheel[0]) == committed(from_git) == expected
    head = run(repository, "git", "rev-parse", "HEAD").stdout.strip()
    assert f"\ncorpusmill @ git+{repository.as_uri()}@{head}\n" in (from_git / "requirements.txt").read_text()
    assert re.search(r"\ncorpusmill @ file:.*\.whl\n", (from_wheel[0] / "requirements.txt").read_text())


def test_a_plain_install_builds_and_verifies_offline_what_it_was_asked_for(from_wheel, prose, tmp_path):
    project, variables = from_wheel
    variables = variables | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "empty")}
    write_jsonl(tmp_path / "mine/rows.jsonl", [{"text": text} for text in prose[:30]])
    run(
        tmp_path,
        project.parent / "environment/bin/corpusmill",
        "init",
        "p",
        *RECIPE,
        "--data",
        "mine",
        env=variables,
    )
    python, project = project.parent / "environment/bin/python", tmp_path / "p"
    output = run(project, python, "-m", "dvc", "repro", env=variables).stdout
    assert set(stages_run(output)) == {
        "check",
        "ingest@text",
        "held_out",
        "tokenizer",
        "shards@pretrain",
        "report",
    }
    run(project, python, "-m", "corpusmill", "verify", env=variables)
    assert (project / "data/shards/pretrain/val.bin").stat().st_size > 0
    registered = YAML(typ="safe").load(project / "dvc.yaml")["artifacts"].values()
    assert all((project / artifact["path"]).exists() and artifact["desc"] for artifact in registered)


def test_the_wheel_has_one_folder_and_brings_no_optional_library(from_wheel):
    project, _ = from_wheel
    with zipfile.ZipFile(next(project.parent.glob("*.whl"))) as wheel:
        tops = {name.partition("/")[0] for name in wheel.namelist() if ".dist-info/" not in name}
    assert tops == {"corpusmill"}
    optional = {library_name(line) for lines in EXTRAS.values() for line in lines}
    installed = {library_name(path.name.partition("-")[0]) for path in project.parent.glob(DIST_INFO)}
    pinned = set(map(library_name, (project / "requirements.txt").read_text().splitlines()))
    assert "pyarrow" in installed & pinned and not optional & (installed | pinned)


def test_a_plain_install_names_the_extra_that_a_pdf_needs(from_wheel, tmp_path):
    project, variables = from_wheel
    (tmp_path / "paper.pdf").write_bytes(b"%PDF-1.4\n")
    python = project.parent / "environment/bin/python"
    run(tmp_path, python, "-m", "corpusmill", "init", "p", "--data", "paper.pdf", env=variables)
    result = run(tmp_path / "p", python, "-m", "dvc", "repro", env=variables, check=False)
    assert f'needs the extra `pdf`. Run `{python} -m pip install "pypdf' in result.stderr
    assert result.returncode and "Traceback" not in result.stderr


def test_the_loaders_need_only_numpy_arrow_and_torch(built, tmp_path):
    libraries = link_libraries(tmp_path / "site", ["numpy", "pyarrow", "torch"])
    code = (
        "from corpusmill.loaders import *\n"
        "assert PackedCollator(None)([PackedSFTDataset('data/sft')[0]])['input_ids'].ndim == 2\n"
        "assert len(SFTDataset('data/sft')[0]) == 3\n"
        "for path in 'data/shards/pretrain', 'data/quality_corpus.pt':\n"
        "    assert len(TokenDataset(path, 64)[0]['labels']) == 64\n"
    )
    run(built, sys.executable, "-S", "-B", "-c", code, env={"PYTHONPATH": str(libraries)})
