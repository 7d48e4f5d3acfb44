"""Any setting, input or output that changes without a rebuild fails, by what dvc.lock records."""

import shutil
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from typing import Literal, get_args, get_origin

import pytest
from dvc.repo import Repo
from pydantic import BaseModel, ValidationError
from ruamel.yaml import YAML

from corpusmill.project import record
from corpusmill.project.record import dvc_hash
from corpusmill.settings.params import Params, load_params
from corpusmill.verify import Failed, Skipped
from tests.released.frozen import unpack
from tests.verify.blended import NOTHING_HELD_OUT
from tests.verify.damage import flip_byte
from tests.verify.small import build, change, outcome, with_status


@pytest.fixture
def released(tmp_path, monkeypatch, gpt2):
    monkeypatch.chdir(unpack(tmp_path, gpt2))


@pytest.fixture(params=["released", "blended"])
def each_project(request):
    """As the release built it, and as today's code does."""
    request.getfixturevalue(request.param)


def failures(check, params=None):
    """What one check against the record says of each output that fails it."""
    params = params or load_params()
    found, shared = {}, record.LockChecks(params)
    for output in params.outputs():
        try:
            getattr(shared, check)(output)
        except Failed as failure:
            found[output.name] = str(failure)
        except Skipped:
            continue
    return found


@contextmanager
def flipped(path):
    flip_byte(path, -1)
    yield
    flip_byte(path, -1)


def other_values(value, annotation):
    """Candidates, of which the first that params.yaml may hold is taken."""
    for choices in (annotation, *get_args(annotation)):
        yield from get_args(choices) if get_origin(choices) is Literal else ()
    if isinstance(value, int | float):
        yield from (not value, value + 1, value + 16, value / 2)
    elif isinstance(value, str):
        yield from (f"{value}2", f"2{value}")
    elif isinstance(value, list):
        yield from ([*value, word] for word in ("en", "<|more|>"))
    yield from (100, 0.5, "utf-8", ["en"], {}, {"a": 1}, {"a": "b"}, {"user": "q", "assistant": "a"})
    yield {"share": 0.5, "sources": {"a": 1}}


def settings_under(section, keys=()):
    """Each setting's keys, value and type, whether or not params.yaml has it."""
    for name, value in dict(section).items():
        annotation = type(section).model_fields[name].annotation if isinstance(section, BaseModel) else None
        if isinstance(value, BaseModel) or (isinstance(value, dict) and value):
            yield from settings_under(value, (*keys, name))
        elif keys and keys != ("sources",):
            yield (*keys, name), value, annotation


def with_setting(written, keys, value):
    section = edited = deepcopy(written)
    for key in keys[:-1]:
        section = section.setdefault(key, {})
    section[keys[-1]] = value
    try:
        return Params.model_validate(edited)
    except ValidationError:
        return None


def test_every_setting_edited_in_turn_fails_and_is_named(each_project):
    params, written = load_params(), YAML(typ="safe").load(Path("params.yaml"))
    assert failures("settings") == {}
    tried = []
    for keys, value, annotation in settings_under(params):
        edits = (with_setting(written, keys, other) for other in other_values(value, annotation))
        edited = next((each for each in edits if each not in (None, params)), None)
        if edited is None:  # such as one that is only allowed beside another
            continue
        tried.append(key := ".".join(keys))
        assert any(key.rpartition(".")[0] in said for said in failures("settings", edited).values()), key
    assert len(tried) >= 0.95 * len(list(settings_under(params)))
    assert {"windows.source", "communication.min_chars", "corpus.rows", "sft.seed"} <= set(tried)


def test_defaults_may_be_written_out_and_numbers_respelled(each_project):
    change(Path(), {"sft.seed": 42, "quality.shuffle": "documents", "vocab_bundle.token_prior_clip": 3})
    change(
        Path(),
        {"sources.local.chats.max_bad_rows": 0, "holdout.test_rows": load_params().holdout.test_rows * 1.0},
    )
    assert failures("settings") == failures("inputs") == {}


def test_a_budget_changed_to_null_fails(released):
    change(Path(), {"corpus.rows": None})
    assert "corpus.rows is null, but it was built with 50" in outcome("corpus", "settings").detail


def test_the_order_of_a_mapping_counts_only_where_it_moves_bytes(blended):
    change(
        Path(),
        {"held_out": {"chats": 4, "web": 5}, "sources.mixed.blend.sources": {"clean": 0.4, "web": 0.6}},
    )
    assert failures("settings") == {}
    change(Path(), {"communication.sources": {"books": 1, "chats": 1}})
    assert list(failures("settings")) == ["communication"]


def test_adding_held_out_fails_whatever_is_trained_on(released):
    change(Path(), {"held_out": {"rows": 1}})
    assert {"tokenizer", "corpus", "quality", "sft", "shards/llmc"} <= failures("settings").keys()
    assert outcome("raw/tales", "settings").status == "passed"


def test_removing_held_out_fails_too(blended):
    change(Path(), NOTHING_HELD_OUT)
    assert "held_out was removed" in failures("settings")["raw/blend"]


def test_a_source_that_changed_its_kind_fails(released):
    written = YAML(typ="safe").load(Path("params.yaml"))["sources"]
    del written["local"]["rows"]
    change(Path(), {"sources.local": written["local"], "sources.curated.rows": {"source": "tales"}})
    assert "ingest@rows built it" in outcome("raw/rows", "settings").detail


def test_a_changed_byte_in_any_output_fails(each_project):
    assert failures("checksum") == {}
    params = load_params()
    # An earlier release has set nothing aside.
    for output in (each for each in params.outputs() if each.name != "set_aside" or each.path.exists()):
        inside = [file for file in output.path.rglob("*") if file.is_file() and file.stat().st_size]
        for file in filter(None, [*(inside or [output.path]), output.origins, output.metrics]):
            with flipped(file), pytest.raises(Failed, match="are not those"):
                record.LockChecks(params).checksum(output)


@pytest.mark.parametrize(
    ("file", "stale", "sound"),
    [
        ("inputs/notes/tool.py", ["raw/notes", "quality"], ["communication", "sft"]),
        ("inputs/exam.txt", ["raw/exam", "raw/clean", "shards/nanogpt"], ["raw/tales", "corpus"]),
        ("data/pretrained/gpt2/tokenizer_config.json", ["shards/llmc"], ["raw/tales"]),
        ("data/test_tokens.npz", ["train", "corpus"], ["test"]),
    ],
)
def test_a_changed_input_fails_all_that_is_made_from_it(released, file, stale, sound):
    with flipped(Path(file)):
        failed = failures("inputs")
    assert set(stale) <= failed.keys()
    assert not set(sound) & failed.keys()


def test_a_replaced_chat_template_fails(released, command):
    Path("data/tokenizer/chat_template.jinja").write_text("{{ messages }}")
    assert set(with_status("failed", "tokenizer", "sft")) == {("tokenizer", "checksum"), ("sft", "inputs")}
    assert command("verify", "sft")[0] == 1


def test_a_source_that_was_rebuilt_alone_fails_its_readers(blended):
    readers = {
        "chats": ("sft", "data/raw/chats"),
        "exam": ("raw/clean", "data/raw/exam"),
        "web": ("tokenizer", "data/raw/web"),
    }
    with Repo(".") as repo, repo.lock:
        for source in readers:
            file = Path(f"{source}.jsonl")
            file.write_text(file.read_text().replace(" the ", " one ", 1))
            build(f"ingest {source}")
            [stage] = repo.stage.collect(f"ingest@{source}")
            stage.save(run_cache=False)
            stage.dump(update_pipeline=False)
    failed = failures("inputs")
    for source, (reader, named) in readers.items():
        assert f"raw/{source}" not in failed
        assert f"{named} changed after it was built" in failed[reader]


def test_new_code_is_no_fault_of_the_data(released):
    Path("stages/sft.py").write_text("# changed")
    Path("requirements.txt").write_text("numpy")
    assert failures("inputs") == {}


def test_a_clone_that_pulled_one_artifact(released, command):
    shutil.rmtree("inputs")
    for path in Path("data").iterdir():
        if path.name != "sft":
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    assert {outcome("sft", check).status for check in ("checksum", "settings", "inputs")} == {"passed"}
    assert command("verify")[0] == 0
    change(Path(), {"sources.local.chats.max_documents": 5})
    assert "made from raw/chats" in with_status("failed")["sft", "inputs"]


def test_a_score_is_stale_like_data_but_is_not_enough_to_pass(released, command):
    change(Path(), {"probe.tiny.steps": 3})
    assert list(with_status("failed", "probe")) == [("probe/tiny", "settings")]
    change(Path(), {"probe.tiny.steps": 2})
    shutil.rmtree("data")
    assert command("verify")[0] == 1


def test_what_was_never_built_can_not_be_pulled(released):
    change(Path(), {"shards.new": {"source": "tales"}})
    assert "has not been built" in with_status("failed", "shards/new")["shards/new", "intact"]


def test_an_input_that_is_gone_is_not_called_unchanged(released):
    Path("inputs/table.csv").unlink()
    result = outcome("raw/table", "inputs")
    assert (result.status, "inputs/table.csv" in result.detail) == ("skipped", True)


def test_without_a_record_nothing_passes(released):
    Path("dvc.lock").unlink()
    assert {outcome("sft", check).status for check in ("checksum", "settings", "inputs")} == {"skipped"}
    Path("dvc.lock").write_text("<<<<<<< HEAD\nstages: [\n")
    assert "merge conflict" in outcome("sft", "settings").detail


def test_folders_are_hashed_as_dvc_hashes_them(tmp_path, monkeypatch):
    outside, root = tmp_path / "outside", tmp_path / "project"
    root.mkdir()
    monkeypatch.chdir(root)
    for folder in (outside, Path("inside")):
        for name in ("a.b", "a/b", "a-b", "Zoë 日本.txt", "B", ".hidden", "x.log", "__pycache__/c", ".git/d"):
            (folder / "sub" / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / "sub" / name).write_bytes(f"{name}\r\n".encode())
        (folder / "link").symlink_to(outside / "sub/B")
    Repo.init(no_scm=True).close()
    Path(".dvcignore").write_text("__pycache__\n*.log\n")
    with Repo(".") as repo:
        stage = repo.stage.add(name="read", cmd="read", deps=["inside", str(outside)])
        assert [dvc_hash(Path(dep.def_path)) for dep in stage.deps] == [
            dep.get_hash().value for dep in stage.deps
        ]
