"""What `show` prints is held against the input files themselves."""

import json
import re
import shutil
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import tokenizers
import torch

from tests.helpers import download_tokenizer, stored_texts
from tests.verify import damage
from tests.verify.small import ALL_SHARDS, INGEST, STREAMS, WINDOWS, build, change


@pytest.fixture
def show(small, command):
    def excerpts(*arguments):
        status, output, _ = command("show", *arguments, "--json")
        assert status == 0
        return json.loads(output)["excerpts"]

    return excerpts


def original(origin):
    """The text at an origin, as it went into a stream."""
    content = Path(origin["file"]).read_text("utf-8")
    if origin["line"] == 0:
        return f"\n\n# === FILE: {origin['file']} ===\n\n{content}"
    row = json.loads(content.split("\n")[origin["line"] - 1])
    return row.get("text") or "\n".join(
        f"{turn['role'].title()}: {turn['content']}" for turn in row["messages"]
    )


def encode(text):
    return tokenizers.Tokenizer.from_file("data/tokenizer/tokenizer.json").encode(text).ids


@pytest.mark.parametrize("name", damage.SPLITS)
def test_every_window_traces_to_its_line(show, name):
    excerpts = show(name, ":")
    assert [excerpt["ids"] for excerpt in excerpts] == damage.load(damage.main_file(name)).tolist()
    for excerpt in excerpts:
        assert excerpt["origin"]["source"] == "speeches"
        assert original(excerpt["origin"]).startswith(excerpt["text"].removeprefix("<|bos|>"))


@pytest.mark.parametrize("split", ["train", "validation"])
def test_every_example_traces_to_its_line(show, split):
    excerpts, lines = show("sft", ":", "--split", split), Path("chats.jsonl").read_text().split("\n")
    assert [bit for excerpt in excerpts for bit in excerpt["mask"]] == np.load(
        f"data/sft/{split}/mask.npy"
    ).tolist()
    for excerpt in excerpts:
        turns = json.loads(lines[excerpt["origin"]["line"] - 1])["messages"]
        whole = "".join(f"<|im_start|>{turn['role']}\n{turn['content']}<|im_end|>\n" for turn in turns)
        assert whole.startswith(excerpt["text"])


@pytest.mark.parametrize(
    ("name", "split", "files"),
    [
        ("communication", "train", "communication_corpus.pt"),
        ("quality", "train", "quality_corpus.pt"),
        ("nanogpt", "train", "shards/nanogpt/train.bin"),
        ("llmc", "train", "shards/llmc/train*"),
        ("llmc", "val", "shards/llmc/val*"),
        ("megatron", "validation", "shards/megatron/val.bin"),
    ],
)
def test_positions_trace_to_their_document(small_pieces, show, name, split, files):
    build(*INGEST, *ALL_SHARDS)  # so that the origins have several row groups
    ids = np.concatenate([damage.load(path) for path in sorted(Path("data").glob(files))])
    edges = np.flatnonzero(ids == damage.EOS)[1:-1]
    around = [f"{edge - 1}:{edge + 2}" for edge in edges[:: max(1, len(edges) // 4)]]
    for excerpt in (
        found
        for rows in ["0", "-1", *around]
        for found in show(name, rows, "--split", split, "--context", 9999)
    ):
        assert excerpt["text"].replace("<|eos|>", "") == original(excerpt["origin"])
        assert excerpt["ids"][excerpt["position"] - excerpt["first_token"]] == ids[excerpt["position"]]


def test_a_shuffled_token_traces_to_its_document(small, show):
    change(small, {"quality.shuffle": "tokens"})
    build("quality")
    ids, excerpts = damage.load(damage.main_file("quality")), show("quality", "100:200", "--context", 0)
    assert len({json.dumps(excerpt["origin"]) for excerpt in excerpts}) > 20
    for excerpt in excerpts:
        assert ids[excerpt["position"]] in [*encode(original(excerpt["origin"])), damage.EOS]


def test_the_users_own_files_can_be_shown(small, show, command):
    torch.save(torch.tensor([*encode("One."), 2, *encode("Two.")]), "mine.pt")
    change(small, {"quality.base": "mine.pt", "quality.shuffle": "none"})
    build("quality")
    assert show("mine.pt", -1)[0]["text"] == "Two."
    assert "source base, mine.pt, document 2" in command("show", "quality", "--find", "Two.")[1]


def test_colour_shows_boundaries_and_targets_and_plain_output_has_none(show, command):
    (example,) = show("sft", 1)
    status, plain, _ = command("show", "sft", 1)
    assert status == 0
    assert "\x1b" not in plain
    assert (
        f"source chats, chats.jsonl, line {example['origin']['line']}\n{example['text']}\ntarget: " in plain
    )
    coloured = command("show", "sft", 1, "--color", "always")[1]
    green = re.findall("\x1b\\[48;5;(22|28);97m(.*?)\x1b", coloured)
    targets = [text for text, bit in zip(example["tokens"], example["mask"], strict=True) if bit]
    assert [text for _, text in green] == [text for text in targets if text != "\n"]
    assert any(ours[0] != theirs[0] for ours, theirs in pairwise(green))


@pytest.mark.parametrize("arguments", [["raw/notes"], ["quality", "--find", "red\x07", "--context", 40]])
def test_controls_are_escaped_and_characters_stay_whole(small, command, arguments):
    output = command("show", *arguments)[1]
    assert "Zażółć 日本語 1½ \\x1b[31mred\\x07 \\u202eback" in output
    assert not re.search("[\x1b\x07\u202e]", output)


def trained_lines(texts):
    """The lines of speeches.jsonl that nothing is scored on."""
    aside = {text for folder in Path("data/set_aside").glob("*/*/") for text in stored_texts(folder)}
    return [line for line, text in enumerate(texts[:100], 1) if text[:1000] not in aside]


def test_find_gives_every_place_however_the_text_is_cut(small, command):
    texts = [json.loads(line)["text"] for line in Path("speeches.jsonl").read_text().splitlines()]
    trained = trained_lines(texts)
    for place, start, stop in [(3, 3, 40), (12, 7, 23), (25, 18, 61), (-20, 501, 509), (-2, 941, 1000)]:
        wanted = texts[trained[place] - 1][start:stop].strip()
        found = json.loads(command("show", "--find", f"  {wanted}", "--json", "--limit", 999)[1])
        lines = [line for line in trained for _ in range(texts[line - 1].count(wanted))]
        for name in ("quality", *damage.SHARDS):
            origins = [e["origin"] for e in found["excerpts"] if e["artifact"] == name]
            assert found["matches"][name] == len(origins)
            in_train = (
                e["origin"] for e in found["excerpts"] if e["artifact"] == name and e["split"] != "val"
            )
            assert sorted(o["line"] for o in in_train if o["source"] == "speeches") == lines
        assert all(wanted in excerpt["text"] for excerpt in found["excerpts"])
        assert (found["matches"]["corpus"] > 0) == (stop < 100)


def test_find_marks_the_tokens_of_the_match(show):
    (found,) = show("quality", "--find", "ółć 日本", "--context", 0, "--limit", 1)
    assert found["text"] == "ółć 日本"
    assert show("quality", found["position"], "--context", 0)[0]["ids"] == found["ids"][:1]


@pytest.mark.parametrize("repo", [None, "google-t5/t5-small", "google-bert/bert-base-uncased"])
def test_find_folds_the_text_as_the_tokenizer_did(small, show, command, prose, repo):
    path = str(download_tokenizer(repo)) if repo else "data/vocab_bundle"
    change(small, {f"{section}.tokenizer": path for section in ("windows", "communication", "quality")})
    build(*WINDOWS, *STREAMS)
    line = trained_lines(prose)[10]
    wanted = prose[line - 1][3:50]
    for text in (
        wanted,
        wanted.replace(" ", "\n  "),
        wanted.replace("e", "ｅ" if repo and "t5" in repo else "É"),
    ):
        assert [excerpt["origin"]["line"] for excerpt in show("corpus", "--find", text)] == [line]
    status, _, warnings = command("show", "quality", "--find", "🙂")
    assert status == 1
    assert "can't hold" in warnings


def test_find_in_snapshots_in_any_case(show, command):
    assert command("show", "raw", "--find", "ZAŻÓŁĆ")[0] == 1
    (found,) = show("raw", "--find", "ZAŻÓŁĆ", "-i")
    assert found["origin"] == {"source": "notes", "file": "notes/odd.md", "line": 0}
    assert command("show", "--find", "Za.*ć (")[0] == 1


def test_a_partial_clone_says_what_to_pull(small, command):
    shutil.rmtree("data/origins")
    shutil.rmtree("data/sft")
    status, output, warnings = command("show", "corpus", 0)
    assert (status, output.split("\n")[0]) == (0, "corpus row 0: origin unknown")
    assert "dvc pull data/origins/corpus_300k.parquet" in warnings
    assert command("show", "--find", "the")[1].endswith("Not searched: sft\n")
    shutil.rmtree("data/tokenizer")
    assert "dvc pull data/tokenizer" in command("show", "corpus")[0]


@pytest.mark.parametrize(
    ("harm", "arguments", "words"),
    [
        (None, [], "Name one artifact"),
        (None, ["corpus", 60], "from 0 to 59"),
        (None, ["corpus", -61], "from 0 to 59"),
        (None, ["corpus", "ten"], "Give a number"),
        (None, ["quality", ":"], "limit"),
        (None, ["corpus", "--split", "val"], "no split"),
        (damage.cut_off, ["corpus"], "can't be read"),
        (damage.other_tokenizer, ["corpus"], "another tokenizer"),
        (damage.origin_lost, ["corpus"], "lists"),
    ],
)
def test_mistakes_get_an_error(small, command, harm, arguments, words):
    if harm:
        harm("corpus")
    assert words in command("show", *arguments)[0]


@pytest.mark.parametrize(
    ("harm", "arguments", "words"),
    [
        (None, ["--find", " "], "not all blank"),
        (None, ["--find", "x" * 2001], "2000"),
        (None, ["--find", "Again\udcff"], "not UTF-8"),
        (None, ["sft", "--find", "Again", "--split", "validation"], "does not go with --split"),
        (None, ["corpsu", "--find", "the"], "Did you mean"),
        (damage.id_past_the_vocabulary, ["corpus", "--find", "the"], "corpusmill verify"),
        (damage.negative_id, ["corpus", "--find", "the"], "corpusmill verify"),
        (damage.cut_off, ["--find", "in no artifact"], "corpus was not searched"),
        (lambda _: shutil.rmtree("data/shards/llmc"), ["shards", "--find", "in no artifact"], None),
    ],
)
def test_a_search_that_fails_is_not_taken_for_no_match(small, command, harm, arguments, words):
    if harm:
        harm("corpus")
    status, output, errors = command("show", *arguments)
    assert status == 2
    assert words in errors if words else "Not searched: shards/llmc" in output
