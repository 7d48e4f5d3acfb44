"""`pretrained`: published tokenizers."""

import re

from pydantic import field_validator

from corpusmill.project.kinds.base import Kind, Product, Stage
from corpusmill.project.settings.base import HUB_REPO


class PretrainedSettings(Kind):
    STAGES = (Stage(name="pretrained", outs=("data/pretrained/{name}",)),)
    PRODUCT = Product(name="pretrained/{name}", reader="tokenizer", reported="settings")

    repo: str
    """A model on the Hub, as `OWNER/NAME`."""
    revision: str = "main"
    """A branch, a tag or a commit."""

    @field_validator("repo")
    @classmethod
    def _names_a_model(cls, repo: str) -> str:
        if not HUB_REPO.fullmatch(repo):
            raise ValueError(
                "a model is named OWNER/NAME, as on its page. For a folder, set a `tokenizer` to its path."
            )
        return repo

    @field_validator("revision")
    @classmethod
    def _names_a_revision(cls, revision: str) -> str:
        if not re.fullmatch(r"\S+", revision):
            raise ValueError("that is no commit, tag or branch. Name one, or remove it.")
        return revision
