"""A small project with awkward text in it, built by calling the stages in this process."""

import shutil
from contextlib import chdir

from tokenizers import Tokenizer

from corpusmill.project.sync import sync
from corpusmill.settings.params import load_params
from tests.helpers import run_stages, write_jsonl, write_params

MARKUP = '</pre></style><script>document.title = "ran"</script><img src="x.png"> \x1b[2J\u202e &amp;'
CHATS_FILE = "input/it's <b>chats & more.jsonl"
SETTINGS = {
    "sources.local": {
        "speeches": {"path": "input/speeches.jsonl"},
        "chats": {"path": CHATS_FILE},
        "notes": {"path": "input/notes.jsonl"},
    },
    "sources.curated": {"clean": {"source": "notes", "dedup": "exact"}},
    "tokenizer.vocab_size": 600,
    "vocab_bundle.vocab_size": 150,
    **{f"{stage}.tokenizer": "data/tokenizer" for stage in ("windows", "communication", "quality")},
    "windows.seq_len": 48,
    "holdout": {"test_rows": 10, "train_rows": 10},
    "corpus.rows": 40,
    "quality.sources": {"notes": 2},
    "sft.block_size": 256,
    "sft.validation_fraction": 0.1,
    "shards.pretrain.validation_tokens": 2000,
}
NOTES = ["A first note, on nothing much.", "A second note.", "A first note, on nothing much."]
TOKEN_STAGES = [
    "holdout test",
    "holdout train",
    "corpus",
    "communication",
    "quality",
    "sft",
    "shards pretrain",
]


def chat(number):
    turns = {"user": f"Question {number}? {MARKUP}", "assistant": f"Answer {number}. <b>{number}</b>"}
    return {"messages": [{"role": role, "content": text} for role, text in turns.items()]}


def write_texts(path, texts):
    write_jsonl(path, [{"text": text} for text in texts])


def encoder(folder):
    """By `tokenizers` itself."""
    tokenizer = Tokenizer.from_file(str(folder / "data/tokenizer/tokenizer.json"))
    return lambda text: tokenizer.encode(text).ids


def change_params(folder, changes):
    write_params(folder, changes, start=folder / "params.yaml")


def build(folder, speeches, gpt2):
    write_texts(folder / "input/speeches.jsonl", speeches)
    write_texts(folder / "input/notes.jsonl", NOTES)
    write_jsonl(folder / CHATS_FILE, map(chat, range(30)))
    write_params(folder, SETTINGS)
    if (folder / "dvc.yaml").exists():
        with chdir(folder):
            sync(load_params())
    run_stages(folder, "check")
    shutil.copytree(gpt2, folder / "data/pretrained/gpt2")
    sources = [f"ingest {name}" for name in load_params(folder / "params.yaml").sources.local]
    run_stages(folder, *sources, "curate clean", "tokenizer", "vocab_bundle", *TOKEN_STAGES)
    return folder
