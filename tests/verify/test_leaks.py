"""`verify` finds scored text in training data in any form, and blames no document that the rule allows."""

import json
from pathlib import Path

import pytest

from tests.helpers import write_jsonl
from tests.verify.blended import NOTHING_HELD_OUT
from tests.verify.damage_blended import held_out_text
from tests.verify.small import build, change, outcome, with_status


def test_a_builder_that_ignores_held_out_is_caught(blended):
    """The sources have copies: exact, edited, inside a longer page, and as a rejected answer."""
    change(Path(), {**NOTHING_HELD_OUT, "communication.sources": {"books": 1}})
    build("communication", "sft", "chat_sets preferred")
    change(Path(), {"held_out": {"web": 5, "chats": 4}})
    assert outcome("communication", "held_out").detail.startswith("3 training documents")
    assert outcome("sft", "held_out").detail.startswith("4 training examples")
    assert outcome("chat_sets/preferred", "held_out").detail.startswith("1 training examples")


@pytest.mark.parametrize("tokenizer", ["data/vocab_bundle", "data/tokenizer"])
def test_a_cut_or_folded_form_of_an_allowed_document_is_no_leak(blended, prose, tokenizer):
    """A fifth of the page quotes a third of a held-out document. Cut or folded, it is little but that."""
    page = held_out_text()[:200] + " " + "это совсем другой текст " * 40
    write_jsonl(Path("books.jsonl"), [{"text": page}, {"text": prose[300]}])
    cut = {"max_chars": 200} if tokenizer == "data/tokenizer" else {}
    settings = {"sources": {"books": 1}, "tokenizer": tokenizer, **cut}
    change(Path(), {**NOTHING_HELD_OUT, "communication": settings, "quality.tokenizer": tokenizer})
    build("ingest books", "communication")
    change(Path(), {"held_out": {"web": 5, "chats": 4}})
    assert outcome("communication", "held_out").status == "passed"
    Path("data/origins/communication_corpus.parquet").unlink()
    assert outcome("communication", "held_out").status == "failed"


def test_a_copy_is_found_in_the_tokens_of_a_folding_tokenizer(blended):
    change(
        Path(), {**NOTHING_HELD_OUT, "shards.nanogpt": {"source": "web", "tokenizer": "data/vocab_bundle"}}
    )
    build("shards nanogpt")
    change(Path(), {"held_out": {"web": 5}})
    assert outcome("shards/nanogpt", "held_out").detail.startswith("5 training documents")


def test_shards_with_roles_pass(blended):
    for name in ("llmc", "megatron"):
        change(Path(), {f"shards.{name}.template": "chatml"})
        build(f"shards {name}")
    Path("dvc.lock").unlink()
    assert with_status("failed", "shards/llmc", "shards/megatron") == {}


def test_without_the_held_out_documents_the_check_is_skipped(blended):
    Path("data/held_out").rename("elsewhere")
    assert "dvc pull data/held_out" in outcome("corpus", "held_out").detail


def test_one_sets_validation_text_in_anothers_train_part_is_a_warning(small, command):
    change(small, {"shards.llmc.validation_tokens": 0, "shards.llmc.tokenizer": "data/pretrained/gpt2"})
    build("shards llmc")
    count = json.loads(Path("data/shards/nanogpt/shards.json").read_text())["splits"]["val"]["documents"]
    status, output, _ = command("verify", "shards/llmc")
    [line] = (line for line in output.splitlines() if line.startswith("WARNING"))
    assert f"{count} of {count} validation documents of shards/nanogpt" in line
    assert status == 0
    assert outcome("shards/nanogpt", "other_sets").status == "passed"
