"""What a chat template writes before an answer, and whether each run of targets comes right after that.

White space is left out of the comparison, since tokenizers add, strip and normalize it beside a marker.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import date

import numpy as np

from corpusmill.audit.spelling import Spelling
from corpusmill.audit.verify.outcome import expect
from corpusmill.core.arrays import Ids, Ragged
from corpusmill.tokens.tokenizer import Tokenizer

_HEADER_BYTES = 48  # of its end: enough for the role and the markers around it
_TURN = "<<<TURN>>>"
_FIXED = {
    "chatml": ("<|im_start|>assistant\n", "<|im_end|>"),
    "tags": ("<|assistant|>", "<|end|>"),
}
_TRIAL_CHATS = [
    *("user assistant user assistant", "system user assistant", "user assistant tool assistant"),
    *("user assistant assistant", "user user assistant", "user assistant system assistant"),
    *("assistant", "assistant user assistant", "system assistant", "user tool assistant"),
]


@dataclass(frozen=True)
class Headers:
    pieces: list[bytes]  # by id
    bare: list[bytes]  # the same without white space
    endings: set[bytes]  # of the headers, bare
    end_ids: set[int]
    ends_in_newline: bool

    @classmethod
    def of(cls, tokenizer: Tokenizer, template: str, markers: dict[str, int]) -> "Headers":
        spelling = Spelling(tokenizer)
        bare = [b"".join(piece.split()) for piece in spelling.pieces]
        for name, token in markers.items():
            spelled = tokenizer.decode([token])
            expect(name.strip() == spelled.strip(), f"Its manifest calls id {token} {name}, not {spelled}.")
        for token in spelling.unknown_ids:  # often a line break
            bare[token] = b""
        marker = re.compile(f"({'|'.join(map(re.escape, sorted(markers, key=len, reverse=True)))})")
        endings, end_ids = set[bytes](), set[int]()
        for before, after in (
            [_FIXED[template]] if template in _FIXED else _around_answers(tokenizer, markers)
        ):
            parts = marker.split(before)
            rows = zip(parts, tokenizer.encode(parts).to_lists(), strict=True)
            ids = [token for part, row in rows for token in ([markers[part]] if part in markers else row)]
            endings.add(b"".join(bare[token] for token in ids)[-_HEADER_BYTES:])
            end_ids.update(markers[name] for name in marker.findall(after)[:1])
        return cls(spelling.pieces, bare, endings, end_ids, template == "chatml")

    def misplaced(self, rows: Ragged, starts: Ids) -> Ids:
        """At least one of the positions that follow no header, if there is any."""
        ids = rows.ids
        if self.ends_in_newline:
            for start in starts[np.isin(ids[starts], self._ids_spelled(b"\n"))].tolist():
                if self.pieces[ids[start - 1]].endswith(b"t"):  # the line break is the header's own
                    return np.array([start])
        while len(starts):
            start = int(starts[0])
            first = rows.offsets[np.searchsorted(rows.offsets, start, side="right") - 1]
            reach = self._header_at(ids[max(first, start - 2 * _HEADER_BYTES) : start + 1].tolist())
            if reach is None:
                return starts[:1]
            # Nearly all answers follow the very same ids, so one verdict settles many.
            alike = np.ones(len(starts), bool)
            for step in reach:
                alike &= ids.take(starts + step, mode="clip") == ids[start + step]
            starts = starts[~alike]
        return starts

    def _header_at(self, ids: list[int]) -> range | None:
        """The places, from the last id, of those that spell a header. The last may span it and the answer."""
        before, target = b"", self.bare[ids[-1]]
        for length in range(1, len(ids)):
            before = self.bare[ids[-1 - length]] + before
            if before.endswith(tuple(self.endings)):
                return range(-length, 0)
        for spanned in range(1, len(target) + 1):
            goes_on = spanned < len(self.pieces[ids[-1]].lstrip())
            for ending in self.endings:
                if goes_on and (before + target[:spanned]).endswith(ending):
                    sizes = np.cumsum([len(self.bare[token]) for token in ids[-2::-1]])
                    return range(-1 - int(np.searchsorted(sizes, len(ending) - spanned)), 1)
        return None

    def _ids_spelled(self, piece: bytes) -> list[int]:
        return [token for token, spelled in enumerate(self.pieces) if spelled == piece]


def _around_answers(tokenizer: Tokenizer, markers: dict[str, int]) -> Iterator[tuple[str, str]]:
    """What the tokenizer's own template writes between an answer and the turns on each side."""
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    source = tokenizer.config.get("chat_template")
    if isinstance(source, list):
        source = {entry.get("name"): entry.get("template") for entry in source}.get("default")
    expect(isinstance(source, str), f"{tokenizer.path} has no chat template.")
    environment = ImmutableSandboxedEnvironment(extensions=["jinja2.ext.loopcontrols"])
    environment.filters["tojson"] = lambda value, **options: json.dumps(value, **options)
    template = environment.from_string(re.sub(r"{%[-+]?\s*(end)?generation\s*[-+]?%}", "", str(source)))
    names = {token: name for name, token in markers.items()}
    variables = {f"{role}_token": names.get(token, "") for role, token in tokenizer.roles.items()}
    variables |= {key: name for key, name in tokenizer.config.items() if key.endswith("_token") and name}
    for roles in map(str.split, _TRIAL_CHATS):
        with suppress(Exception):  # a template may refuse any order of roles, in any way
            parts = template.render(
                messages=[{"role": role, "content": _TURN + role + _TURN} for role in roles],
                tools=None,
                documents=None,
                add_generation_prompt=False,
                strftime_now=date(2025, 1, 1).strftime,
                **variables,
            ).split(_TURN)
            yield from (
                (parts[i - 1], parts[i + 1]) for i in range(1, len(parts), 2) if parts[i] == "assistant"
            )
