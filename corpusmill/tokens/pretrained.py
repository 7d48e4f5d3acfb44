"""Fetch a published tokenizer's files, and none of the model's weights or code."""

import shutil
from pathlib import Path

from corpusmill.core.errors import CorpusmillError
from corpusmill.core.files import atomic_folder
from corpusmill.hub.cached_models import cached_model
from corpusmill.tokens.definitions import TWO_PARTS

_DEFINITIONS = ("tokenizer.json", "tokenizer.model", "spiece.model", "sentencepiece.bpe.model")
_CONFIGURATION = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "additional_chat_templates/tool_use.jinja",
    "config.json",  # `AutoTokenizer` finds the tokenizer's class by it
)


def download_tokenizer(
    repo: str, revision: str, folder: Path, *, setting: str, commit: str | None = None
) -> str:
    """Copy the files to `folder`, through the Hugging Face cache. Return the commit they came from.

    `commit` is what an earlier run found for `revision`, which is then not resolved again.
    """
    chosen: list[str] = []

    def choose(names: list[str]) -> list[str]:
        if any(name in names for name in _DEFINITIONS):
            wanted = [*_DEFINITIONS, *_CONFIGURATION]
        elif all(name in names for name in TWO_PARTS):
            wanted = [*TWO_PARTS, "added_tokens.json", *_CONFIGURATION]
        else:
            raise CorpusmillError(
                f"params.yaml: {setting}: {repo} has no tokenizer.json, no SentencePiece model, and no "
                f"vocab.json with merges.txt. Choose another {setting}.repo."
            )
        chosen[:] = (name for name in wanted if name in names)
        return chosen

    if cached := cached_model(repo, commit or revision, choose):  # which lists no branch, only commits
        commit = commit or revision
    else:
        from corpusmill.hub.models import download_model

        cached, commit = download_model(repo, revision, choose, setting=setting, commit=commit)
    with atomic_folder(folder) as unfinished:
        for name in chosen:
            (unfinished / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(cached / name, unfinished / name)
    return commit
