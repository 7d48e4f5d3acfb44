"""One document as a Python object, for the API and for users' scripts."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from corpusmill.core.documents import DOCUMENTS, columns_by_row
from corpusmill.core.turns import Turn


@dataclass(frozen=True)
class Document:
    text: str
    file: str
    line: int  # from 1: where it starts, or its row in a table. 0 for a whole file
    turns: list[Turn] | None = None  # of a chat
    columns: dict[str, Any] = field(default_factory=dict)


def each_document(table: pa.Table) -> Iterator[Document]:
    return map(Document, *(table[name].to_pylist() for name in DOCUMENTS.names), columns_by_row(table))
