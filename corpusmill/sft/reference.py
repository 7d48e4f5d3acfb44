"""A tokenizer's chat template as `transformers` loads and applies it: what a model will be served."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from corpusmill.core.errors import CorpusmillError, first_line
from corpusmill.sft.forms import Conversation
from corpusmill.tokens.tokenizer import Tokenizer

TODAY = datetime(2025, 1, 1)  # for templates that print the date: equal settings must give equal bytes


def templates_of(tokenizer: Tokenizer) -> dict[str, str]:
    """By name. `transformers` takes `tool_use` for a chat with tools, if there is one, and else `default`."""
    found = tokenizer.config.get("chat_template")
    if isinstance(found, list):
        named: dict[Any, Any] = {
            entry.get("name"): entry.get("template") for entry in found if isinstance(entry, dict)
        }
    else:
        named = {"default": found}
    if (file := Path(tokenizer.path, "additional_chat_templates", "tool_use.jinja")).is_file():
        named["tool_use"] = file.read_text("utf-8-sig", "replace")
    return {name: named[name] for name in ("default", "tool_use") if isinstance(named.get(name), str)}


def token_variables(tokenizer: Tokenizer) -> dict[str, str]:
    """`bos_token` and the like. A SentencePiece model names them itself."""
    names = {token: name for name, token in tokenizer.markers.items()}
    own = tokenizer.roles if tokenizer.kind == "sentencepiece" else {}
    extra = tokenizer.config.get("extra_special_tokens")
    configured = (extra if isinstance(extra, dict) else {}) | tokenizer.config
    return {f"{role}_token": names[token] for role, token in own.items() if token in names} | {
        key: name for key, name in configured.items() if key.endswith("_token") and isinstance(name, str)
    }


@contextmanager
def reference_for(tokenizer: Tokenizer) -> Iterator[Any]:
    """The tokenizer as `transformers` loads it, on our fixed date. Of SentencePiece, only the template."""
    from unittest.mock import patch

    import tokenizers
    from transformers import PreTrainedTokenizerFast
    from transformers.utils import chat_template_utils

    try:
        if tokenizer.kind == "huggingface":
            reference = PreTrainedTokenizerFast.from_pretrained(Path(tokenizer.path).resolve())
        else:
            empty = tokenizers.Tokenizer(tokenizers.models.BPE())
            given = token_variables(tokenizer) | {"chat_template": templates_of(tokenizer)}
            reference = PreTrainedTokenizerFast(tokenizer_object=empty, **given)
    except Exception as error:  # the compiled library raises bare Exceptions
        raise CorpusmillError(
            f"{tokenizer.path}: transformers can't load it ({first_line(error)}), so its chat template "
            "can't be checked. Mend the folder, or choose chatml or tags."
        ) from None
    with patch.object(chat_template_utils, "datetime", SimpleNamespace(now=lambda: TODAY)):
        yield reference


def applied(reference: Any, chat: Conversation, **options: Any) -> Any:
    given = {"tools": chat.tools, "return_dict": False, "tokenizer_kwargs": {"verbose": False}}
    return reference.apply_chat_template(chat.messages, **given, **options, **chat.args)
