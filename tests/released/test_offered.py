"""A program written against a release keeps working: its commands, settings and stage names."""

from pathlib import Path

from ruamel.yaml import YAML

from tests.released import observe
from tests.released.frozen import differences, recorded, start_again

BUILDING_STAGES = {
    *("ingest", "curate", "custom", "score", "selected", "mix", "held_out", "pretrained", "tokenizer"),
    *("vocab_bundle", "holdout", "corpus", "communication", "quality", "sft", "chat_sets", "shards"),
    *("compare", "report", "probe"),
}
# Each of these has its line in CHANGELOG.md.
SAFER_DEFAULTS = {
    "compress was False, and is True",
    "min_chars was 40, and is 0",
    "secrets was 'keep', and is 'drop'",
    "split was 'gpt2', and is 'auto'",
    "split_by was 'chat', and is 'prompt'",
    "template was 'chatml', and is 'auto'",
    "template was None, and is 'auto'",
    "too_long was 'truncate', and is 'drop_turns'",
}


def test_commands_take_the_same_arguments(release):
    for command, old in recorded("flags", release).items():
        new = observe.flags(command)
        assert old.keys() <= new.keys()
        for name, flag in new.items():
            was = old.get(name, {"required": False, "nargs": flag["nargs"], "choices": None})
            assert flag["required"] <= was["required"], (command, name)
            assert flag["nargs"] == was["nargs"] or flag["nargs"] in ("?", "*", "+"), (command, name)
            assert set(was["choices"] or ()) <= set(flag["choices"] or was["choices"] or ()), (command, name)


def test_its_settings_and_their_defaults_mean_the_same(released, release):
    old = recorded("settings", release)
    changed = differences(old, {file: observe.settings(file) for file in old})
    assert {each.rpartition("/")[2] for each in changed} <= SAFER_DEFAULTS


def test_the_stages_that_build_data_keep_their_names(released, tmp_path, monkeypatch):
    yaml = YAML(typ="safe")
    built = {name.partition("@")[0] for name in yaml.load(Path("dvc.lock"))["stages"]} & BUILDING_STAGES
    monkeypatch.chdir(start_again(released, tmp_path / "again"))
    assert observe.command_line("sync")[0] == 0
    assert len(built) > 10
    assert built <= yaml.load(Path("dvc.yaml"))["stages"].keys()
