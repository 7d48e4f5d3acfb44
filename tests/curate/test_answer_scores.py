import json
from pathlib import Path

import numpy as np
import pytest

from corpusmill.core.documents import column_values
from corpusmill.core.errors import CorpusmillError
from corpusmill.core.snapshots import open_source
from corpusmill.curate import answer_scores, weights
from corpusmill.curate.language_model import LanguageModel
from corpusmill.curate.select import read_scores
from corpusmill.project.stanzas import pipeline
from corpusmill.settings.params import load_params
from stages import ingest
from stages import selected as selected_stage
from tests.helpers import folder_bytes, read_metrics
from tests.tiny_models import CONTEXT, chat, swapped, toy_chats

GOOD = toy_chats(60)
MIXED = [row for pair in zip(GOOD[:30], swapped(GOOD[30:]), strict=True) for row in pair]
ASKED, RIGHT, WRONG = "what of redfox and oldhat", "so redfox goes with oldhat", "so newelm goes with redsea"
CALL = {"type": "function", "function": {"name": "look", "arguments": {"for": "redfox"}}}


@pytest.fixture
def pool(settle, chat_model):
    """Read some rows as the source `pool`. The tiny model is at models/tiny."""

    def read(rows):
        Path("input.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        settle(by="answer_fit", model="models/tiny", count=1)
        ingest.main("pool")

    Path("models").mkdir()
    Path("models/tiny").symlink_to(chat_model)
    return read


@pytest.fixture(scope="module")
def reference(chat_model):
    """Give the loss on each token of a chat's last answer, by `transformers` alone."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model, tokenizer = (each.from_pretrained(chat_model) for each in (AutoModelForCausalLM, AutoTokenizer))

    def losses(*texts):
        messages = chat(*texts)["messages"]
        prompt = tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True, return_dict=False)
        ids = torch.tensor(tokenizer.apply_chat_template(messages, return_dict=False)[:-1][:CONTEXT])
        each = torch.nn.functional.cross_entropy(model(ids[None]).logits[0, :-1], ids[1:], reduction="none")
        return each[len(prompt) - 1 :].detach().numpy()

    return losses


def test_scores_are_those_of_transformers_on_the_answers_alone(pool, selected, reference):
    chats = [(ASKED, RIGHT), (ASKED, WRONG, "what of newsea and newfox", RIGHT), (ASKED, "Z" * 2 * CONTEXT)]
    pool([chat(*texts) for texts in chats])
    answers = [[texts[:stop] for stop in range(2, len(texts) + 1, 2)] for texts in chats]
    losses = [np.concatenate([reference(*texts) for texts in each]).mean() for each in answers]
    fits = [
        np.mean([reference("", texts[-1])[:48].sum() - reference(*texts)[:48].sum() for texts in each])
        for each in answers
    ]
    for settings, expected in [
        ({"by": "answer_fit"}, fits),
        ({"by": "answer_loss"}, -np.array(losses)),
        ({"by": "answer_loss", "highest": True}, losses),
    ]:
        table = selected(model="models/tiny", count=3, **settings).table
        assert column_values(table, "score") == pytest.approx(expected, abs=1e-3)


def test_swapped_answers_are_found_and_a_new_cut_needs_no_model(pool, selected, settle, made, monkeypatch):
    pool(MIXED)
    good, bad = list(range(1, 61, 2)), list(range(2, 61, 2))
    assert selected(by="answer_fit", model="models/tiny", count=30).table["line"].to_pylist() == good
    assert selected(by="answer_loss", model="models/tiny", keep=0.5).table["line"].to_pylist() == good
    before = pipeline(load_params())["stages"]["score"]
    monkeypatch.delattr(LanguageModel, "losses")
    settle(by="answer_loss", model="models/tiny", count=30, highest=True)
    assert pipeline(load_params())["stages"]["score"] == before
    selected_stage.main("best")
    assert made("selected", "best").table["line"].to_pylist() == bad
    settle(by="answer_loss", model="models/tiny", count=50, min_score=-0.3)
    selected_stage.main("best")
    assert made("selected", "best").table["line"].to_pylist() == good


def test_pairs_go_by_their_chosen_side_and_what_has_no_answer_is_dropped_by_name(pool, selected):
    answered = [{"role": "assistant", "tool_calls": [CALL]}, {"role": "tool", "content": "oldhat"}]
    thought = {"role": "assistant", "content": RIGHT, "reasoning_content": "Hm."}
    pool(
        [
            chat(ASKED, RIGHT),
            {"prompt": ASKED, "chosen": RIGHT, "rejected": WRONG},
            {"prompt": ASKED, "chosen": WRONG, "rejected": RIGHT},
            {"messages": [*chat(ASKED)["messages"], *answered, thought]},
            {"text": "A page that is no chat."},
            chat("Z" * CONTEXT, RIGHT),
            chat("", RIGHT),
        ]
    )
    unscored = {5: "not_a_chat", 6: "prompt_too_long", 7: "no_prompt"}
    result = selected(by="answer_fit", model="models/tiny", keep=1.0)
    plain, pair, reversed_pair, _ = column_values(result.table, "score")
    assert result.reasons == unscored and plain == pytest.approx(pair) and pair > reversed_pair + 5
    assert read_metrics("score_best")["unscored"] == dict.fromkeys(unscored.values(), 1)
    assert len(selected(by="answer_loss", model="models/tiny", highest=True, keep=0.5).texts) == 2
    by_budget = selected(by="answer_loss", model="models/tiny", tokens=25, tokenizer="models/tiny")
    assert by_budget.table["line"].to_pylist() == [1]
    assert by_budget.reasons == {2: "exact_duplicate", 3: "not_selected", 4: "not_selected"} | unscored
    with pytest.raises(CorpusmillError, match=r"count is 5, but only 4 .* picked, and 3 are without a score"):
        selected(by="answer_fit", model="models/tiny", count=5)


def test_a_source_without_chats_is_refused(pool, selected):
    pool([{"text": "A page."}])
    with pytest.raises(CorpusmillError, match=r"pool has no answer to judge \(1 not_a_chat\)"):
        selected(by="answer_fit", model="models/tiny", count=1)


def test_scores_do_not_depend_on_the_workers(pool, selected, monkeypatch, small_pieces):
    monkeypatch.setitem(weights._BATCH_TOKENS, "cpu", 100)
    monkeypatch.setattr(answer_scores, "_CHATS_AT_ONCE", 25)
    pool(MIXED)
    found = []
    for workers in "13":
        monkeypatch.setenv("CORPUSMILL_WORKERS", workers)
        selected(by="answer_fit", model="models/tiny", count=30)
        found.append(folder_bytes(Path("data/scores/best")))
    assert found[0] == found[1]
    assert (read_scores(Path("data/scores/best"), open_source("pool"))[::2] > 3).all()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"by": "answer_fit"}, "by needs a chat model in `model`"),
        ({"by": "answer_fit", "model": "a/b", "like": "good"}, "takes no `like`"),
        ({"by": "answer_fit", "model": "a/b", "highest": True}, "highest goes with `by: answer_loss`"),
        ({"by": "answer_loss", "model": "a/b", "distill": 20}, "distill goes with a classifier"),
        ({"like": "good", "keep": 0.5}, "two cuts, `count` and `keep`"),
    ],
)
def test_settings_that_conflict_are_refused(settle, settings, message):
    settle(count=5, **settings)
    with pytest.raises(CorpusmillError, match=message):
        load_params()
