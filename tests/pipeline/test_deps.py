"""dvc.yaml is written by hand, so these tests hold it to what each stage really imports and reads."""

import ast
import re

import pytest
from ruamel.yaml import YAML

from tests.helpers import ROOT

STAGES = {name: stage.get("do", stage) for name, stage in YAML().load(ROOT / "dvc.yaml")["stages"].items()}


def script_of(stage):
    return ROOT / "stages" / (re.search(r"python -m stages\.(\w+)", stage["cmd"])[1] + ".py")


def files_of(module):
    """The module's file and its packages' __init__.py files, if it is ours."""
    path = ROOT
    for part in module.split("."):
        path /= part
        yield from (file for file in (path / "__init__.py", path.with_suffix(".py")) if file.is_file())


def imported_files(script):
    """All of our code that the script can reach, imports inside functions included."""
    found, pending = set(), [script]
    while pending:
        found.add(file := pending.pop())
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                assert not getattr(node, "level", 0), f"{file} has a relative import"
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                pending += {path for name in node.names for path in files_of(prefix + name.name)} - found
    return found


def has_code(file):
    return any(not isinstance(node, ast.Expr) for node in ast.parse(file.read_bytes()).body)


@pytest.mark.parametrize("name", STAGES)
def test_deps_cover_the_code_that_a_stage_imports(name):
    deps = [ROOT / dep for dep in STAGES[name]["deps"]]
    code = [file for file in imported_files(script_of(STAGES[name])) if has_code(file)]
    assert len(code) > 3
    assert [file for file in code if not any(file.is_relative_to(dep) for dep in deps)] == []


@pytest.mark.parametrize("name", [name for name in STAGES if name != "check"])
def test_a_stage_waits_for_check_and_tracks_the_sections_it_reads(name):
    stage = STAGES[name]
    read = set(
        re.findall(r"(?<![\w.])(?:params|load_params\(\))\.(?!yaml)(\w+)", script_of(stage).read_text())
    )
    tracked = {key.split(".")[0] for key in stage.get("params", [])}
    # The holdout's dep is the path in `corpus.test_split`, so it needs no params entry for it.
    assert read - tracked <= ({"corpus"} if name == "holdout" else set())
    assert "data/checked" in stage["deps"]


def test_every_script_is_a_stage():
    scripts = set((ROOT / "stages").glob("[a-z]*.py"))
    assert scripts == {script_of(stage) for stage in STAGES.values()}
