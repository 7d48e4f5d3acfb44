import json
import re
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from corpusmill.core.documents import (
    Tally,
    chat_values,
    column_values,
    documents,
    join_documents,
    with_chat,
    with_column,
)
from corpusmill.core.errors import CorpusmillError
from corpusmill.core.snapshots import open_snapshot, write_snapshot
from corpusmill.curate.drops import read_dropped
from corpusmill.mix import count
from corpusmill.mix.plan import plan_mix
from corpusmill.settings.mixed import MixedSource
from stages import held_out, mix, shards
from tests.helpers import folder_bytes, make_snapshot, read_metrics, reference_encoder, stored_texts

BLEND = Path("data/raw/blend")
GPT2 = "data/pretrained/gpt2"


@pytest.fixture
def build(workspace, small_pieces, monkeypatch):
    monkeypatch.setattr("corpusmill.mix.count._BUCKETS_BYTES", 1)
    monkeypatch.setattr("corpusmill.mix.count._LEAST_BUCKET_BYTES", 20_000)
    monkeypatch.setattr("corpusmill.mix.spool._BUFFER_BYTES", 30_000)
    monkeypatch.setattr("corpusmill.mix.write.PIECE_BYTES", 15_000)

    def build(settings, sources=None, held=None):
        """The rows of the mix. `sources` maps names to texts, and is written first."""
        for name, texts in (sources or {}).items():
            make_snapshot(Path("data/raw", name), texts)
        local = {path.name: {"path": "x"} for path in Path("data/raw").glob("[!.]*") if path != BLEND}
        params = {"sources": {"local": local, "mixed": {"blend": settings}}, "held_out": held or {}}
        params["pretrained"] = {"gpt2": {"repo": "openai-community/gpt2"}}
        Path("params.yaml").write_text(json.dumps(params))
        if held:
            held_out.main()
        mix.main("blend")
        return join_documents([piece.read() for piece in open_snapshot(BLEND).pieces])

    return build


@pytest.fixture(scope="module")
def sentences(prose):
    found = list(dict.fromkeys(sentence for text in prose for sentence in text.split(". ")))
    return {"web": found[:2500], "wiki": found[2500:2600]}


def test_it_follows_the_plan_of_fully_counted_sources_and_its_metrics_are_true(build, sentences, gpt2):
    weights, anneal = {"web": 0.7, "wiki": 0.3}, {"share": 0.2, "sources": {"wiki": 1}}
    rows = build(
        {"sources": weights, "tokenizer": GPT2, "tokens": 30_000, "anneal": anneal}, sentences
    ).to_pylist()
    encode = reference_encoder(gpt2)
    sizes = {name: np.array([len(encode(text)) + 1 for text in texts]) for name, texts in sentences.items()}
    plan = plan_mix(sizes, MixedSource(sources=weights, tokenizer=GPT2, tokens=30_000, anneal=anneal))
    planned = [(plan.names[source], row + 1) for source, row in zip(plan.sources, plan.rows, strict=True)]
    assert [(row["source"], row["line"]) for row in rows] == planned
    assert all(row["text"] == sentences[row["source"]][row["line"] - 1] for row in rows)

    metrics = read_metrics("mix_blend")
    tokens = {name: sizes[name][plan.rows_of(name)].sum() for name in weights}
    assert (metrics["kept"], metrics["tokens"]) == (len(rows), sum(tokens.values()))
    for name, target in {"web": 0.56, "wiki": 0.44}.items():
        own = metrics["sources"][name]
        assert (own["tokens"], own["target"]) == (tokens[name], target)
        assert own["share"] == pytest.approx(target, abs=0.005)
        assert own["passes"] == pytest.approx(tokens[name] / sizes[name].sum(), abs=0.02)
    assert metrics["sources"]["wiki"]["passes"] > 1
    assert {row["source"] for row in rows[metrics["anneal"]["first_document"] :]} == {"wiki"}


@pytest.mark.parametrize("budget", [60_000, None])
def test_the_bytes_depend_on_no_key_order_worker_count_or_guess(build, sentences, monkeypatch, budget):
    build({"sources": {"web": 3, "wiki": 1}, "bytes": budget}, sentences)
    first = folder_bytes(BLEND)
    monkeypatch.setenv("CORPUSMILL_WORKERS", "1")
    monkeypatch.setattr(count.SourceScan, "guess_total", lambda self, _: 10**9 if self.name == "web" else 1)
    build({"bytes": budget, "sources": {"wiki": 0.25, "web": 0.75}})
    assert folder_bytes(BLEND) == first


def test_with_no_budget_the_scarcest_source_comes_once(build, sentences):
    rows = build({"sources": {"web": 3, "wiki": 1}}, sentences).to_pylist()
    assert sorted(row["text"] for row in rows if row["source"] == "wiki") == sorted(sentences["wiki"])
    metrics = read_metrics("mix_blend")
    assert (metrics["unit"], metrics["sources"]["wiki"]["passes"]) == ("bytes", 1)
    assert metrics["sources"]["web"]["share"] == pytest.approx(0.75, abs=0.005)


@pytest.mark.parametrize(
    ("dedup", "dropped"),
    [(None, {}), ("exact", {1: "exact_duplicate"}), ("near", {1: "exact_duplicate", 2: "near_duplicate"})],
)
def test_the_smaller_source_keeps_a_copy(build, prose, dedup, dropped):
    build(
        {"sources": {"a": 1, "b": 1}, "dedup": dedup},
        {"a": [prose[0], prose[1] + " More.", *prose[2:9]], "b": prose[:2]},
    )
    assert {
        entry["line"]: entry["reason"] for entry in read_dropped(BLEND) if entry["source"] == "a"
    } == dropped
    assert read_metrics("mix_blend")["sources"]["b"]["dropped"] == {}


def test_held_out_text_is_dropped_from_every_source_counted_and_listed(build, prose):
    build({"sources": {"web": 1}}, {"web": prose[:20]}, held={"web": 3})
    held = stored_texts("data/held_out/web")
    copies = [held[0], held[1].replace(" the ", " a ", 1), " ".join([prose[50], held[2], *prose[51:56]])]
    other = documents([*copies, *prose[20:37]], "other.jsonl", range(1, 21))
    write_snapshot(Path("data/raw/other"), [other], tally=Tally(read=20), about={}, setting="other")
    texts = build({"sources": {"web": 1, "other": 1}, "bytes": 120_000}, held={"web": 3})["text"]
    assert set(texts.to_pylist()) == set(prose[:37]) - set(held)
    assert stored_texts(BLEND / "_set_aside") == held
    reasons = {"held_out": 4, "near_held_out": 1, "contains_held_out": 1}
    assert read_metrics("mix_blend")["dropped"] == reasons
    assert Counter(entry["reason"] for entry in read_dropped(BLEND)) == reasons


def test_turns_chats_and_columns_are_carried_along(build, prose):
    turns = [[{"role": "assistant", "content": text, "train": True}] for text in prose[:30]]
    chats = with_chat(documents(prose[:30], "chats", range(30), turns), [json.dumps([n]) for n in range(30)])
    pages = with_column(documents(prose[30:60], "pages", range(30)), "score", list(range(30)))
    for name, table in {"chats": with_column(chats, "score", ["high"] * 30), "pages": pages}.items():
        write_snapshot(Path("data/raw", name), [table], tally=Tally(read=30), about={}, setting=name)
    table = build({"sources": {"chats": 1, "pages": 1}, "compress": True})
    for row, chat, score in zip(
        table.to_pylist(), chat_values(table), column_values(table, "score"), strict=True
    ):
        line = row["line"]
        expected = (turns[line], f"[{line}]", "high") if row["source"] == "chats" else (None, None, line)
        assert (row["turns"], chat, score) == expected
    assert open_snapshot(BLEND).columns == ["score"]


def test_a_mix_of_a_mix_names_its_own_sources(build, sentences):
    build({"sources": {"web": 1, "wiki": 1}}, sentences)
    BLEND.rename("data/raw/inner")
    assert set(build({"sources": {"inner": 1, "web": 1, "wiki": 0}})["source"].to_pylist()) == {
        "inner",
        "web",
    }


@pytest.mark.parametrize(
    ("settings", "held", "message"),
    [
        ({"tokens": 5}, None, "no tokenizer counts them"),
        ({"bytes": 5, "tokenizer": GPT2}, None, "Give the budget as `tokens`"),
        ({"sources": {"a": 0}}, None, "a weight above 0"),
        ({"sources": {"a": 1, "typo": 1}}, None, "typo"),
        ({"sources": {"blend": 1}}, None, "blend"),
        ({"bytes": 10**6}, None, "blend.bytes is 1000000, but a ran out"),
        ({"sources": {"a": 1, "b": 1}}, None, r"nothing left to take from b \(dropped: 2 exact_duplicate\)"),
        ({}, {"b": None}, r"nothing left to take from a \(dropped: 2 benchmark.b\)"),
        ({}, {"blend": 1}, "held_out.blend can't be held out"),
        ({}, {"a": 3}, "held_out.a is 3, but the source ran out at 2 distinct documents"),
    ],
)
def test_what_cannot_be_built_is_explained(build, prose, settings, held, message):
    with pytest.raises(CorpusmillError, match=message):
        build({"sources": {"a": 1}} | settings, {"a": prose[:2], "b": prose[:2]}, held)
    assert not list(Path("data").rglob(".*")) and not BLEND.exists()


@pytest.mark.parametrize(("distinct", "held"), [(1, 0), (2, 0), (30, 1), (79, 3), (4100, 200)])
def test_auto_holds_out_a_twentieth_and_leaves_something_to_train_on(build, capsys, distinct, held):
    texts = [f"Note {number}" for number in range(distinct)]
    mixed = build({"sources": {"a": 1}}, {"a": texts * 2}, {"a": "auto"})["text"].to_pylist()
    aside = stored_texts("data/held_out/a") if held else []
    assert sorted(mixed + aside) == sorted(texts) and len(aside) == held
    assert ("holds nothing out" in capsys.readouterr().err) == (held == 0)


def test_a_share_that_whole_documents_cannot_meet_gets_a_warning(build, sentences, capsys):
    build({"sources": {"web": 9, "book": 1}, "bytes": 20_000}, {**sentences, "book": ["word " * 3600]})
    said = r"blend: book has 49\.\d% of the mix and not 10\.0%.* whole documents, of which it gives 1\."
    assert re.search(said, capsys.readouterr().err)


def test_shards_that_would_stop_before_the_anneal_are_refused(build, prose):
    anneal = {"share": 0.2, "sources": {"wiki": 1}}
    build({"sources": {"web": 1}, "anneal": anneal}, {"web": prose[:20], "wiki": prose[20:30]})
    params = json.loads(Path("params.yaml").read_text())
    params["shards"] = {"one": {"source": "blend", "tokenizer": GPT2, "train_tokens": 500}}
    Path("params.yaml").write_text(json.dumps(params))
    with pytest.raises(CorpusmillError, match="train_tokens cuts off the end of blend, which is its anneal"):
        shards.main("one")
    assert not Path("data/shards/one").exists()
    params["shards"]["one"]["train_tokens"] = None
    Path("params.yaml").write_text(json.dumps(params))
    shards.main("one")
