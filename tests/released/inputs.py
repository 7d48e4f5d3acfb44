"""The input files of the frozen project: made-up text, in several formats."""

import csv
import gzip
import json
import random

import pyarrow as pa
import pyarrow.parquet as pq

from tests.helpers import write_jsonl

WHO = [
    "miller",
    "baker",
    "ferry pilot",
    "old clerk",
    "surveyor",
    "beekeeper",
    "night nurse",
    "judge",
    "potter",
    "young weaver",
]
DID = [
    "counted",
    "mended",
    "carried",
    "painted",
    "weighed",
    "borrowed",
    "described",
    "forgot",
    "ordered",
    "measured",
    "hid",
    "sold",
]
WHAT = [
    "sacks",
    "ladders",
    "letters",
    "lanterns",
    "maps",
    "barrels",
    "wheels",
    "baskets",
    "clocks",
    "blankets",
    "keys",
    "ropes",
]
WHERE = [
    "by the river",
    "in Łódź",
    "at the café",
    "before dawn",
    "under the bridge",
    "with care",
    "for a week",
    "at home",
]
ODD = "Zażółć 日本語 1½ “quoted” 🙂 <|endoftext|> <|im_end|>\tand a tab."


def write_inputs(folder):
    chance = random.Random(0)

    def prose(sentences):
        return " ".join(
            f"The {chance.choice(WHO)} {chance.choice(DID)} {chance.randrange(2, 99)} "
            f"{chance.choice(WHAT)} {chance.choice(WHERE)}{chance.choice('..!?')}"
            for _ in range(sentences)
        )

    def chat(number):
        turns = [("user", prose(1)), ("assistant", prose(1 + number % 7))]
        if number % 3 == 0:
            turns = [("system", "Be brief."), *turns, ("user", "Again?"), ("assistant", "\nNo. ")]
        messages = [{"role": role, "content": content} for role, content in turns]
        if number % 6 == 0:
            messages[2]["weight"] = 0
        return {"messages": messages}

    tales = [prose(chance.randrange(6, 12)) for _ in range(70)]
    tales += [tales[3], tales[5] + " Twice.", "Short.", ODD + prose(6), prose(7) + " Ask ann@example.com."]
    write_jsonl(folder / "tales.jsonl", [{"text": text} for text in tales])
    write_jsonl(folder / "chats.jsonl", map(chat, range(30)))
    alpaca = [{"instruction": prose(1), "input": "", "output": prose(2)} for _ in range(12)]
    (folder / "tasks.json").write_text(json.dumps(alpaca))
    (folder / "exam.txt").write_text(tales[9][:200], "utf-8")
    notes = folder / "notes"
    notes.mkdir()
    (notes / "guide.md").write_text(f"# Guide\n\n{prose(4)}\n\n{ODD}\n", "utf-8")
    (notes / "tool.py").write_text("def double(number):\n    return 2 * number\n")
    rows = folder / "rows"
    rows.mkdir()
    pq.write_table(pa.table({"text": [prose(3) for _ in range(4)], "score": range(4)}), rows / "a.parquet")
    (rows / "b.jsonl.gz").write_bytes(gzip.compress(json.dumps({"text": prose(3)}).encode(), mtime=0))
    with (folder / "table.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("id", "body"), *((n, f'{prose(1)}\n"{prose(1)}"') for n in range(4))])
    pairs = [{"prompt": prose(1), "chosen": prose(2), "rejected": prose(1)} for _ in range(15)]
    write_jsonl(folder / "pairs.jsonl", pairs)
    votes = [{"prompt": prose(1), "completion": prose(1), "label": n % 3 > 0} for n in range(15)]
    write_jsonl(folder / "votes.jsonl", votes)
