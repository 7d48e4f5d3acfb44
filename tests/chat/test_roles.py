"""Chats keep their roles by default, in the tokenizer's own template, and mixes count them so."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from corpusmill import Project
from corpusmill.artifacts.token_files import open_stream
from corpusmill.chat.roles import chat_writer
from corpusmill.core.documents import Tally
from corpusmill.core.errors import CorpusmillError
from corpusmill.project.revisions import libraries_used
from corpusmill.settings.params import parse_params
from corpusmill.tokens.tokenizer import load_tokenizer
from stages import communication, ingest, mix, shards
from tests.chat.chats import build, chat, snapshot_of, stored
from tests.helpers import read_metrics, write_jsonl

END = "<|im_end|>"
# It writes no calls.
PUBLISHED = "{% for m in messages %}<|im_start|>{{ m.role | upper }}\n{{ m.content }}<|im_end|>{% endfor %}"
CALL = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "now", "arguments": {}}}]}
CALLING = {"messages": [{"role": "user", "content": "When?"}, CALL]}


@pytest.fixture
def published(tmp_path, ours):
    folder = Path(shutil.copytree(ours["chatml"], tmp_path / "published"))
    (folder / "chat_template.jinja").write_text(PUBLISHED)
    return folder


def written(folder, tokenizer, template, rows):
    snapshot, tokenizer, tally = snapshot_of(folder / "raw", rows), load_tokenizer(tokenizer), Tally()
    writer = chat_writer(template, tokenizer, [snapshot], "shards.x")
    return list(map(tokenizer.decode, writer.encode(snapshot.pieces[0].read(), tally)[1].to_lists())), tally


def project(settings, **sources):
    for name, rows in sources.items():
        write_jsonl(Path(f"{name}.jsonl"), rows)
    local = {name: {"path": f"{name}.jsonl"} for name in sources}
    settings = settings | {"sources": {"local": local, **settings.get("sources", {})}}
    Path("params.yaml").write_text(json.dumps(settings))
    for name in sources:
        ingest.main(name)


@pytest.mark.parametrize("template", ["auto", "chatml", "tokenizer"])
def test_documents_get_their_roles_and_plain_ones_stay_plain(tmp_path, ours, template):
    texts, _ = written(tmp_path, ours["chatml"], template, ["Prose", chat("Hi"), "More", chat("Hi", "Yo")])
    asked = f"<|im_start|>user\nHi{END}\n"
    assert texts == ["Prose", asked, "More", f"{asked}<|im_start|>assistant\nYo{END}\n"]


def test_a_source_without_chats_needs_no_writer(tmp_path, ours):
    snapshot = snapshot_of(tmp_path / "raw", ["Prose"])
    assert chat_writer("auto", load_tokenizer(ours["chatml"]), [snapshot], "shards.x") is None
    assert written(tmp_path, ours["chatml"], "tokenizer", ["Prose"])[0] == ["Prose"]


def test_a_chat_that_the_tokenizers_template_cannot_write_is_kept_in_plain_form(tmp_path, published):
    texts, tally = written(tmp_path, published, "auto", [chat("Hi", "Yo"), CALLING])
    assert texts[0] == f"<|im_start|>USER\nHi{END}<|im_start|>ASSISTANT\nYo{END}"
    assert texts[1].startswith('User: When?\nAssistant: <tool_call>\n{"name": "now"') and not tally.dropped
    named, tally = written(tmp_path, published, "tokenizer", [chat("Hi", "Yo"), CALLING])
    assert (named, tally.dropped) == (texts[:1], {"template_omits_call": 1})


def test_a_chat_set_takes_the_tokenizers_own_template_and_names_its_losses_once(tmp_path, published, capsys):
    metrics = build(tmp_path, published, [chat("Hi", "Yo"), CALLING])
    [(ids, _)] = stored(tmp_path)
    assert load_tokenizer(published).decode(ids).startswith("<|im_start|>USER\n")
    [warning] = [line for line in capsys.readouterr().err.splitlines() if "template" in line]
    assert metrics["template"] == "tokenizer" and "1 template_omits_call" in warning


def test_by_default_no_answer_is_cut_before_its_end(tmp_path, ours):
    rows = [chat("Hi", "Yo", "More", "word " * 99), chat("Hi", "word " * 99)]
    counts = build(tmp_path, ours["chatml"], rows, block_size=64)["sources"]["chats"]
    [(ids, _)] = stored(tmp_path)
    assert load_tokenizer(ours["chatml"]).decode(ids).endswith(f"Yo{END}\n")
    assert (counts["truncated"], counts["dropped"]) == (1, {"too_long": 1})


def test_shortened_chats_among_whole_ones_equal_chats_that_were_written_so(tmp_path, ours):
    short = [chat("Hi", "Yo"), chat("One", "Two", "Three", "Four"), chat("Why?", "So"), chat("Bye", "Now")]
    long = [turns + chat("More", "word " * 99) if row % 2 else turns for row, turns in enumerate(short)]
    for name, rows in {"short": short, "long": long}.items():
        build(tmp_path / name, ours["chatml"], rows, block_size=64)
    assert stored(tmp_path / "long") == stored(tmp_path / "short") and len(stored(tmp_path / "long")) == 4


def test_transformers_is_foreseen_only_for_a_published_template(tmp_path, ours, published):
    snapshot_of(tmp_path / "data/raw/chats", [chat("Hi", "Yo")])
    snapshot_of(tmp_path / "data/raw/prose", ["Prose"])

    def needs(**section):
        local = {name: {"path": name} for name in ("chats", "prose")}
        entry = parse_params(json.dumps({"sources": {"local": local}, **section})).entries()[-1]
        return "transformers" in libraries_used(entry, entry.settings.STAGES[0], tmp_path)

    for path, is_needed in {ours["chatml"]: False, published: True, "data/pretrained/new": True}.items():
        assert needs(sft={"sources": {"chats": 1}, "tokenizer": str(path)}) == is_needed
    for source in ("chats", "prose"):
        assert needs(shards={"x": {"source": source, "tokenizer": str(published)}}) == (source == "chats")


@pytest.mark.parametrize("template", ["auto", "plain", None])
def test_a_mix_has_its_shares_and_its_budget_in_its_shards(tmp_path, monkeypatch, ours, template):
    monkeypatch.chdir(tmp_path)
    tokenizer = str(ours["chatml"])
    blend = {"sources": {"chats": 1, "web": 1}, "tokenizer": tokenizer, "tokens": 4000}
    out = {"source": "blend", "tokenizer": tokenizer, "template": template}
    project(
        {"sources": {"mixed": {"blend": blend}}, "shards": {"out": out}},
        chats=[chat(f"Is {n} even?", "Perhaps") for n in range(400)],
        web=[{"text": f"Page {n} of the web."} for n in range(400)],
    )
    mix.main("blend")
    shards.main("out")
    ids, loaded = np.fromfile("data/shards/out/train.bin", "<u2"), load_tokenizer(tokenizer)
    documents = np.split(ids, np.flatnonzero(ids == loaded.eos_id)[:-1] + 1)
    chats = [each for each in documents if "even" in loaded.decode(each)]
    assert loaded.decode(chats[0]).startswith(
        {"auto": "<|im_start|>", "plain": "User: ", None: "Is"}[template]
    )
    assert 4000 <= len(ids) == read_metrics("mix_blend")["tokens"] < 4050
    assert sum(map(len, chats)) / len(ids) == pytest.approx(0.5, abs=0.01)
    checks = Project().verify("blend", "shards/out")
    assert checks and {each.status for each in checks.checks if each.check == "shares"} == {"passed"}


def test_a_stream_keeps_short_chats_with_their_roles_and_refuses_to_lose_a_source(
    tmp_path, monkeypatch, ours
):
    monkeypatch.chdir(tmp_path)
    stream = {"sources": {"chats": 1, "web": 1}, "tokenizer": str(ours["chatml"])}
    sources = {
        "chats": [{"messages": chat("Hi", "Yo"), "text": "Own text"}, chat("Hi", "Yo")],
        "web": [{"text": "a" * 50}],
    }
    project({"communication": stream}, **sources)
    communication.main()
    text = load_tokenizer(ours["chatml"]).decode(open_stream(Path("data/communication_corpus.pt"))[:])
    assert text.split("<|eos|>")[:2] == ["Own text", "User: Hi\nAssistant: Yo"]
    project({"communication": stream | {"min_chars": 40}}, **sources)
    with pytest.raises(CorpusmillError, match="min_chars leaves nothing of chats"):
        communication.main()
