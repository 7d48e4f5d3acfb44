"""Comparisons made before encoding: with the reference engine, and with what inference will use."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from corpusmill.core.arrays import Ragged, to_arrow
from corpusmill.core.errors import CorpusmillError, first_line, warn
from corpusmill.core.snapshots import Snapshot
from corpusmill.sft import cleaning
from corpusmill.sft.forms import Form, conversation_of, in_form
from corpusmill.sft.markers import Markers
from corpusmill.sft.own_template import OwnTemplate
from corpusmill.sft.reference import applied, reference_for
from corpusmill.sft.templates import Rendered, Template
from corpusmill.tokens.tokenizer import Tokenizer, on_fast_engine

_SAMPLE_CHATS = 32  # of each source
_SAMPLE_CHARACTERS = 2000  # of each chat
_LOADED_AS_SAVED = (None, "PreTrainedTokenizerFast", "TokenizersBackend")


def sample_of(snapshots: Iterable[Snapshot]) -> pa.Table:
    """Chats spread over each source's first piece, and as many of those with tools, reasoning or the like."""
    tables = []
    for snapshot in snapshots:
        documents = snapshot.pieces[0].read(["text", "turns", "chat"])
        structured = np.flatnonzero(documents["chat"].is_valid().to_pylist())
        rows = np.union1d(
            *(some[:: 1 + len(some) // _SAMPLE_CHATS] for some in (np.arange(len(documents)), structured))
        )
        chats, _ = cleaning.chats_in(documents.take(to_arrow(rows)))
        tables.append(cleaning.with_true_targets(chats.filter(chats["turns"].is_valid()))[0])
    return pa.concat_tables(tables)


def on_checked_engine(markers: Markers, sample: Rendered) -> Markers:
    """Move to the fast engine, if it agrees with the reference on rendered chats."""
    if markers.tokenizer.kind != "huggingface":
        return markers
    # Tokenizers differ most in what they do to white space beside a marker.
    beside = [f"a{gap}{alias}{gap}b" for alias in markers.aliases.values() for gap in ("", " ", " \n")]
    return replace(markers, tokenizer=on_fast_engine(markers.tokenizer, sample.texts.to_pylist() + beside))


def compare_with_transformers(
    tokenizer: Tokenizer,
    markers: Markers,
    template: Template,
    chats: pa.Table,
    rendered: Rendered,
    ids: Ragged,
) -> None:
    """Stop unless `apply_chat_template` gives the sample the same text, and the same ids.

    It takes a typed marker for a marker, so for such a chat only the text is compared.
    """
    records = cleaning.records_of(chats.take(to_arrow(rendered.rows)))
    each = zip(records, rendered.forms.tolist(), rendered.texts.to_pylist(), ids.to_lists(), strict=True)
    with reference_for(tokenizer) as reference:
        for record, form, text, ours in each:
            chat = conversation_of(record["turns"], {}, {})
            if isinstance(template, OwnTemplate):
                chat = in_form(record["turns"], record, template.args, Form(form))
            compares_ids = tokenizer.kind == "huggingface" and not any(
                name in text for name in markers.aliases
            )
            for name, alias in markers.aliases.items():
                text = text.replace(alias, name)
            try:
                same = applied(reference, chat, tokenize=compares_ids) == (ours if compares_ids else text)
                problem = f"gives other {'ids' if compares_ids else 'text'}"
            except Exception as error:  # a template can raise anything
                same, problem = False, f"fails ({first_line(error)})"
            if not same:
                raise CorpusmillError(
                    f"params.yaml: {markers.setting}.template is tokenizer, but with {tokenizer.path}, "
                    f"apply_chat_template {problem} for the chat that ends "
                    f"{record['turns'][-1]['content'][-60:]!r}. The data would not be what the model is "
                    "served. Check that the folder's tokenizer.json and tokenizer_config.json agree, or "
                    "choose chatml or tags."
                )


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
