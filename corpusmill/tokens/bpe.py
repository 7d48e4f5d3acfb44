"""Train a byte-level BPE with the vocabulary and merges of `BpeTrainer`, and save it for `transformers`."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer as HuggingFaceTokenizer
from tokenizers import decoders, models, processors

from corpusmill.core.byte_level import byte_characters
from corpusmill.core.errors import budget_missed
from corpusmill.core.files import atomic_folder, write_bytes, write_json
from corpusmill.core.markers import USUAL_NAMES
from corpusmill.core.snapshots import Piece, Snapshot
from corpusmill.tokens.chat_templates import chat_template_for
from corpusmill.tokens.merges import Merge, learn_merges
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
) -> tuple[Tokenizer, NDArray[np.int64]]:
    """Train, and save to `folder`. Return the tokenizer and each token's count in the text.

    `meanwhile` is other work, which is done beside the trainer if that leaves a core idle.
    With `may_be_smaller`, a text that can't fill `vocab_size` gives as many entries as it can.
    """
    fixed = len(special_tokens) + 256
    merges = learn_merges(text, vocab_size - fixed, meanwhile, split=split)
    with atomic_folder(folder) as unfinished:
        _save(unfinished, merges, special_tokens, split)
        tokenizer = load_tokenizer(unfinished, sample=text.sample())
        counts = np.zeros(tokenizer.vocab_size, np.int64)
        for piece_counts in text.map(partial(_count_tokens, tokenizer), "counting tokens"):
            counts += piece_counts
        # Merges past the last one in use joined pairs that the text doesn't have.
        reached = max(fixed, int(np.flatnonzero(counts)[-1]) + 1)
        if reached < vocab_size:
            if not may_be_smaller:
                raise budget_missed("tokenizer.vocab_size", vocab_size, reached, "entries")
            _save(unfinished, merges[: reached - fixed], special_tokens, split)
            tokenizer = load_tokenizer(unfinished, sample=text.sample())
    return tokenizer, counts[:reached]


def bytes_per_token(tokenizer: Tokenizer, texts: list[str]) -> float:
    return round(sum(len(text.encode()) for text in texts) / len(tokenizer.encode(texts).ids), 4)


def _count_tokens(tokenizer: Tokenizer, piece: Piece) -> NDArray[np.int64]:
    return np.bincount(tokenizer.encode(piece.texts()).ids, minlength=tokenizer.vocab_size)


def _save(folder: Path, merges: list[Merge], special_tokens: list[str], split: str) -> None:
    characters = byte_characters()
    pairs = [
        (a.decode("latin-1").translate(characters), b.decode("latin-1").translate(characters))
        for a, b in merges
    ]
    entries = dict.fromkeys([*special_tokens, *sorted(characters), *(left + right for left, right in pairs)])
    vocab = {entry: token for token, entry in enumerate(entries)}
    tokenizer = HuggingFaceTokenizer(models.BPE(vocab, pairs, unk_token=_UNKNOWN))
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
