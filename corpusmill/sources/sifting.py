"""What is done to a batch after reading, on any core or node: `where`, main text, the search for secrets."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from corpusmill.core.arrays import as_text_array, to_arrow
from corpusmill.core.documents import COLUMN_PREFIX, column_names
from corpusmill.core.where import NOT_A_NUMBER, where_failures
from corpusmill.sources.options import ReadOptions
from corpusmill.sources.pages import UnusablePage, page_text
from corpusmill.sources.rows import UNLISTED, Batch, place
from corpusmill.sources.secrets import rows_with_secrets
from corpusmill.sources.text_files import prose_rows


def sifted(options: ReadOptions, batch: Batch) -> Batch:
    """Changes the batch in place, so that its pages are freed."""
    if not batch.tables:
        return batch
    [table] = batch.tables
    failures = where_failures(table, options.where) if options.where else []
    dropped = {row: reason for row, reason in enumerate(failures) if reason}
    only_in_where = set(column_names(table)) - batch.own_columns - set(options.columns or ())
    table = table.drop_columns([COLUMN_PREFIX + name for name in only_in_where])
    if batch.pages:
        texts = table["text"].to_pylist()
        for row in batch.pages.keys() - dropped:
            try:
                texts[row] = page_text(batch.pages[row], options)
            except UnusablePage as error:
                dropped[row] = str(error)
        table, batch.pages = table.set_column(0, "text", as_text_array(texts)), {}
    if options.drop_secrets:
        dropped = dict.fromkeys(rows_with_secrets(table), "secret") | dropped
    for row, reason in sorted(dropped.items()):
        batch.tally.drop(reason)
        if reason.endswith(NOT_A_NUMBER) or not (reason in UNLISTED or reason.startswith("where_")):
            batch.tally.name(reason, place(table["file"][row].as_py(), table["line"][row].as_py()))
    if batch.page_rows and (options.section_chars or options.separator):
        table = _cut_pages(table, [row for row in range(len(table)) if row not in dropped], batch, options)
    elif dropped:
        table = table.take(to_arrow(np.delete(np.arange(len(table)), list(dropped))))
    batch.tables = [table]
    return batch


def _cut_pages(table: pa.Table, rows: list[int], batch: Batch, options: ReadOptions) -> pa.Table:
    """These rows, with each page among them in sections. A section counts as a row read."""
    options = replace(options, drop_secrets=False)  # the pages were searched whole
    texts, origins = [], []
    for row in rows:
        sections = [table["text"][row].as_py()]
        if row in batch.page_rows:
            sections = [str(section) for _, section in prose_rows(sections.copy, options)]
            batch.tally.read += max(0, len(sections) - 1)
            batch.tally.drop("blank", not sections)
        texts += sections
        origins += [row] * len(sections)
    return table.take(to_arrow(np.array(origins, np.int64))).set_column(0, "text", as_text_array(texts))
