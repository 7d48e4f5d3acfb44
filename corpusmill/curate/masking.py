"""Replace e-mail addresses and phone numbers with placeholders.

The patterns run in Arrow's RE2, in linear time on any text. None spans a line break, so a chat's text
stays the join of its turns.
"""

from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

_LATIN = r"0-9A-Za-zÀ-ÖØ-öø-ɏ"  # not every script, or an address would swallow a sentence without spaces
# The group spares the n of a `\n` in JSON, as in a tool call.
_EMAIL = rf"(\\[nrt])?[{_LATIN}_][{_LATIN}_.%+'-]*@(?:[{_LATIN}-]+\.)+[A-Za-z]{{2,}}"

_PHONE_FORMS = (
    r"(?:\+?1[ .-]?)?(?:\([2-9]\d\d\)[ -]?\d{3}[ .-]?|[2-9]\d\d[ .-]\d{3}[.-])\d{4}",  # (212) 555-0100
    r"\+[1-9](?:(?:[ -]| ?\(|\)[ -]?)?\d){7,14}",  # +44 (0)20 7946 0958
    r"\+[1-9]\d{0,2}(?:\.\d{1,4}){3,5}",  # +33.1.99.00.12.34
    r"(?:\(0[1-9]\d{0,3}\) ?|0[1-9]\d{1,3}[ -])\d{3,4}[ -]?\d{3,4}",  # 020 7946 0958
    r"0[1-9](?:[ .]\d\d){4}",  # 01 99 00 12 34
)
# RE2 can't look around, so the groups take the neighbours that show a number not to be part of a longer one.
_BEFORE = r"(^|[^\w.+-]|(?:^|\D)[.-]|\\[nrt])"
_AFTER = r"($|[^\w.-]|x|[.-](?:$|\D))"
_PHONE = f"{_BEFORE}(?:{'|'.join(_PHONE_FORMS)}){_AFTER}"

# Kind: pattern, replacement and passes. A neighbour that two numbers share hides the second from one pass.
_MASKS = {"emails": (_EMAIL, r"\1[EMAIL]", 1), "phones": (_PHONE, r"\1[PHONE]\2", 2)}


def mask_texts(texts: pa.Array, kind: str) -> pa.Array:
    """`kind` is `emails` or `phones`."""
    pattern, replacement, passes = _MASKS[kind]
    for _ in range(passes):
        texts = pc.replace_substring_regex(texts, pattern, replacement)
    return texts


def mask_turns(turns: pa.ListArray, kinds: Sequence[str]) -> pa.ListArray:
    fields = turns.type.value_type
    columns = dict(zip(fields.names, turns.values.flatten(), strict=True))
    for kind in kinds:
        columns["content"] = mask_texts(columns["content"], kind)
    values = pa.StructArray.from_arrays(list(columns.values()), fields=list(fields))
    return pa.ListArray.from_arrays(turns.offsets, values, turns.type, mask=turns.is_null())
