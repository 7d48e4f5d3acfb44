"""The files that `dvc plots` draws."""

import csv
import io
from collections.abc import Mapping, Sequence
from pathlib import Path

from corpusmill.core.files import write_bytes


def write_plot(path: Path, rows: Sequence[Mapping[str, object]]) -> None:
    text = io.StringIO()
    writer = csv.DictWriter(text, rows[0], lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    write_bytes(path, text.getvalue().encode())
