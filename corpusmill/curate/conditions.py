"""Drop documents whose columns don't meet `where`."""

import json
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from corpusmill.core.documents import column_values
from corpusmill.core.errors import warn
from corpusmill.core.where import NOT_A_NUMBER, where_failures
from corpusmill.curate.rule import QUOTED_CHARS, Batch, Failure, Findings, found


def conditions(where: Mapping[str, Any], batch: Batch) -> Findings:
    for name, condition in where.items():
        reasons = where_failures(batch.table, {name: condition})
        details = found(partial(_quoted, column_values(batch.table, name)))
        for reason in sorted(set(filter(None, reasons))):
            yield Failure(reason, np.array([each == reason for each in reasons]), details)


def warn_of_non_numbers(dropped: Mapping[str, int], setting: str) -> None:
    for reason, count in dropped.items():
        if reason.endswith(NOT_A_NUMBER):
            warn(
                f"{setting}.where dropped {count} documents as {reason}, for text that is no plain number. "
                "Write 1200.5, not 1,200.5."
            )


def _quoted(values: list[Any], place: int) -> str:
    return json.dumps(values[place], ensure_ascii=False)[:QUOTED_CHARS]
