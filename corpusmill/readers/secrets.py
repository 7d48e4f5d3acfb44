"""Recognise private keys, tokens and database passwords by their shapes, since a model can recite them."""

import re
from collections.abc import Iterable

import pyarrow as pa
import pyarrow.compute as pc

from corpusmill.core.arrays import as_text_array
from corpusmill.core.documents import COLUMN_PREFIX, column_names, column_values
from corpusmill.core.urls import TOKENS
from corpusmill.readers.junk import rows_found

# What may stand between a key's lines: its headers, and the quotes and escapes of source code.
_BETWEEN = r"""(?:\\[nr]|b["']|(?:Proc-Type|DEK-Info|Version|Comment|Charset):[^\n\\]*|\W)*"""
_DATABASE = (
    r"\b(?:postgres(?:ql)?|mysql|mariadb|mongodb|rediss?|amqps?|mssql|sqlserver|oracle|clickhouse|snowflake)"
    r"(?:\+\w+)?://"
)
_SHAPES = (
    # A key's first line alone is only talk about keys, so some of its body must follow.
    r"-----BEGIN [A-Z0-9 ]*PRIVATE KEY[A-Z ]*-----"
    rf"{_BETWEEN}(?:[A-Za-z0-9+/]{{16}}|[A-Za-z0-9+/=]+{_BETWEEN}-----END)",
    r"PuTTY-User-Key-File-[23]: [a-z]",
    r"AGE-SECRET-KEY-1[A-Z0-9]{58}",
    r"(?i:aws_secret_access_key)[\"' ]*[=:][\"' ]*[A-Za-z0-9+/]{40}",
    *TOKENS,
    _DATABASE + r"""[^\s:/@]*:[^\s/@"'`]+@\w""",
)
_SECRET = "|".join(_SHAPES)
# These have the shape of a secret, and are none: the keys in AWS's manuals, and a database's password that
# is a variable, a blank to fill in, a stock word, or the user's name again.
_EXAMPLE = re.compile(
    r"(?:AKIA|ASIA)[A-Z0-9]{9}EXAMPLE|"
    r"(?i:aws_secret_access_key)[\"' ]*[=:][\"' ]*[A-Za-z0-9+/]{30}EXAMPLEKEY|"
    + _DATABASE
    + r"([^\s:/@]*):(?:(?:[$<{\[(*]|%[s(]|#\{)[^\s/@]*|\1|[xX.…]+|(?i:(?:my|your|db)?[_-]?(?:pass|pwd?|p)"
    r"|[a-z_-]{0,24}(?:password|passwd|secret|example|change_?me|redacted)[a-z_-]{0,24}"
    r"|test|root|admin|guest|postgres|tiger|bar)(?:1|123)?)@",
    re.ASCII,
)
# A secret to its last character. It never backtracks through a key, which could take exponential time.
_WHOLE_SECRET = re.compile(
    rf"-----BEGIN [A-Z0-9 ]*PRIVATE KEY[A-Z ]*-----(?:{_BETWEEN}+[A-Za-z0-9+/=]{{16,}}+)++"
    r"(?:(?s:.{0,40}?)-----END [A-Z0-9 ]*-----)?|PuTTY-User-Key-File-(?s:.{0,16000}?)Private-MAC: \w+|"
    + rf"(?:{'|'.join(_SHAPES[1:])})[\w+/-]*",
    re.ASCII,
)
_OVERLAP = 1 << 15  # This is more characters than the longest key has.


def rows_with_secrets(table: pa.Table) -> list[int]:
    """Return the rows with a secret in their text, their chat, one of their turns or a column."""
    rows = rows_found(table, _matches)
    for name in column_names(table):
        column = table[COLUMN_PREFIX + name]
        if isinstance(column.type, pa.JsonType):  # It is parsed, since an escape could hide a token's start.
            rows += _matches(as_text_array(list(map(_flattened, column_values(table, name)))))
        elif pa.types.is_large_string(column.type):
            rows += _matches(column)
    return sorted(set(rows))


def _flattened(value: object) -> str:
    """Write every key and value of a JSON value as a line."""
    lines, waiting = [], [value]
    while waiting:
        item = waiting.pop()
        if isinstance(item, dict):
            for key, inner in item.items():
                waiting += [f"{key}: {inner}"] if isinstance(inner, str) else [inner, key]
        elif isinstance(item, list):
            waiting += reversed(item)
        else:
            lines.append(str(item))
    return "\n".join(lines)


def secret_spans(parts: Iterable[str]) -> list[tuple[int, int]]:
    """Return where each secret in a text starts and ends."""
    ends: dict[int, int] = {}
    tail, offset = "", 0
    for part in parts:
        text = tail + part.encode(errors="replace").decode()  # A PDF's text can hold lone surrogates.
        # Arrow is far faster than Python on long text, but takes milliseconds to start.
        if len(text) < 1000 or _shaped(as_text_array([text])):
            real = (
                found for found in _WHOLE_SECRET.finditer(text) if not _EXAMPLE.match(text, found.start())
            )
            ends |= {offset + found.start(): offset + found.end() for found in real}
        tail = text[-_OVERLAP:]
        offset += len(text) - len(tail)
    return sorted(ends.items(), key=lambda span: span[1])


def _matches(texts: "pa.Array | pa.ChunkedArray") -> list[int]:
    """Return the rows with a secret. Arrow's patterns can't look ahead, so Python takes the examples out."""
    if not (rows := _shaped(texts)):
        return rows
    rest = as_text_array([_EXAMPLE.sub(" ", texts[row].as_py()) for row in rows])
    return [rows[index] for index in _shaped(rest)]


def _shaped(texts: "pa.Array | pa.ChunkedArray") -> list[int]:
    found = pc.match_substring_regex(as_text_array(texts).view(pa.large_binary()), _SECRET)
    rows: list[int] = pc.indices_nonzero(found).to_pylist()
    return rows
