"""`verify` finds scored text in training data in any form, and blames no document that the rule allows."""

import json
import shutil
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

from corpusmill.core.snapshots import open_snapshot
from corpusmill.matching.held_out import HeldOut, Screen
from corpusmill.matching.ngrams import words_of
from corpusmill.verify.scored import Search
from tests.helpers import read_metrics, write_jsonl
from tests.verify.damage_blended import held_out_text
from tests.verify.small import build, change, edit_json, outcome, with_status


@contextmanager
def nothing_scored():
    """Let the stages in this block run as if the project were scored on nothing."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(HeldOut, "screen_for", lambda *_: Screen())
        patch.setattr(HeldOut, "screen", Screen())
        yield


def test_a_builder_that_ignores_held_out_is_caught(blended):
    """The sources have copies: exact, edited, inside a longer page, and as a rejected answer."""
    change(Path(), {"communication.sources": {"books": 1}})
    with nothing_scored():
        build("communication", "sft", "chat_sets preferred")
    lines = open_snapshot(Path("data/set_aside/test/books")).pieces[0].read()["line"].to_pylist()
    assert outcome("communication", "held_out").detail.startswith(
        f"{len({11, 12, 13, *lines})} training documents"
    )
    assert outcome("sft", "held_out").detail.startswith("4 training examples")
    assert outcome("chat_sets/preferred", "held_out").detail.startswith("1 training examples")


@pytest.mark.parametrize("tokenizer", ["data/vocab_bundle", "data/tokenizer"])
def test_a_cut_or_folded_form_of_an_allowed_document_is_no_leak(blended, prose, tokenizer):
    """A fifth of the page quotes a third of a held-out document. Cut or folded, it is little but that."""
    page = held_out_text()[:200] + " " + "это совсем другой текст " * 40
    write_jsonl(Path("exam.jsonl"), [{"text": page}, {"text": prose[300]}])
    cut = {"max_chars": 200} if tokenizer == "data/tokenizer" else {}
    settings = {"sources": {"exam": 1}, "tokenizer": tokenizer, **cut}
    change(Path(), {"communication": settings, "quality.tokenizer": tokenizer})
    with nothing_scored():
        build("ingest exam", "communication")
    assert outcome("communication", "held_out").status == "passed"
    Path("data/origins/communication_corpus.parquet").unlink()
    assert outcome("communication", "held_out").status == "failed"


def test_a_copy_is_found_in_the_tokens_of_a_folding_tokenizer(blended):
    change(Path(), {"shards.nanogpt": {"source": "web", "tokenizer": "data/vocab_bundle"}})
    with nothing_scored():
        build("shards nanogpt")
    Path("data/origins/shards/nanogpt.parquet").unlink()
    assert outcome("shards/nanogpt", "held_out").detail.startswith("5 training documents")


def test_a_rewritten_document_is_found_by_its_origin(blended):
    Path("upper.py").write_text("def process(document):\n    return document.text[::-1]\n")
    change(Path(), {"sources.custom.upper.source": "web", "communication.sources": {"upper": 1}})
    change(Path(), {"sources.selected.best": {"source": "upper", "like": "pages", "keep": 1}})
    with nothing_scored():
        build("custom upper", "communication", "score best", "selected best")
    assert outcome("communication", "held_out").detail.startswith("5 training documents")
    assert outcome("raw/best", "held_out").detail.startswith("5 documents")


@pytest.fixture
def tiny(workspace):
    """A function that writes sources of rows and builds them, for a stream of the source `web`."""

    def write(sources, **sections):
        for name, rows in sources.items():
            write_jsonl(
                Path(f"{name}.jsonl"), [{"text": row} if isinstance(row, str) else row for row in rows]
            )
        local = {name: {"path": f"{name}.jsonl"} for name in sources}
        stream = {"sources": {"web": 1}, "tokenizer": str(Path("data/pretrained/gpt2").absolute())}
        settings = {"sources": {"local": local}, "communication": stream, **sections}
        Path("params.yaml").write_text(json.dumps(settings))
        build(*(f"ingest {name}" for name in sources))

    return write


def test_a_benchmarks_questions_and_answers_are_each_sought(tiny, prose):
    exam = [{"question": "Which of the seven seas has the most salt?", "answer": prose[0][:400]}]
    pages = [f"{prose[1]} {exam[0]['question']}", f"{prose[0][100:220]} {prose[2]}", prose[3]]
    tiny({"web": pages, "exam": exam}, held_out={"exam": None})
    with nothing_scored():
        build("held_out", "communication")
    assert outcome("communication", "held_out").detail.startswith("2 training documents")


def test_a_reference_is_the_field_that_is_named(tiny, prose):
    exam, clean = [{"question": prose[0][:200], "answer": prose[1][:200]}], {"source": "web"}
    tiny({"web": prose[:3], "exam": exam})
    change(Path(), {"sources.local.exam.text_field": "question"})
    change(Path(), {"sources.curated": {"clean": clean | {"decontaminate": "exam"}}})
    build("ingest exam", "curate clean")
    assert len(open_snapshot(Path("data/raw/clean"))) == 2
    assert outcome("raw/clean", "references").status == "passed"


def test_boilerplate_is_no_leak_and_a_wrong_list_of_it_hides_none(tiny, prose):
    pages = [f"{prose[0]}\n{text[:300]}" for text in prose[1:21]]
    tiny({"web": pages}, held_out={"web": 2})
    build("held_out", "communication")
    assert read_metrics("communication")["documents"] == 18
    assert outcome("communication", "held_out").status == "passed"
    Path("data/raw").rename("elsewhere")
    assert "dvc pull data/raw/web" in outcome("communication", "held_out").detail
    Path("elsewhere").rename("data/raw")

    held = open_snapshot(Path("data/held_out/web")).sample()
    copies = [f"{prose[30]} {held[0]} {prose[31]}", f"{held[1][:-20]} and so on"]
    tiny({"web": [*pages, *copies]}, held_out={"web": 2})
    [path] = Path("data/held_out/web").glob("*boilerplate.npy")
    np.save(path, np.sort(words_of(held).shingles(13).hashes))
    with nothing_scored():
        build("communication")
    assert outcome("communication", "held_out").detail.startswith("4 training documents")


def test_boilerplate_is_counted_in_as_much_of_the_source_as_it_takes(tiny, prose, monkeypatch):
    """Each piece has one page, so the licence shows only after six rounds. A copy is sought in them all."""
    monkeypatch.setattr("corpusmill.core.snapshots.PIECE_BYTES", 100)
    monkeypatch.setattr("corpusmill.verify.scored._PIECES_A_ROUND", 1)
    counted, counts = [], Search._counts
    monkeypatch.setattr(Search, "_counts", lambda self, some: counted.extend(some) or counts(self, some))

    def pieces_counted():
        return len({piece.path for piece in counted if "raw" in piece.path.parts})

    pages = [f"{prose[0]}\n{text[:300]}" for text in prose[1:21]]
    tiny({"web": pages}, held_out={"web": 2})
    build("held_out", "communication")
    assert outcome("communication", "held_out").status == "passed"
    assert pieces_counted() == 6

    held = open_snapshot(Path("data/held_out/web")).sample()
    tiny({"web": [*pages, f"{held[0][:-20]} and so on"]}, held_out={"web": 2})
    with nothing_scored():
        build("communication")
    assert outcome("communication", "held_out").detail.startswith("3 training documents")
    assert pieces_counted() == 21


def test_shards_with_roles_pass(blended):
    for name in ("llmc", "megatron"):
        change(Path(), {f"shards.{name}.template": "chatml"})
        build(f"shards {name}")
    Path("dvc.lock").unlink()
    assert with_status("failed", "shards/llmc", "shards/megatron") == {}


def test_without_the_held_out_documents_the_check_is_skipped(blended):
    Path("data/held_out").rename("elsewhere")
    assert "dvc pull data/held_out" in outcome("corpus", "held_out").detail


def test_one_sets_validation_text_in_anothers_train_part_fails_unless_it_is_old(small, command):
    change(small, {"shards.llmc.validation_tokens": 0, "shards.llmc.tokenizer": "data/pretrained/gpt2"})
    with nothing_scored():
        build("shards llmc")
    assert outcome("shards/llmc", "held_out").status == "failed"
    shutil.rmtree("data/set_aside")
    assert "dvc pull data/set_aside" in outcome("shards/llmc", "held_out").detail
    Path("set_aside.json").unlink()  # An earlier release has neither.
    count = json.loads(Path("data/shards/nanogpt/shards.json").read_text())["splits"]["val"]["documents"]
    status, output, _ = command("verify", "shards/llmc")
    [line] = (line for line in output.splitlines() if line.startswith("WARNING"))
    assert f"{count} of {count} validation documents of shards/nanogpt" in line and "upgrade" in line
    assert status == 0
    assert outcome("shards/nanogpt", "other_sets").status == "passed"


def test_a_prompt_of_one_chat_sets_validation_in_another_fails(small):
    chats = [json.loads(line) for line in Path("chats.jsonl").read_text().splitlines()]
    for chat in chats:
        chat["messages"][-1]["content"] = "Ask someone else."
    write_jsonl(Path("others.jsonl"), chats)
    second = {"sources": {"others": 1}, "validation_fraction": 0.0}
    change(small, {"sources.local.others": {"path": "others.jsonl"}, "chat_sets": {"second": second}})
    build("ingest others", "chat_sets second")
    assert outcome("chat_sets/second", "other_sets").status == "passed"
    edit_json(Path("data/set_aside/_set_aside.json"), lambda about: about["snapshots"].remove("sft/chats"))
    build("chat_sets second")
    assert (
        "validation prompts of sft"
        in with_status("failed", "chat_sets/second")["chat_sets/second", "other_sets"]
    )


def test_a_benchmark_as_validation_text_fails(blended):
    edit_json(Path("data/held_out/web/_snapshot.json"), lambda manifest: manifest.update(role="benchmark"))
    assert "a benchmark's" in outcome("shards/nanogpt", "scored").detail


def test_validation_text_of_another_lineage_fails(blended):
    change(Path(), {"shards.nanogpt.source": "clean"})
    assert "from its own sources" in outcome("shards/nanogpt", "scored").detail
