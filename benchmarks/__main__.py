"""Run the benchmarks in rounds, and print a Markdown table of medians with their range."""

import argparse
import importlib
import tempfile
from pathlib import Path

from benchmarks.harness import ROOT, TABLE
from benchmarks.inputs import Inputs
from benchmarks.table import HEADING
from corpusmill.core.errors import run_for_user
from corpusmill.core.files import require

# Each is a module here with `run(inputs)`, which does one round.
BENCHMARKS = (
    "ingest",
    "tokenizer",
    "vocab_bundle",
    "corpus",
    "shards",
    "scored",
    "sft",
    "chat_tools",
    "curate",
    "main_text",
    "language",
    "selected",
    "budget",
    "crawl",
    "growing",
    "cluster",
    "mix",
    "compare",
    "profile",
    "verify",
    "pipeline",
    "memory",
    "many_sources",
)
_LONG = ("answer_fit", "best_tokens", "billion", "many_documents")  # these run only when named
# The benchmarks that need one of these are skipped without it.
_SETS = {
    "pages": "a folder of parquet files with url, html and gold, the main text",
    "languages": "a parquet file with text and language",
    "labelled": "a folder of parquet files with text and score",
    "domains": "a folder with a parquet file of text for each domain",
    "pool": "text to select from",
    "targets": "a folder of folders, each with a parquet file of text for each target of one selection",
    "others": "a folder with a parquet file of text for each kind that is no target",
    "pairs": "a parquet file of BLiMP, whose `choices` has the grammatical sentence first",
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=(*BENCHMARKS, *_LONG), default=BENCHMARKS)
    parser.add_argument("--data", type=Path, default=ROOT / "data/demo/speeches.jsonl", help="text to use")
    parser.add_argument("--chats", type=Path, default=ROOT / "data/demo/chats.jsonl", help="chats to use")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies every input's size")
    parser.add_argument("--repeats", type=int, default=3, help="rounds of each benchmark and its peers")
    parser.add_argument("--work", type=Path, help="keep the inputs in this folder, for runs on the same data")
    for name, holds in _SETS.items():
        parser.add_argument(f"--{name}", type=lambda path: require(Path(path)).resolve(), help=holds)
    arguments = parser.parse_args()
    data, chats = require(arguments.data).resolve(), require(arguments.chats).resolve()
    sets = {name: getattr(arguments, name) for name in _SETS}
    print(HEADING)
    with tempfile.TemporaryDirectory() as scratch:
        work = (arguments.work or Path(scratch)).resolve()
        inputs = Inputs(work, data, chats, arguments.scale, **sets)
        inputs.work.mkdir(parents=True, exist_ok=True)
        for name in arguments.only:
            for _ in range(arguments.repeats):
                importlib.import_module(f"benchmarks.{name}").run(inputs)
            print(*TABLE.take_lines(), sep="\n", flush=True)


if __name__ == "__main__":
    run_for_user(main)
