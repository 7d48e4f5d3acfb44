"""The whole `tokenizer` stage, beside processes that only read the same text and train.

The peers get all the text. Their time grows more slowly than the text, so a scaled part would flatter us.
"""

import json

from benchmarks.harness import agree, peer, project, report, stage
from benchmarks.inputs import Inputs
from corpusmill.core.files import read_json
from corpusmill.tokens.train import PATTERNS

MEGABYTES = 92
SETTINGS = (("gpt2", 8192), ("o200k", 32768))  # the split, and the size of the vocabulary
SPECIAL_TOKENS = 6  # which the peers lack
SNAPSHOT = "data/raw/speeches"


def run(inputs: Inputs) -> None:
    folder = inputs.snapshot(MEGABYTES)
    for split, size in SETTINGS:
        project(folder, {"tokenizer.split": split, "tokenizer.vocab_size": size})
        ours = stage(folder, "tokenizer")
        merges = read_json(folder / "data/tokenizer/tokenizer.json")["model"]["merges"]
        task = f"`tokenizer`, `{split}`, {size:,} entries from {MEGABYTES * inputs.scale:.0f} MB"

        theirs = peer(folder, "rustbpe_training", SNAPSHOT, size - SPECIAL_TOKENS, PATTERNS[split])
        shared = {left + right for left, right in merges} & set(json.loads(theirs.output))
        agree(len(shared) > 0.98 * len(merges), "the pieces of rustbpe, beyond its other order of ties")
        report(task, ours, "rustbpe", theirs)

        theirs = peer(folder, "training_alone", split, SNAPSHOT, size - SPECIAL_TOKENS)
        agree(json.loads(theirs.output)["merges"] == merges, "the merges of BpeTrainer")
        report(task, ours, "`tokenizers` `BpeTrainer`", theirs)
