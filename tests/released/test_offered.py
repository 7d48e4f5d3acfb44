"""A program written against the release keeps working: its commands, settings and Python names."""

from pathlib import Path

from ruamel.yaml import YAML

from tests.helpers import ROOT
from tests.released import observe
from tests.released.frozen import differences, recorded

BUILDING_STAGES = (
    *("demo", "fetch", "ingest", "curate", "pretrained", "tokenizer", "vocab_bundle", "holdout", "corpus"),
    *("communication", "quality", "sft", "shards", "report", "probe"),
)


def accepts_old_calls(old, new):
    """Whether each parameter is where it was, and each new one has a default."""
    by_name = {name: (index, kind, has_default) for index, (name, kind, has_default) in enumerate(new)}
    for index, (name, kind, had_default) in enumerate(old):
        if name not in by_name:
            return False
        place, new_kind, has_default = by_name.pop(name)
        moved = kind != "KEYWORD_ONLY" and (place, new_kind) != (index, kind)
        if moved or (had_default and not has_default):
            return False
    return all(has_default or kind.startswith("VAR_") for _, kind, has_default in by_name.values())


def test_python_names_take_the_same_calls():
    now = {name: observe.parameters(observe.look_up(name)) for name in recorded("python")}
    changed = {
        name: (old, now[name])
        for name, old in recorded("python").items()
        if old is not None and not accepts_old_calls(old, now[name])
    }
    assert changed == {}


def test_commands_take_the_same_arguments():
    for command, old in recorded("flags").items():
        new = observe.flags(command)
        assert old.keys() <= new.keys()
        for name, flag in new.items():
            was = old.get(name, {"required": False, "nargs": flag["nargs"], "choices": None})
            assert flag["required"] <= was["required"], (command, name)
            assert flag["nargs"] == was["nargs"] or flag["nargs"] in ("?", "*"), (command, name)
            assert set(was["choices"] or ()) <= set(flag["choices"] or was["choices"] or ()), (command, name)


def test_its_settings_and_their_defaults_mean_the_same(released):
    old = recorded("settings")
    assert differences(old, {file: observe.settings(file) for file in old}) == []


def test_the_stages_that_build_data_keep_their_names(released):
    yaml = YAML(typ="safe")
    assert set(BUILDING_STAGES) <= yaml.load(Path("dvc.yaml"))["stages"].keys()
    assert set(BUILDING_STAGES) <= yaml.load(ROOT / "dvc.yaml")["stages"].keys()
