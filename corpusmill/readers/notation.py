"""Write raised text, code and the numbers of lists as plain text, alike for pages and other documents."""

import re

# Raised text that reads the same on the line: the ends of ordinals, signs such as ®, and [1].
_LEVEL = re.compile(r"st|nd|rd|th|er|re|ème|TM|SM|[^\w+−-]+|\[.*\]")
_ROMAN = {"m": 1000, "cm": 900, "d": 500, "cd": 400, "c": 100, "xc": 90, "l": 50, "xl": 40}
_ROMAN |= {"x": 10, "ix": 9, "v": 5, "iv": 4, "i": 1}
_LONGEST_SCRIPT = 40  # Longer raised text is small print.


def scripted(sign: str, text: str, *, is_linked: bool = False) -> str:
    """Write raised text after the sign `^`, or lowered text after `_`."""
    if len(text) > _LONGEST_SCRIPT:
        return f" {text} "
    if not (core := text.strip()) or _LEVEL.fullmatch(core):
        return text
    if is_linked:
        return f"[{text}]"  # A footnote's number is no exponent.
    return sign + (core if len(core) == 1 or core.isdecimal() else f"{{{core}}}") + text[len(text.rstrip()) :]


def fenced(code: str, language: str = "") -> str:
    """Put code between lines of more backticks than any run in it has."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", code))])
    return f"{fence}{language}\n{code}\n{fence}"


def numeral(number: int, style: str | None) -> str:
    """Write an item's number as the list's `type` says: in digits, letters or Roman numerals."""
    if style not in ("a", "A", "i", "I") or not 0 < number < 4000:
        return str(number)
    text = ""
    if style in "aA":
        while number:
            number, letter = divmod(number - 1, 26)
            text = chr(ord("a") + letter) + text
    for letters, value in _ROMAN.items():
        count, number = divmod(number, value)
        text += letters * count
    return text.upper() if style in "AI" else text
