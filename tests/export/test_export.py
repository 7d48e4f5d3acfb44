"""`corpusmill export`, read back by `datasets` and by the Hub's own reader of cards."""

import json
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from huggingface_hub import DatasetCard
from ruamel.yaml import YAML

from corpusmill.core.errors import CorpusmillError
from corpusmill.core.files import read_json, write_bytes
from corpusmill.export import run
from corpusmill.export.run import export
from corpusmill.project.record import dvc_hash
from corpusmill.settings.params import Params, load_params, parse_params
from tests.helpers import folder_bytes, run_stages, write_jsonl

OUT = Path("out")


@pytest.fixture(autouse=True)
def empty_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def build(rows, *stages, settings=None, **sections):
    """Ingest each name's rows, then run the other stages."""
    local = {
        name: {"path": str(write_jsonl(Path(f"{name}.jsonl").absolute(), each))}
        | (settings or {}).get(name, {})
        for name, each in rows.items()
    }
    sources = {"local": local} | sections.pop("sources", {})
    Path("params.yaml").write_text(json.dumps({"sources": sources} | sections))
    run_stages(Path(), *(f"ingest {name}" for name in rows), *(stage.replace("@", " ") for stage in stages))


def opens_in_datasets_4_4(kind):
    """That version knows no extension type, such as Arrow's JSON."""
    if pa.types.is_list(kind):
        return opens_in_datasets_4_4(kind.value_type)
    if pa.types.is_struct(kind):
        return all(opens_in_datasets_4_4(field.type) for field in kind)
    return kind in (pa.string(), pa.bool_(), pa.int32(), pa.int64(), pa.float64())


def exported(name, **flags):
    counts = export(load_params(), name, OUT, **flags)
    for path in OUT.glob("data/*"):
        schema = pq.read_schema(path)
        assert all(map(opens_in_datasets_4_4, schema.types)) and not schema.metadata
    assert "dataset_info" not in DatasetCard.load(OUT / "README.md").data.to_dict()
    loaded = datasets.load_dataset(str(OUT), cache_dir="cache")
    assert loaded.num_rows == counts
    return {split: list(rows) for split, rows in loaded.items()}


def chat(number):
    return [{"role": "user", "content": f"What is {number}?"}, {"role": "assistant", "content": "A number."}]


def test_load_dataset_never_gives_an_earlier_export_from_its_cache():
    for text in ("one", "two"):
        build({"web": [{"text": text}]})
        assert [row["text"] for row in exported("web")["train"]] == [text]


def test_a_source_keeps_its_columns_chats_and_origins_across_pieces_and_files(
    small_pieces, monkeypatch, prose
):
    monkeypatch.setattr(run, "_FILE_BYTES", 30_000)
    rows = [{"text": text, "score": 1, "tag": "a", "file": "theirs"} for text in prose[:40]]
    rows += [{"text": text, "score": 0.5, "tag": [1]} for text in prose[40:80]] + [{"messages": chat(1)}]
    build({"web": rows}, settings={"web": {"columns": ["score", "tag", "file"]}})
    (train,) = exported("web").values()
    assert len(list(OUT.glob("data/train-0000?-of-0000?.parquet"))) > 2
    assert [row["tag"] and json.loads(row["tag"]) for row in train] == [row.get("tag") for row in rows]
    for name in ("score", "file", "messages"):
        assert [row[name] for row in train] == [row.get(name) for row in rows]
    assert [row["text"] for row in train[:80]] == prose[:80]
    assert [(row["origin_file"], row["line"]) for row in train] == [("web.jsonl", n) for n in range(1, 82)]


def test_a_mix_has_its_held_out_documents_for_validation_and_a_card_that_rebuilds_it(prose):
    rows = {"no": [{"text": text} for text in prose[:30]], "code": [{"text": text} for text in prose[30:50]]}
    mixed = {"mixed": {"blend": {"sources": {"no": 2, "code": 1}}}}
    build(rows, "held_out", "mix@blend", sources=mixed, held_out={"no": 2, "code": 1})
    splits = exported("blend")
    texts = {
        name: pq.read_table(f"data/held_out/{name}/part-000000.parquet")["text"].to_pylist() for name in rows
    }
    held = [(name, text) for name in rows for text in texts[name]]
    assert len(held) == 3
    assert sorted((row["source"], row["text"]) for row in splits["validation"]) == sorted(held)
    assert all(row["text"] == rows[row["source"]][row["line"] - 1]["text"] for row in splits["train"])
    card = DatasetCard.load(OUT / "README.md")
    assert str(Path.cwd()) not in card.content
    assert f"| train | {len(splits['train'])} |" in card.text
    assert "| `sources.local.no` | `no.jsonl` |  | 30 | 30 |  |" in card.text
    settings = card.text.split("```")[1].removeprefix("yaml")
    assert parse_params(settings).sources.mixed == load_params().sources.mixed
    assert YAML().load(settings)["held_out"] == {"no": 2, "code": 1}
    assert {split: [row["text"] for row in rows] for split, rows in exported("no").items()} == {
        "train": [text for text in prose[:30] if text not in texts["no"]],
        "validation": texts["no"],
    }
    assert DatasetCard.load(OUT / "README.md").data["pretty_name"] == "no"


def test_chat_sets_give_their_trainers_columns_and_no_empty_split():
    pairs = [{"prompt": f"Say {n}.", "chosen": str(n), "rejected": "No."} for n in range(3)]
    rows = {"chats": [{"messages": chat(number)} for number in range(10)], "pairs": pairs}
    sections = {
        "tokenizer": {"source": "chats", "vocab_size": "auto"},
        "sft": {"sources": {"chats": 1}, "validation_fraction": 0.2},
        "chat_sets": {"pairs": {"kind": "dpo", "sources": {"pairs": 1}, "validation_fraction": 0}},
    }
    build(rows, "tokenizer", "sft", "chat_sets@pairs", **sections)
    splits = exported("sft")
    assert [len(splits[split]) for split in ("train", "validation")] == [8, 2]
    assert list(splits["train"][0]) == ["input_ids", "labels"]
    assert list(exported("sft", packed=True)["train"][0]) == ["input_ids", "labels", "seq_lengths"]
    chats = [row["messages"] for rows in exported("sft", messages=True).values() for row in rows]
    assert sorted(chats, key=str) == [chat(number) for number in range(10)]
    with pytest.raises(CorpusmillError, match="could be data/raw/pairs or data/chat_sets/pairs"):
        exported("pairs")
    (train,) = exported("chat_sets/pairs").values()
    assert sorted(row["chosen"][0]["content"] for row in train) == ["0", "1", "2"]
    assert "DPOTrainer" in (OUT / "README.md").read_text()


@pytest.mark.parametrize("kind", ["sft", "dpo", "kto"])
@pytest.mark.parametrize("has_calls", [False, True])
def test_chats_are_structs_if_all_have_one_shape_and_else_json(kind, has_calls):
    asked, answer = chat(1)
    if has_calls:
        call = {"type": "function", "function": {"name": "add", "arguments": {"a": [1, "b"]}}}
        answer = {"role": "assistant", "tool_calls": [call]}
    args = {"enable_thinking": False}
    row = {"prompt": [asked], "chosen": [answer], "rejected": "No.", "chat_template_kwargs": args}
    other = {"prompt": "Hi", "chosen": "Yo", "rejected": "No."}
    rows = [row | {"tools": [{"name": "add"}]}, other] if has_calls else [row]
    sections = {
        "tokenizer": {"source": "rows", "vocab_size": "auto"},
        "chat_sets": {"mine": {"kind": kind, "sources": {"rows": 1}, "validation_fraction": 0}},
    }
    build({"rows": rows}, "tokenizer", "chat_sets@mine", **sections)
    (train,) = exported("mine", messages=kind == "sft").values()
    decode = json.loads if has_calls else dict
    column = {"sft": "messages", "dpo": "chosen", "kto": "completion"}[kind]
    assert (answer, args) in [(decode(one[column][-1]), decode(one["chat_template_kwargs"])) for one in train]
    assert (f'cast_column("{column}", List(Json()))' in (OUT / "README.md").read_text()) == has_calls


@pytest.mark.parametrize(
    "other",
    [
        "notes.txt",
        "README.md",
        "data/mine.parquet",
        *(f"data/{split}-00000-of-00001.parquet" for split in ("test", "validation", "train")),
    ],
)
def test_it_replaces_an_earlier_export_and_nothing_else(other):
    build({"web": [{"text": "one"}]})
    export(load_params(), "web", OUT)
    (OUT / ".gitattributes").write_text("kept")
    before = folder_bytes(OUT)
    export(load_params(), "data/raw/web", OUT)
    assert folder_bytes(OUT) == before
    (OUT / other).write_bytes(b"license: mit\n" + before.get(other, b""))
    before = folder_bytes(OUT)
    with pytest.raises(CorpusmillError, match="is not as an earlier export left it"):
        export(load_params(), "web", OUT)
    assert folder_bytes(OUT) == before


@pytest.mark.parametrize(
    "other", ["test-00000-of-00001", "validation-00000-of-00001", "train-00001-of-00002"]
)
def test_an_export_whose_card_lists_no_files_is_judged_by_its_rows(other):
    build({"web": [{"text": "one"}]})

    def export_as_before():
        export(load_params(), "web", OUT)
        card = (OUT / "README.md").read_bytes().partition(b"\n<!-- file")[0]
        (OUT / "README.md").write_bytes(run._sealed(card))

    export_as_before()
    export_as_before()
    (OUT / f"data/{other}.parquet").write_bytes((OUT / "data/train-00000-of-00001.parquet").read_bytes())
    with pytest.raises(CorpusmillError, match=f"{other}.parquet is not as an earlier export left it"):
        export(load_params(), "web", OUT)


def test_data_that_other_settings_built_is_refused():
    build({"web": [{"text": "one"}]})
    ran = {"cmd": "", "params": {"params.yaml": {"sources.local.web": {"path": "older.jsonl"}}}}
    Path("dvc.lock").write_text(json.dumps({"stages": {"ingest@web": ran}}))
    with pytest.raises(CorpusmillError, match=r"data/raw/web is stale.* sources.local.web.path is"):
        export(load_params(), "web", OUT)
    assert not OUT.exists()


def lock_as_built():
    """Record each stage as DVC would after a build."""

    def hashed(paths):
        return [{"path": str(path), "md5": dvc_hash(Path(path))} for path in paths if Path(path).exists()]

    stages = {}
    for output in load_params().outputs():
        for stage in output.entry.settings.STAGES:
            deps = [f"stages/{stage.name}.py", *(each.path for each in output.entry.inputs(stage))]
            stages[output.entry.address(stage)] = {
                "cmd": "",
                "deps": hashed(deps),
                "params": {"revisions.yaml": {stage.name: 1}},
                "outs": hashed(out.format(name=output.entry.name) for out in stage.outs),
            }
    Path("dvc.lock").write_text(json.dumps({"stages": stages}))


@pytest.mark.parametrize(
    ("file", "text", "named"),
    [
        ("step.py", "# Mended.", "step.py changed"),
        ("stages/custom.py", "# Mended.", "stages/custom.py changed"),
        ("web.jsonl", '{"text": "two"}', "web.jsonl changed"),
        ("data/raw/mine/part-000000.parquet", "", "bytes of data/raw/mine"),
        ("revisions.yaml", "ingest: 2", "upgrade has changed the stage ingest"),
        ("dvc.lock", "stages: {check: {cmd: check}}", "no record of ingest@web"),
    ],
)
def test_whatever_changed_after_the_build_is_refused(file, text, named):
    Path("step.py").write_text("def process(document):\n    return document.text\n")
    write_bytes(Path("stages/custom.py"), b"# As built.")
    custom = {"custom": {"mine": {"source": "web", "script": "step.py"}}}
    build({"web": [{"text": "one"}]}, "custom@mine", sources=custom)
    lock_as_built()
    assert export(load_params(), "mine", OUT) == {"train": 1}
    Path(file).write_text(text)
    with pytest.raises(CorpusmillError, match=named):
        export(load_params(), "mine", OUT)


def test_data_from_before_held_out_or_from_older_examples_is_refused(prose):
    rows = {
        "web": [{"text": text} for text in prose[:10]],
        "wiki": [{"text": f"x = f({n}) + y"} for n in range(10)],
    }
    selected = {"selected": {"best": {"source": "web", "like": "wiki", "keep": 0.5}}}
    build(rows, "score@best", "selected@best", sources=selected)
    lock_as_built()
    with pytest.raises(CorpusmillError, match="held_out was added"):
        export(Params.model_validate(read_json(Path("params.yaml")) | {"held_out": {"web": 1}}), "best", OUT)
    lock = read_json(Path("dvc.lock"))
    lock["stages"]["ingest@wiki"]["outs"][0]["md5"] = "newer"
    Path("dvc.lock").write_text(json.dumps(lock))
    with pytest.raises(CorpusmillError, match="data/raw/wiki changed after"):
        export(load_params(), "best", OUT)


def test_the_card_takes_no_benchmark_for_an_origin_and_has_all_that_is_held_out(prose):
    rows = {name: [{"text": prose[number]}] for number, name in enumerate(["web", "quiz", "exam"])}
    curated = {"curated": {"clean": {"source": "web", "decontaminate": "quiz"}}}
    build(rows, "held_out", "curate@clean", sources=curated, held_out={"exam": None})
    export(load_params(), "clean", OUT)
    card = (OUT / "README.md").read_text()
    assert "| `sources.curated.clean` | `web` |" in card
    assert parse_params(card.split("```")[1].removeprefix("yaml")).held_out == {"exam": None}


def test_the_card_has_the_commit_of_a_classifier(prose):
    rows = {
        "web": [{"text": text} for text in prose[:10]],
        "wiki": [{"text": f"x = f({n}) + y"} for n in range(10)],
    }
    selected = {"selected": {"best": {"source": "web", "like": "wiki", "keep": 0.5}}}
    build(rows, "score@best", "selected@best", sources=selected)
    path = Path("metrics/selected_best_info.json")
    metrics = json.loads(path.read_text())
    path.write_text(
        json.dumps(metrics | {"scorer": metrics["scorer"] | {"model": "org/edu", "commit": "ab"}})
    )
    export(load_params(), "best", OUT)
    assert "`sources.selected.best` was scored by `org/edu` at `ab`." in (OUT / "README.md").read_text()


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [("wed", {}, "Did you mean web"), ("web", {"packed": True}, "--packed is for `sft` and chat sets")],
)
def test_a_wrong_name_or_flag_is_a_clear_error(name, flags, message):
    build({"web": [{"text": "one"}]})
    with pytest.raises(CorpusmillError, match=message):
        export(load_params(), name, OUT, **flags)


def test_the_card_shows_no_text_of_a_scripts_options():
    Path("step.py").write_text("def process(document, **_):\n    return document.text\n")
    options = {"key": "/home/ann/list.txt", "login": {"password": "hunter2"}, "names": ["Ann"], "limit": 3}
    custom = {"custom": {"mine": {"source": "web", "script": "step.py", "options": options}}}
    build({"web": [{"text": "one"}]}, "custom@mine", sources=custom)
    export(load_params(), "mine", OUT)
    card = (OUT / "README.md").read_text()
    assert "limit: 3" in card and "login:" in card
    assert not any(word in card for word in ("list.txt", "hunter2", "Ann"))


def test_messages_with_answers_that_are_no_targets_need_a_trainer_that_reads_weights():
    sft = {"sources": {"chats": 1}, "validation_fraction": 0, "loss": "last_turn"}
    rows, tokenizer = {"chats": [{"messages": chat(1) + chat(2)}]}, {"source": "chats", "vocab_size": "auto"}
    build(rows, "tokenizer", "sft", tokenizer=tokenizer, sft=sft)
    with pytest.raises(CorpusmillError, match=r"sft has 1 answers that are no targets.* --weights"):
        export(load_params(), "sft", OUT, messages=True)
    [row] = exported("sft", messages=True, weights=True)["train"]
    assert [message["weight"] for message in row["messages"]] == [None, 0, None, None]


@pytest.mark.parametrize("template", ["chatml", "tags", "tokenizer"])
def test_a_chat_set_carries_a_tokenizer_that_gives_its_ids_also_from_a_checkpoint(template):
    from transformers import AutoTokenizer, LlamaConfig

    markers = ["<|eos|>", "<|unk|>", "<|im_start|>", "<|im_end|>", "<|user|>", "<|assistant|>", "<|end|>"]
    trained = {"source": "chats", "vocab_size": "auto", "special_tokens": markers}
    sft = {"sources": {"chats": 1}, "validation_fraction": 0, "template": template}
    build({"chats": [{"messages": chat(1234)}]}, "tokenizer", tokenizer=trained, sft=sft)
    # This class ignores how tokenizer.json splits text.
    config = Path("data/tokenizer/tokenizer_config.json")
    config.write_text(json.dumps(read_json(config) | {"tokenizer_class": "LlamaTokenizer"}))
    run_stages(Path(), "sft")
    [row] = exported("sft")["train"]
    AutoTokenizer.from_pretrained(OUT / "tokenizer").save_pretrained("checkpoint")
    LlamaConfig().save_pretrained("checkpoint")
    ids = AutoTokenizer.from_pretrained("checkpoint").apply_chat_template(chat(1234), return_dict=False)
    assert ids[: len(row["input_ids"])] == row["input_ids"] and len(ids) <= len(row["input_ids"]) + 1

    exported("chats")
    assert not (OUT / "tokenizer").exists()


@pytest.mark.parametrize("path", ["data/shards/one", "data/communication_corpus.pt", "data/sft"])
def test_the_loaders_refuse_ids_whose_tokenizer_has_changed(path, tmp_path_factory):
    from corpusmill.loaders import PackedSFTDataset, TokenDataset

    def load(place):
        return PackedSFTDataset(place) if "sft" in path else TokenDataset(place, 2)

    sections = {
        "tokenizer": {"source": "chats", "vocab_size": "auto"},
        "shards": {"one": {"source": "chats"}},
        "communication": {"sources": {"chats": 1}, "min_chars": 0},
        "sft": {"sources": {"chats": 1}, "validation_fraction": 0},
    }
    build({"chats": [{"messages": chat(1)}]}, "tokenizer", "shards@one", "communication", "sft", **sections)
    link = tmp_path_factory.mktemp("trainer") / Path(path).name
    link.symlink_to(Path(path).absolute())
    assert len(load(path)) == len(load(link)) > 0
    build({"chats": [{"messages": chat(222)}]}, "tokenizer", **sections)
    for place in (path, link):
        with pytest.raises(CorpusmillError, match=r"tokenizer\.json has changed since"):
            load(place)
    Path("data/tokenizer/tokenizer.json").unlink()
    assert len(load(path)) > 0


def test_a_source_leaves_out_the_validation_text_of_any_set(prose):
    shards = {"one": {"source": "web", "validation_tokens": 100}}
    sections = {"tokenizer": {"source": "web", "vocab_size": 300}, "shards": shards}
    build({"web": [{"text": text} for text in prose[:30]]}, "set_aside", **sections)
    scored = set(pq.read_table("data/set_aside/shards.one/web/part-000000.parquet")["text"].to_pylist())
    assert scored and {row["text"] for row in exported("web")["train"]} == set(prose[:30]) - scored
