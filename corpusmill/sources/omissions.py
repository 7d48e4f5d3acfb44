"""Warn of what a source left out, and of the files that could be read in another way."""

from corpusmill.core.counts import Tally
from corpusmill.core.errors import warn
from corpusmill.core.where import NOT_A_NUMBER
from corpusmill.sources.rows import UNLISTED

_WARNINGS = {
    "secret": "left out, for a private key or an access token (`secrets: keep` keeps them)",
    "bad_row": "left out as bad rows",
    "pdf_without_text": "left out, as PDFs without text that can be read (they need OCR, as a scan does)",
    "pdf_with_unread_pages": "read only in part, as PDFs with pages without text (a scan needs OCR first)",
    "page_too_large": "left out, as pages past the limit of size",
    "page_too_deep": "left out, as pages past the limit of nesting",
    "undecodable_page": "left out, as responses that can't be unpacked",
    "skipped_binary": "skipped, as not text",
    "skipped_ignored": "skipped, as .gitignore lists them (`gitignore: false` reads them)",
    "skipped_dvcignored": "skipped, as DVC does not watch what .dvcignore lists, nor another DVC project",
    "raw_html": "read with their markup (`html: main_text` takes a page's text; `format: text` keeps all)",
    "raw_json": "read as prose, but look like JSON (set `format` to json or to text)",
    "raw_markup": "read as prose, but are XML, RTF, mail or the like (convert them, or set `format: text`)",
    "raw_table": "read as prose, but look like tables (set `format` to csv or to text)",
    "json_columns": "read as one document, but may be a table saved by columns (set `rows_field` to the "
    "list of texts, or name the file .jsonl if they are paragraphs)",
    "list_in_cell": "hold texts such as ['a', 'b'], which stay as typed (to join them as paragraphs, save "
    "the table as JSON Lines or parquet)",
    "end_markers": "hold end-of-text markers, such as <|endoftext|> (set `separator` to cut them there)",
    "quotation_marks": "have quotation marks that can be read in two ways (set `quoting`)",
    "iso_2022": "read as UTF-8, but hold the escapes of ISO-2022 (set `encoding`, as to iso-2022-jp)",
    "two_encodings": "valid in UTF-8 as well as in `encoding`, which wins only in a source of one file",
}
_NOT_A_NUMBER = "left out, as `where` found text that is no plain number (write 1200.5, not 1,200.5)"
_ROUTINE = ("blank", "empty_file", "past_max_documents", "joined_into_chat", "other_branch", *UNLISTED)


def warn_of_omissions(tally: Tally, doubts: Tally, setting: str) -> None:
    counts, listed = tally.dropped + tally.noted + doubts.noted, tally.listed | doubts.listed
    not_numbers = {kind: _NOT_A_NUMBER for kind in sorted(counts) if kind.endswith(NOT_A_NUMBER)}
    for kind, what in (_WARNINGS | not_numbers).items():
        if count := counts[kind]:
            warn(f"{setting}: {count} {what}: {'; '.join(listed[kind][:5])}{'; ...' * (count > 5)}")
    others = sorted(kind for kind in +tally.dropped if kind not in (*_WARNINGS, *_ROUTINE))
    if chats := [f"{tally.dropped[kind]} {kind}" for kind in others if not kind.startswith("where_")]:
        warn(f"{setting}: chats left out: {', '.join(chats)}. docs/reference/chat.md explains each reason.")
