"""What every chat layout needs: fields in any case, lists saved as strings, and the reason for a drop."""

import ast
import json
import re
import warnings
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

# The closing quotes are optional. Otherwise an unclosed string would be scanned again from each escape.
_STRING = r"""'(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?"""
_NUMPY_NOTATION = re.compile(
    rf"""(?P<value>{_STRING}|[}}\])])(?P<gap>\s++(?=['"{{\[]|array\())?"""
    r"""|\b(?:array|np\.\w{1,20})(?=\()|,\s*+(?:dtype=[\w<>'"]++|shape=\([\d, ]*+\))""",
    re.DOTALL,
)


class UnusableChat(Exception):
    """A chat that can't be used as it is meant. `reason` is the name under which it is counted."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason


def as_json(value: Any) -> str:
    """As the `tojson` filter of `transformers` writes it."""
    return json.dumps(value, ensure_ascii=False, default=str)


def whole_characters(text: str) -> str:
    """Replace the halves of surrogate pairs, which escapes can spell and UTF-8 can't hold."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def from_string(value: Any) -> Any:
    """A list or an object that was saved in a string: as JSON, or as Python or NumPy prints it."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    if "\\u" not in value and value.isascii():  # then it can hold no half of a surrogate pair
        with suppress(ValueError):
            return json.loads(value)
    for parse in (json.loads, _printed):
        try:
            return json.loads(whole_characters(as_json(parse(value))))
        except (ValueError, SyntaxError, TypeError, MemoryError, OverflowError):
            continue
    return value


def _printed(text: str) -> Any:
    """NumPy puts no commas between items, and wraps inner lists: `[{'a': array([1])}  {'a': None}]`"""
    literal = _NUMPY_NOTATION.sub(lambda found: (found["value"] or "") + ("," if found["gap"] else ""), text)
    with warnings.catch_warnings(action="ignore"):  # of odd escapes in the user's text
        return ast.literal_eval(literal.strip())


def first_filled(fields: dict[str, Any], names: Iterable[str]) -> Any:
    """The first of these fields that is not missing or empty."""
    for name in names:
        value = fields.get(name)
        if value is not None and value != [] and not (isinstance(value, str) and not value.strip()):
            return value
    return None


def lowered(fields: dict[Any, Any]) -> dict[str, Any]:
    """The fields under lower-case names, without those that are null. NaN is how pandas says null."""
    return {str(key).lower(): value for key, value in fields.items() if value is not None and value == value}


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
