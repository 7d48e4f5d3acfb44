"""Train a byte-level BPE with the vocabulary and merges of `BpeTrainer`, and save it for `transformers`."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer as HuggingFaceTokenizer
from tokenizers import decoders, models, processors

from corpusmill.core.arrays import as_text_array
from corpusmill.core.errors import CorpusmillError, budget_missed
from corpusmill.core.files import atomic_folder, write_bytes, write_json
from corpusmill.core.markers import USUAL_NAMES
from corpusmill.core.merging import Merge
from corpusmill.core.snapshots import Snapshot
from corpusmill.tokens.chat_templates import chat_template_for
from corpusmill.tokens.merges import ALPHABET, learn_merges
from corpusmill.tokens.split_words import count_words
from corpusmill.tokens.splits import pre_tokenizer
from corpusmill.tokens.tokenizer import Tokenizer, load_tokenizer

_UNKNOWN = "<|unk|>"


def train_tokenizer(
    text: Snapshot,
    folder: Path,
    *,
    vocab_size: int,
    special_tokens: list[str],
    meanwhile: Callable[[], object] = lambda: None,
    split: str = "gpt2",
    may_be_smaller: bool = False,
    fast: bool = True,
) -> tuple[Tokenizer, NDArray[np.int64]]:
    """Train, and save to `folder`. Return the tokenizer and each token's count in the text.

    `meanwhile` is other work, which is done in a thread once the trainer leaves cores idle.
    With `may_be_smaller`, a text that can't fill `vocab_size` gives as many entries as it can.
    `fast` is passed to `load_tokenizer`.
    """
    fixed = len(special_tokens) + len(ALPHABET)
    with ThreadPoolExecutor(1) as beside:
        jobs = []
        merges, counts = learn_merges(
            text, vocab_size - fixed, split, lambda: jobs.append(beside.submit(meanwhile))
        )
        jobs[0].result()
    entries = [*special_tokens, *ALPHABET, *(left + right for left, right in merges)]
    if len(entries) < vocab_size and not may_be_smaller:
        raise budget_missed("tokenizer.vocab_size", vocab_size, len(entries), "entries")
    if spelled := set(special_tokens).intersection(entries[len(special_tokens) :]):
        raise CorpusmillError(
            f"params.yaml: tokenizer.special_tokens has {min(spelled)!r}, which is also a token of ordinary "
            "text. Write it like `<|name|>`."
        )
    with atomic_folder(folder) as unfinished:
        _save(unfinished, entries, merges, special_tokens, split)
        tokenizer = load_tokenizer(unfinished, sample=text.sample() if fast else (), fast=fast)
    return tokenizer, np.pad(counts, (len(special_tokens), 0))


def bytes_per_token(tokenizer: Tokenizer, texts: list[str], *, split: str | None = None) -> float:
    """Given the `split` that the tokenizer was trained with, each distinct word is encoded only once."""
    if split is None:
        tokens = len(tokenizer.encode(texts).ids)
    else:
        counted = count_words(as_text_array(texts), split)
        tokens = int(counted.counts @ tokenizer.encode(counted.words).lengths)
    return round(sum(len(text.encode()) for text in texts) / tokens, 4)


def _save(
    folder: Path, entries: list[str], merges: list[Merge], special_tokens: list[str], split: str
) -> None:
    vocab = {entry: token for token, entry in enumerate(entries)}
    tokenizer = HuggingFaceTokenizer(models.BPE(vocab, merges, unk_token=_UNKNOWN))
    tokenizer.pre_tokenizer = pre_tokenizer(split)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.post_processor = processors.ByteLevel(trim_offsets=False)
    tokenizer.add_special_tokens(special_tokens)
    write_bytes(folder / "tokenizer.json", tokenizer.to_str(pretty=True).encode())
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "clean_up_tokenization_spaces": False,
        "unk_token": _UNKNOWN,
    }
    for role, names in USUAL_NAMES.items():
        if present := [name for name in names if name in special_tokens]:
            config[f"{role}_token"] = present[0]
    write_json(folder / "tokenizer_config.json", config)
    if template := chat_template_for(special_tokens):
        write_bytes(folder / "chat_template.jinja", template.encode())
