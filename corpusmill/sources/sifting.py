"""What is done to a batch after reading, on any core or node: `where`, main text, the search for secrets."""

import numpy as np

from corpusmill.core.arrays import as_text_array, to_arrow
from corpusmill.core.documents import COLUMN_PREFIX, column_names
from corpusmill.core.where import NOT_A_NUMBER, where_failures
from corpusmill.sources.options import ReadOptions
from corpusmill.sources.pages import UnusablePage, page_text
from corpusmill.sources.rows import UNLISTED, Batch, place
from corpusmill.sources.secrets import rows_with_secrets


def sifted(options: ReadOptions, batch: Batch) -> Batch:
    """Changes the batch in place, so that its pages are freed."""
    if not batch.tables:
        return batch
    [table] = batch.tables
    failures = where_failures(table, options.where) if options.where else []
    dropped = {row: reason for row, reason in enumerate(failures) if reason}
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
    if dropped:
        table = table.take(to_arrow(np.delete(np.arange(len(table)), list(dropped))))
    unwanted = (
        set(column_names(table)) - batch.own_columns - set(options.columns or ())
    )  # only `where` names them
    batch.tables = [table.drop_columns([COLUMN_PREFIX + name for name in unwanted])]
    return batch
