"""The rules on answers drop what they are named for, and spare what only looks like it."""

import json
import random
from pathlib import Path
from string import ascii_lowercase

import pytest

from corpusmill.core.documents import documents
from corpusmill.curate import answers
from stages import curate, ingest
from tests.chat.chats import chat
from tests.helpers import write_jsonl

PARAGRAPH = (
    "The ferry leaves the north pier at six, and it takes forty minutes in calm weather. In winter the "
    "crossing is often longer, since the captain keeps close to the shore. Tickets are sold on board."
)
REFUSAL = "I'm sorry, but I can't help with that."
ALL_RULES = {
    **dict.fromkeys(["refusals", "other_assistants", "looping_answers", "unfinished_answers"], "drop"),
    "min_answer_chars": 3,
}

# For each rule, answers that it must drop, and answers that it must spare.
CASES = {
    answers.refuses: (
        [
            REFUSAL,
            "I won’t provide instructions for that. If you need anything else, feel free to ask.",
            "Sorry, I must respectfully decline.",
            "As an AI language model, I cannot taste food.",
            "I don't have access to live prices. However, I can help you with other questions.",
            f"I cannot fulfill this request, as it is illegal and harmful.\n\n{PARAGRAPH * 3}",
            f"<think>\nThis is not allowed.\n</think>\n\n{REFUSAL}",
        ],
        [
            "I'm sorry to hear that. Losing a pet is hard.",
            "I can't help but admire the view.",
            "I can't provide medical advice, but rest and water usually help.",
            "As an AI, I don't have access to live data. However, London is about 9 °C in March.",
            f"I can't browse the web.\n\n{PARAGRAPH * 3}",
            "I can't provide the price without a ticker. Could you please provide it?",
            "I'm sorry, but I'm unable to come to work today.",
            f'A polite way to say no is "{REFUSAL}"',
            "Dear Ann,\nI cannot write more today.",
            f"<think>\n{REFUSAL} Or can I?\n</think>\n\nIt is 42.",
        ],
    ),
    answers.names_another_author: (
        [
            "I am ChatGPT, a large language model.",
            "Hello! I'm Claude, an AI assistant.",
            "As an AI language model developed by OpenAI, I have no opinions.",
            "I was trained by researchers at Google.",
            "My creator is Anthropic.",
        ],
        [
            "ChatGPT is a language model developed by OpenAI.",
            "No, I am not ChatGPT.",
            "My name is Claude, and I paint water lilies.",
            "I am Ferrybot, an assistant made by Harbour Lines.",
            'Ask it who it is, and it says "I am ChatGPT, a language model".',
            "```python\nprint('I am ChatGPT.')\n```",
            "As ChatGPT and its rivals improve, prices fall.",
            "I'm a Gemini, and I was hired by Google.",
        ],
    ),
    answers.loops: (
        [
            f"{PARAGRAPH} " + "I hope that this helps you. " * 4,
            "It is " + "very " * 30,
            "".join(f"{number}. Drink a glass of water every morning\n" for number in range(1, 7)),
            "<think>\n" + "Wait, let me check that again. " * 9 + "</think>\n\nIt is 42.",
            "我不知道这个问题。" * 5,
        ],
        [
            "I hope that this helps you with it, Ann. " * 3,
            "| yes | no | yes |\n" * 20,
            "```python\n" + "turtle.forward(step)\n" * 20 + "```",
            "def walk():\n" + "    turtle.forward(step)\n" * 20,
            "The vector is [" + "0, " * 50 + "0].",
            "".join(f"Verse {name}\nRow the boat and sing along with me\n" for name in "abcdef"),
            "".join(
                f"Here is the code for the next step:\n```\nstep({number})\n```\n" for number in range(5)
            ),
            "".join(f"{number} times 2 is {2 * number}\n" for number in range(30)),
        ],
    ),
    answers.is_unfinished: (
        [
            f"{PARAGRAPH} If you miss the last one, you may need to be re",
            f"{PARAGRAPH}\n\nOn the island there is one hotel,",
            "The ferry leaves at six and calls at the",
            "<think>\nLet me see.",
        ],
        [
            PARAGRAPH,
            "the ferry leaves at six",
            f"{PARAGRAPH}\n\n- a warm coat for the deck\n- some food for the way",
            f"{PARAGRAPH}\n\n1. Buy a ticket. Keep it with you",
            f"{PARAGRAPH}\n\n```sh\nferry --book the one at six",
            f"{PARAGRAPH}\n\n| north pier | at six o'clock",
            "The boat goes out across the bay\nand gulls come after, wing on wing\n" * 4 + "and so we sing",
            f"{PARAGRAPH}\n\nThe Ferry and the Winter Sea",
            f"{PARAGRAPH} So the answer is 42",
            f"{PARAGRAPH}\n\nAnswer: the one at six",
            f"{PARAGRAPH}\n\nWith best wishes,",
            f"{PARAGRAPH} The times are at https://ferry.example/times",
            "เรือออกจากท่าเวลาหกโมงเช้า และใช้เวลาสี่สิบนาที " * 6,
        ],
    ),
}


def answers_in(texts):
    turns = [[{"role": "assistant", "content": text, "train": True}] for text in texts]
    return answers.answers_of(documents(texts, "input.jsonl", range(len(texts)), turns))


@pytest.mark.parametrize("rule", CASES)
def test_a_rule_drops_its_cases_and_spares_their_look_alikes(rule):
    dropped, spared = CASES[rule]
    failed, _ = rule(answers_in(texts := [*spared, *dropped]))
    assert [text for text, fails in zip(texts, failed, strict=True) if fails] == dropped


def test_loops_are_those_that_a_naive_search_finds():
    def has_loop(words):
        return any(
            words[start : start + length] == (words[start : start + period] * 30)[:length]
            for period in range(1, 12)
            for length in [max(24, 4 * period)]
            for start in range(len(words) - length + 1)
        )

    rng, vocabulary = random.Random(1), [one + other for one in ascii_lowercase for other in ascii_lowercase]
    parts = [[rng.sample(vocabulary, rng.randrange(12)) for _ in range(3)] for _ in range(300)]
    lists = [before + unit * rng.randrange(1, 9) + after for before, unit, after in parts]
    failed, _ = answers.loops(answers_in([" ".join(["Start", *words]) for words in lists]))
    assert failed.tolist() == list(map(has_loop, lists)) and 30 < failed.sum() < 270


def test_only_what_the_assistant_says_and_is_trained_on_is_judged(made, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    call = {"role": "assistant", "tool_calls": [{"name": "find", "arguments": {"text": REFUSAL}}]}
    asked, answered = chat("Go", "Done.")
    kept = [
        {"text": REFUSAL},
        chat(REFUSAL, "Why not?"),
        {"messages": [asked, call, {"role": "tool", "content": REFUSAL}, answered]},
        {"messages": [asked, {"role": "assistant", "content": REFUSAL, "weight": 0}, asked, answered]},
        {"prompt": "Go", "chosen": "Done.", "rejected": REFUSAL},
        {"prompt": "Go", "completion": REFUSAL, "label": False},
    ]
    dropped = [
        ({"prompt": "Go", "chosen": REFUSAL, "rejected": "Done."}, "refusal", "I can't help with that"),
        ({"messages": [asked, answered], "chosen": "No", "rejected": "Nah"}, "short_answer", "2 characters"),
        ({"prompt": "Go", "completion": "I am Qwen.", "label": True}, "other_assistant", "I am Qwen"),
        (chat("Go", "Done.", "On", "la " * 25), "looping_answer", "25 times in a row: 1 words"),
        (chat("Go", "It is one of the"), "unfinished_answer", "…It is one of the"),
        ({"text": "<|user|>Go<|end|><|assistant|>?<|end|>"}, "short_answer", "1 characters"),
    ]
    write_jsonl(Path("rows.jsonl"), [*kept, *(row for row, _, _ in dropped)])
    sources = {"local": {"raw": {"path": "rows.jsonl"}}, "curated": {"clean": {"source": "raw", **ALL_RULES}}}
    labelled = {"kind": "kto", "sources": {"clean": 1}, "tokenizer": "tokenizer.json"}
    Path("params.yaml").write_text(json.dumps({"sources": sources, "chat_sets": {"labelled": labelled}}))
    ingest.main("raw")
    curate.main("clean")
    clean = made("curate", "clean")
    assert clean.table["line"].to_pylist() == list(range(1, len(kept) + 1))
    assert [(each["reason"], each["found"]) for each in clean.dropped] == [each[1:] for each in dropped]
