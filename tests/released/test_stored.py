"""What each release stored opens whole, and the same settings give the same content."""

import json
from pathlib import Path

from tests.pipeline.everything import kind_of, run_script, stages_in_order
from tests.released import observe
from tests.released.frozen import differences, recorded, start_again

# One downloads, one gives floats that depend on the processor, and the others make no data.
NOT_REBUILT = ("pretrained", "probe", "report", "check", "demo")
# Hashes of bytes, which may move while the content stays.
HASHES = {"sha256", "source_sha256", "tokenizer_sha256"}


def metrics():
    def without_hashes(pairs):
        return {key: value for key, value in pairs if key not in HASHES}

    files = (file for file in Path("metrics").glob("*.json") if not file.name.startswith(NOT_REBUILT))
    return {file.name: json.loads(file.read_text(), object_pairs_hook=without_hashes) for file in files}


def failed_checks():
    return [check for check in observe.json_output("verify")["checks"] if check["status"] == "failed"]


def test_everything_opens_with_the_content_that_the_release_saw(released, release):
    assert differences(recorded("content", release), observe.content()) == []


def test_verify_passes_every_check_that_it_passed(released, release):
    def passed(report):
        return {(one["artifact"], one["check"]) for one in report["checks"] if one["status"] == "passed"}

    old, new = recorded("json", release)["verify"], observe.json_output("verify")
    assert passed(old) - passed(new) == set()
    assert (new["format_version"], new["ok"], new["failed"]) == (1, True, 0)
    assert old.keys() <= new.keys()
    assert all(old["checks"][0].keys() <= check.keys() for check in new["checks"])


def test_commands_print_the_same_json(released, release):
    old = {command: output for command, output in recorded("json", release).items() if command != "verify"}
    assert differences(old, {command: observe.json_output(command) for command in old}) == []


def test_the_same_settings_give_the_same_content(released, release, tmp_path, monkeypatch):
    old_metrics = metrics()
    monkeypatch.chdir(start_again(released, tmp_path / "again"))
    assert observe.command_line("sync")[0] == 0
    for stage in stages_in_order():
        if kind_of(stage.addressing) not in NOT_REBUILT:
            run_script(stage.cmd)
    assert differences(recorded("content", release), observe.content()) == []
    assert differences(old_metrics, metrics()) == []
    assert failed_checks() == []
