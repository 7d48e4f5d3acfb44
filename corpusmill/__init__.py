"""Build reproducible training data for small language models.

docs/reference/custom.md describes these names.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from corpusmill.api import CorpusmillError, Document, Drop, Project, Tokenizer, Verification, read

__all__ = ["CorpusmillError", "Document", "Drop", "Project", "Tokenizer", "Verification", "read"]


def __getattr__(name: str) -> Any:
    """Import the API only when it is asked for, since every stage imports this package."""
    if name not in __all__:
        raise AttributeError(f"module 'corpusmill' has no attribute {name!r}")
    from importlib import import_module

    return getattr(import_module("corpusmill.api"), name)


def __dir__() -> list[str]:
    return __all__
