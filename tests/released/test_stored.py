"""What the release stored opens whole, and the same settings give the same content."""

import importlib
import json
import runpy
import shutil
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from tests.released import observe
from tests.released.frozen import differences, recorded

DOWNLOADS = ("demo", "pretrained")
BOOKKEEPING = ("check", "card", "curate_references")
# Hashes of bytes, which may move while the content stays.
HASHES = {"sha256", "source_sha256", "tokenizer_sha256"}


def commands():
    """Each stage's script and arguments, in the order in which DVC ran them."""
    stages = YAML(typ="safe").load(Path("dvc.lock"))["stages"].values()
    words = (stage["cmd"].partition("#")[0].removeprefix("python -m stages.").split() for stage in stages)
    return [(script, arguments) for script, *arguments in words if script not in DOWNLOADS]


def metrics():
    """But the probe's, whose floats depend on the processor."""

    def without_hashes(pairs):
        return {key: value for key, value in pairs if key not in HASHES}

    files = (file for file in Path("metrics").glob("*.json") if not file.name.startswith("probe"))
    return {file.name: json.loads(file.read_text(), object_pairs_hook=without_hashes) for file in files}


def remove_outputs():
    for path in [*Path("data").iterdir(), *Path("metrics").iterdir()]:
        if not path.name.startswith(DOWNLOADS):
            shutil.rmtree(path) if path.is_dir() else path.unlink()


def failed_checks():
    return [check for check in observe.json_output("verify")["checks"] if check["status"] == "failed"]


def test_everything_opens_with_the_content_that_the_release_saw(released):
    assert differences(recorded("content"), observe.content()) == []


def test_verify_passes_every_check_that_it_passed(released):
    def passed(report):
        return {(one["artifact"], one["check"]) for one in report["checks"] if one["status"] == "passed"}

    old, new = recorded("json")["verify"], observe.json_output("verify")
    assert passed(old) - passed(new) == set()
    assert (new["format_version"], new["ok"], new["failed"]) == (1, True, 0)
    assert old.keys() <= new.keys()
    assert all(old["checks"][0].keys() <= check.keys() for check in new["checks"])


def test_show_prints_the_same_json(released):
    old = {command: output for command, output in recorded("json").items() if command.startswith("show")}
    assert differences(old, {command: observe.json_output(command) for command in old}) == []


@pytest.mark.parametrize("scripts", ["released", "today"])
def test_the_same_settings_give_the_same_content(released, scripts):
    """A project keeps the stage scripts that it was made with, and they call today's library."""
    old_metrics = metrics()
    remove_outputs()
    for script, arguments in commands():
        if scripts == "released":
            runpy.run_path(f"stages/{script}.py")["main"](*arguments)
        elif script not in (*BOOKKEEPING, "probe", "report"):
            importlib.import_module(f"stages.{script}").main(*arguments)
    if scripts == "today":
        del old_metrics["report_info.json"]
    assert differences(recorded("content"), observe.content()) == []
    assert differences(old_metrics, metrics()) == []
    Path("dvc.lock").unlink()  # it describes the release's bytes
    assert failed_checks() == []
