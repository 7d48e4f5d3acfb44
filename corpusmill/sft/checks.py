"""Comparisons made before encoding: with the reference engine, and with what inference will use."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from corpusmill.core.counts import Tally
from corpusmill.core.errors import warn
from corpusmill.core.snapshots import Snapshot
from corpusmill.sft.examples import read_chats
from corpusmill.sft.markers import Markers
from corpusmill.sft.templates import Template
from corpusmill.tokens.tokenizer import Tokenizer, on_fast_engine

_SAMPLE_CHATS = 32  # of each source
_SAMPLE_CHARACTERS = 2000  # of each chat
_LOADED_AS_SAVED = (None, "PreTrainedTokenizerFast", "TokenizersBackend")


def on_checked_engine(markers: Markers, template: Template, snapshots: Iterable[Snapshot]) -> Markers:
    """Move to the fast engine, if it agrees with the reference on rendered chats."""
    if markers.tokenizer.kind != "huggingface":
        return markers
    sample = []
    for snapshot in snapshots:
        chats = read_chats(snapshot.head(_SAMPLE_CHATS).pieces[0], Tally())
        sample += template.render(chats["turns"].combine_chunks(), Tally()).texts.to_pylist()
    # Tokenizers differ most in what they do to white space beside a marker.
    sample += [f"a{gap}{alias}{gap}b" for alias in markers.aliases.values() for gap in ("", " ", " \n")]
    return replace(markers, tokenizer=on_fast_engine(markers.tokenizer, sample))


def warn_if_auto_tokenizer_differs(tokenizer: Tokenizer, snapshots: Iterable[Snapshot]) -> None:
    """A model's own class in `transformers` rebuilds the tokenizer, and may ignore part of tokenizer.json."""
    if tokenizer.kind != "huggingface" or tokenizer.config.get("tokenizer_class") in _LOADED_AS_SAVED:
        return
    from transformers import AutoTokenizer

    texts = [text[:_SAMPLE_CHARACTERS] for snapshot in snapshots for text in snapshot.sample(_SAMPLE_CHATS)]
    texts = [text for text in texts if not any(marker in text for marker in tokenizer.markers)]
    texts.append(" Steps:\n\n1. Add  1234 \n")
    try:
        auto = AutoTokenizer.from_pretrained(Path(tokenizer.path).resolve(), trust_remote_code=False)
        theirs = auto(texts, add_special_tokens=False, verbose=False)["input_ids"]
    except Exception:  # it needs the model's own code, so there is nothing to compare with
        return
    if theirs != tokenizer.encode(texts).to_lists():
        warn(
            f"{tokenizer.path}: AutoTokenizer splits some text differently from the tokenizer.json there, "
            "which this data follows. At inference, load it with PreTrainedTokenizerFast.from_pretrained."
        )
