"""Where a text can be cut, so that its fragments encode to the ids of the whole.

The rules hold for every word pattern that gigatoken knows. No pattern looks behind, and none looks past the
end of a word unless that word is white space.
"""

import re
import unicodedata
from typing import Any

import numpy as np
import pyarrow as pa

from corpusmill.core.arrays import Ids, text_buffers, texts_from

# A space that follows no white space. The bytes listed are those that can end white space in UTF-8.
_BEFORE_SPACE = rb"(?<![\x00-\x20\x80-\x8e\x9f\xa0\xa8\xa9\xaf]) "
_HAN = rb"[\xe5-\xe9][\x80-\xbf]{2}"
_AFTER_WORD = rb"(?:(?<=[A-Za-z0-9])|(?<=%b))(?:[\n,.\"]|%b)" % (_HAN, "，|。|、".encode())
_BEFORE_NUMBER = rb"(?<=[A-Za-z])[0-9]"


def is_byte_level(parsed: dict[str, Any]) -> bool:
    """gigatoken's other kind of model has byte fallback. It merges across words, so it can't be cut."""
    return "merges" in parsed["model"] and not parsed["model"].get("byte_fallback")


class Cuts:
    def __init__(self, parsed: dict[str, Any]) -> None:
        """`parsed` is a tokenizer.json, with only the added tokens that a text can spell."""
        splitter = parsed.get("pre_tokenizer") or {}
        steps = splitter.get("pretokenizers", [splitter])
        patterns = [step["pattern"].get("Regex", "") for step in steps if step.get("type") == "Split"]
        adds_space = any(step.get("add_prefix_space") for step in steps)
        rules = [_BEFORE_SPACE] if adds_space else [_BEFORE_SPACE, _AFTER_WORD, _BEFORE_NUMBER]
        self._word_end = re.compile(b"|".join(rules)) if is_byte_level(parsed) else None

        # The kinds of character of which any run is one word, wherever in the run a text starts.
        self.run_kinds = {"letter", "sign"} if patterns else {"letter", "sign", "number", "space"}
        if adds_space or not self._word_end or len(patterns) > 1 or r"\p{Lu}" in "".join(patterns):
            self.run_kinds.clear()
        if any(token["lstrip"] or token["rstrip"] for token in parsed["added_tokens"]):
            self.run_kinds.discard("space")

        added = [token["content"].encode() for token in parsed["added_tokens"]]
        self._added = re.compile(b"|".join(map(re.escape, added))) if added else None
        self._longest_added = max(map(len, added), default=0)

    def fragments(self, texts: pa.Array, size: int) -> tuple[pa.Array, Ids]:
        """`cut_at` about every `size` bytes of each text, where it can be cut."""
        data, offsets = text_buffers(texts)
        places = []
        for row in np.flatnonzero(np.diff(offsets) > size).tolist() if self._word_end else []:
            text, place = data[offsets[row] : offsets[row + 1]].data, 0
            while place := self._next_cut(text, place + size):
                places.append(offsets[row] + place)
        return cut_at(texts, np.array(places, np.int64))

    def _next_cut(self, text: memoryview, start: int) -> int:
        """0 if there is none."""
        for match in self._word_end.finditer(text, start) if self._word_end else []:
            if not self._is_near_added_token(text, match.start()):
                return match.start()
        return 0

    def _is_near_added_token(self, text: memoryview, place: int) -> bool:
        reach = self._longest_added
        return bool(self._added and self._added.search(text, max(0, place - reach), place + reach))

    def is_inside_word(self, stretch: bytes) -> bool:
        """Whether a text that starts in the middle of `stretch` gets the same ends of words from there on."""
        text = stretch.decode(errors="ignore")  # its ends may be parts of characters
        kinds = set(map(_kind, set(text)))
        return (
            len(kinds) == 1
            and kinds <= self.run_kinds
            and unicodedata.is_normalized("NFC", text)
            and not (self._added and (self._added.search(stretch) or 2 * self._longest_added > len(stretch)))
        )


def _kind(character: str) -> str | None:
    if character in " \t\r\n":
        return "space"
    return {"L": "letter", "N": "number", "P": "sign", "S": "sign"}.get(unicodedata.category(character)[0])


def cut_at(texts: pa.Array, places: Ids) -> tuple[pa.Array, Ids]:
    """Cut at sorted places in the texts' bytes. Return the fragments, and the offsets of each text's."""
    if len(places) == 0:
        return texts, np.arange(len(texts) + 1)
    data, offsets = text_buffers(texts)
    places = places[places < len(data)]
    bounds = np.insert(offsets, np.searchsorted(offsets, places, side="right"), places)
    return texts_from(data, bounds), np.arange(len(offsets)) + np.searchsorted(places, offsets)
