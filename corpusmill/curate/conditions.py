"""Drop documents whose columns don't meet `where`."""

import json
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from corpusmill.core.documents import column_values
from corpusmill.core.where import where_failures
from corpusmill.curate.rule import QUOTED_CHARS, Batch, Failure, Findings, found


def conditions(where: Mapping[str, Any], batch: Batch) -> Findings:
    for name, condition in where.items():
        failed = np.array([reason is not None for reason in where_failures(batch.table, {name: condition})])
        yield Failure(f"where_{name}", failed, found(partial(_quoted, column_values(batch.table, name))))


def _quoted(values: list[Any], place: int) -> str:
    return json.dumps(values[place], ensure_ascii=False)[:QUOTED_CHARS]
