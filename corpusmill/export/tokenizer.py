"""Give the export of a chat set the tokenizer and the template that made it."""

import json
from pathlib import Path

from corpusmill.chat.rendering import chat_template_for, templates_of
from corpusmill.core.errors import CorpusmillError
from corpusmill.settings.base import REQUIRED_MARKERS
from corpusmill.settings.params import Output
from corpusmill.sft.store import read_manifest
from corpusmill.tokens.tokenizer import load_tokenizer

# With these keys `transformers` would run a model's own code, or take another template.
_LEFT_OUT = ("auto_map", "chat_template", "tokenizer_file")


def tokenizer_files(chat_set: Output) -> dict[str, bytes]:
    """Return the files of a folder that `AutoTokenizer` loads, by name."""
    manifest, tokenizer = (
        read_manifest(chat_set.path),
        load_tokenizer(Path(str(chat_set.tokenizer)), fast=False),
    )
    if tokenizer.sha256 != manifest["tokenizer_sha256"]:
        raise CorpusmillError(
            f"{tokenizer.path} has changed since {chat_set.path.as_posix()} was built. "
            "Run `corpusmill build`."
        )
    config = {key: value for key, value in tokenizer.config.items() if key not in _LEFT_OUT}
    if tokenizer.kind == "sentencepiece":
        files = {"tokenizer.model": tokenizer.definition}
    else:
        files = {"tokenizer.json": tokenizer.definition}
        # A model's own class may set parts of tokenizer.json aside, and split text otherwise.
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
    if (name := manifest["template"]) in REQUIRED_MARKERS:
        others = {
            marker for other, markers in REQUIRED_MARKERS.items() if other != name for marker in markers
        }
        config["chat_template"] = chat_template_for(
            [each for each in tokenizer.markers if each not in others]
        )
    else:
        named = [{"name": key, "template": text} for key, text in templates_of(tokenizer).items()]
        config["chat_template"] = named if len(named) > 1 else named[0]["template"]
    return files | {"tokenizer_config.json": (json.dumps(config, indent=2, sort_keys=True) + "\n").encode()}
