"""Read files, sources and tokenizers from Python. The package `corpusmill` exports these names."""

from collections.abc import Iterable, Iterator
from contextlib import chdir
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import ValidationError

from corpusmill.chat.documents import each_document
from corpusmill.core import layout
from corpusmill.core.documents import Document as Document
from corpusmill.core.documents import Drop as Drop
from corpusmill.core.errors import CorpusmillError as CorpusmillError
from corpusmill.core.errors import naming_extras
from corpusmill.core.snapshots import open_snapshot
from corpusmill.settings.base import explain, refuse, suggestion
from corpusmill.settings.inputs import LocalSource
from corpusmill.settings.params import load_params

if TYPE_CHECKING:
    from corpusmill.verify.run import Result

_READ = "corpusmill.read"


def read(path: str | PathLike[str], **source_settings: Any) -> Iterator[Document]:
    """Yield the documents of a file or folder, as a local source with these settings would hold them."""
    from corpusmill.readers.local import read_path

    listed = {
        key: list(value) if isinstance(value, tuple) else value for key, value in source_settings.items()
    }
    try:
        # A placeholder for the path: its checks exist for DVC's sake, and `read` takes any path.
        settings = LocalSource.model_validate(listed | {"path": "any"})
    except ValidationError as error:
        refuse([explain(detail, LocalSource) for detail in error.errors()], _READ)
    tables = read_path(settings.model_copy(update={"path": str(Path(path).expanduser())}).at(_READ))

    def documents() -> Iterator[Document]:
        try:
            with naming_extras(f"Reading {path}"):
                for table in tables:
                    yield from each_document(table)
        except CorpusmillError as error:
            raise CorpusmillError(str(error).removeprefix("params.yaml: ")) from None

    return documents()


class Tokenizer:
    """A tokenizer that gives the pipeline's ids: a typed marker stays text, and no BOS or EOS is added."""

    def __init__(self, path: str | PathLike[str]) -> None:
        from corpusmill.tokens.tokenizer import load_tokenizer

        with naming_extras(f"The tokenizer {path}"):
            self._tokenizer = load_tokenizer(Path(path))

    @property
    def vocab_size(self) -> int:
        """The number of entries, special tokens included."""
        return self._tokenizer.vocab_size

    @property
    def bos_id(self) -> int:
        """The id that starts a window."""
        return self._tokenizer.bos_id

    @property
    def eos_id(self) -> int:
        """The id that ends a document."""
        return self._tokenizer.eos_id

    def encode(self, text: str) -> list[int]:
        """Return the ids of one text."""
        return self.encode_batch([text])[0]

    def encode_batch(self, texts: Iterable[str]) -> list[list[int]]:
        """Return the ids of each text."""
        batch = list(texts)
        if isinstance(texts, str) or not all(isinstance(text, str) for text in batch):
            raise TypeError("`encode` takes one text, and `encode_batch` a list of them.")
        return self._tokenizer.encode(batch).to_lists()

    def decode(self, ids: Iterable[int]) -> str:
        """Return the text that these ids stand for."""
        tokens = [int(token) for token in ids]
        for token in tokens:
            if not 0 <= token < self.vocab_size:
                raise CorpusmillError(
                    f"{token} is no id of {self._tokenizer.path}, which has {self.vocab_size} entries."
                )
        return self._tokenizer.decode(tokens)


@dataclass(frozen=True)
class Verification:
    """The findings of `corpusmill verify`, which count as true if that command would succeed."""

    checks: "list[Result]"

    @property
    def failures(self) -> "list[Result]":
        """The checks that failed."""
        return [check for check in self.checks if check.status == "failed"]

    @property
    def ok(self) -> bool:
        """Whether at least one check passed, and none failed."""
        return not self.failures and any(check.status == "passed" for check in self.checks)

    def __bool__(self) -> bool:
        return self.ok


class Project:
    """A folder with a params.yaml. Each call reads the files as they are then."""

    def __init__(self, root: str | PathLike[str] = ".") -> None:
        self.root = Path(root).expanduser().resolve()
        load_params(self.root / layout.PARAMS)

    @property
    def user(self) -> Any:
        """The `user` section of params.yaml."""
        return load_params(self.root / layout.PARAMS).user

    def documents(self, name: str) -> Iterator[Document]:
        """Yield the documents of a source of any kind in order, reading a few MB at a time."""
        names = load_params(self.root / layout.PARAMS).sources.names()
        if name not in names:
            raise CorpusmillError(f"params.yaml has no source {name!r}. {suggestion(name, names)}")
        snapshot = open_snapshot(self.root / layout.snapshot_path(name))
        return (document for piece in snapshot.pieces for document in each_document(piece.read()))

    def tokenizer(self, path: str | PathLike[str] = layout.TOKENIZER) -> Tokenizer:
        """Load any tokenizer that a `tokenizer` setting takes, by its path from the root."""
        return Tokenizer(self.root / path)

    def verify(self, *names: str) -> Verification:
        """Check the named outputs, or all that are here. It changes the working directory while it runs."""
        from corpusmill.verify.run import verify

        with chdir(self.root):
            return Verification(list(verify(load_params(), names)))
