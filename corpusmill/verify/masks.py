"""Check that the targets of chat data start where a model starts to write.

`Headers` checks every run of targets under a simple template. A published template is compared with
`transformers` instead. Both leave white space out, since tokenizers add, strip and normalize it beside a
marker.
"""

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from typing import Any

import numpy as np

from corpusmill.chat.forms import Conversation, stored_conversations
from corpusmill.chat.jinja import apply_reference, reference_for
from corpusmill.core.arrays import Ids, Ragged, to_arrow
from corpusmill.core.errors import first_line
from corpusmill.sft import store
from corpusmill.tokens.tokenizer import Spelling, Tokenizer
from corpusmill.verify import Failed, expect

_HEADER_BYTES = 48  # of its end: enough for the role and the markers around it
_TURN = "<<<TURN>>>"
# What our own templates write before an answer and after it.
_FIXED = {
    "chatml": ("<|im_start|>assistant\n", "<|im_end|>"),
    "tags": ("<|assistant|>", "<|end|>"),
}
# Orders of roles to render, since a header may depend on the turn before it.
_TRIAL_CHATS = [
    *("user assistant user assistant", "system user assistant", "user assistant tool assistant"),
    *("user assistant assistant", "user user assistant", "user assistant system assistant"),
    *("assistant", "assistant user assistant", "system assistant", "user tool assistant"),
]

_SPREAD = 50  # So many examples are sampled evenly from each split.
_MOST_CONTEXTS = 300  # So many more are sampled for the ids before their targets.
_BATCH = 1 << 24  # tokens
_TAIL = 8  # characters of a prompt's end that are compared
_DECODED = 60  # tokens on each side of a run's start
_LONGEST_PROMPT = 400  # characters at the end of a generation prompt that may be left to the targets
_MARKER_OR_WORD = re.compile(r"\s*(<[^<>\s]*>|\w+|\S)")


@dataclass(frozen=True)
class Headers:
    """What a chat template writes before an answer, as token pieces."""

    pieces: list[bytes]  # by id
    bare: list[bytes]  # the same without white space
    endings: set[bytes]  # of the headers, bare
    end_ids: set[int]
    ends_in_newline: bool

    @classmethod
    def of(cls, tokenizer: Tokenizer, template: str, markers: dict[str, int]) -> "Headers":
        """Work out a template's headers and end markers, without the code that builds the masks."""
        spelling = Spelling(tokenizer)
        bare = [b"".join(piece.split()) for piece in spelling.pieces]
        for name, token in markers.items():
            spelled = tokenizer.decode([token])
            expect(name.strip() == spelled.strip(), f"Its manifest calls id {token} {name}, not {spelled}.")
        for token in spelling.unknown_ids:  # often a line break
            bare[token] = b""
        marker = re.compile(f"({'|'.join(map(re.escape, sorted(markers, key=len, reverse=True)))})")
        endings, end_ids = set[bytes](), set[int]()
        surroundings = [_FIXED[template]] if template in _FIXED else _around_answers(tokenizer, markers)
        for before, after in surroundings:
            parts = marker.split(before)
            rows = zip(parts, tokenizer.encode(parts).to_lists(), strict=True)
            ids = [token for part, row in rows for token in ([markers[part]] if part in markers else row)]
            endings.add(b"".join(bare[token] for token in ids)[-_HEADER_BYTES:])
            end_ids.update(markers[name] for name in marker.findall(after)[:1])
        return cls(spelling.pieces, bare, endings, end_ids, template == "chatml")

    def misplaced(self, rows: Ragged, starts: Ids) -> Ids:
        """Return at least one of the `starts` that follow no header, if there is any."""
        ids = rows.ids
        if self.ends_in_newline:
            newlines = [token for token, piece in enumerate(self.pieces) if piece == b"\n"]
            for start in starts[np.isin(ids[starts], newlines)].tolist():
                # A line break right after "assistant" belongs to the header.
                if self.pieces[ids[start - 1]].endswith(b"t"):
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
        """Return the places of a header's ids, relative to the last id, which may span its end."""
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


def compare_with_transformers(splits: list[store.ChatSplit], tokenizer: Tokenizer) -> str:
    """Check that examples have the ids of `apply_chat_template`, and targets after its prompt.

    That takes milliseconds a chat, so it is done for a sample. The sample has a run of targets after each
    distinct pair of ids, so even a single misplaced run is in it.
    """
    count = 0
    reference = reference_for(tokenizer)
    for split in splits:
        sample = _sample(split)
        for index, chat, targets in _chats(split, np.array(sorted(sample), np.int64)):
            try:
                problem = _problem(reference, tokenizer, split, index, chat, targets, sample[index])
            except Exception as error:  # A template can raise anything.
                raise Failed(
                    f"Example {index} of {split.folder.name} fails the template: {first_line(error)}"
                ) from None
            expect(not problem, f"Example {index} of {split.folder.name} {problem}.")
        count += len(sample)
    return f"{count:,} sampled examples have the ids of apply_chat_template, and targets after its prompt"


def _around_answers(tokenizer: Tokenizer, markers: dict[str, int]) -> Iterator[tuple[str, str]]:
    """Yield what the tokenizer's own template writes before each answer and after it."""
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
        with suppress(Exception):  # A template may refuse any order of roles, in any way.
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


def _sample(split: store.ChatSplit) -> dict[int, set[int]]:
    """Choose examples, each with the starts of the runs to check beside its first and last."""
    ids, mask, offsets = split.tokens.ids, split.mask.ids, split.tokens.offsets
    places: dict[int, int] = {}  # by the two ids before it
    for first in range(0, len(ids), _BATCH):
        part = mask[first : first + _BATCH + 1]
        starts = first + 1 + np.flatnonzero(part[1:] > part[:-1])
        contexts, found = np.unique(
            ids[starts - 2].astype(np.int64) << 32 | ids[starts - 1], return_index=True
        )
        places = dict(zip(contexts.tolist(), starts[found].tolist(), strict=True)) | places
    sample: dict[int, set[int]] = {index: set() for index in range(0, len(split), 1 + len(split) // _SPREAD)}
    for place in list(places.values())[:_MOST_CONTEXTS]:
        index = int(np.searchsorted(offsets, place, "right")) - 1
        sample.setdefault(index, set()).add(place - int(offsets[index]))
    return sample


def _chats(split: store.ChatSplit, indices: Ids) -> Iterator[tuple[int, Conversation, list[bool]]]:
    numbers, first, found = split.chat_numbers()[indices], 0, 0
    for chats in store.stored_chats(split.folder.parent):
        here = (numbers >= first) & (numbers < first + len(chats))
        stored = stored_conversations(chats.take(to_arrow(numbers[here] - first)), split.manifest)
        yield from ((index, *chat) for index, chat in zip(indices[here].tolist(), stored, strict=True))
        first, found = first + len(chats), found + int(here.sum())
    expect(found == len(indices), f"{split.folder.name}/chats.npy names chats that are not stored.")


def _problem(
    reference: Any,
    tokenizer: Tokenizer,
    split: store.ChatSplit,
    index: int,
    chat: Conversation,
    targets: list[bool],
    places: set[int],
) -> str | None:
    """Say how an example differs from what `transformers` makes of its chat, if it does."""
    ids, mask = split.example(index)
    spells_marker = any(name in str(chat) for name in split.manifest["markers"])  # which we keep as text
    has_ids = tokenizer.kind == "huggingface" and not spells_marker
    if has_ids and apply_reference(reference, chat)[: split.manifest["block_size"] + 1] != ids.tolist():
        return "has other ids than apply_chat_template gives its chat"
    if split.manifest["loss"] == "all":
        return None
    turns = [n for n, message in enumerate(chat.messages) if message["role"] == "assistant"]
    answers = [n for n, is_target in zip(turns, targets, strict=True) if is_target]
    starts = (np.flatnonzero(mask[1:] > mask[:-1]) + 1).tolist()
    if len(starts) != len(answers):
        if len(starts) < len(answers) and any(n - 1 in turns for n in answers):
            return None  # Two answers in a row may form one run.
        if len(starts) > len(answers) or len(ids) <= split.manifest["block_size"]:
            return f"has {len(starts)} runs of targets for {len(answers)} answers"
    for start, turn in zip(starts, answers, strict=False):
        if turn and start in {starts[0], starts[-1], *places}:
            parts = ids[max(0, start - _DECODED) : start], ids[start : start + 1], ids[start:][:_DECODED]
            if not _starts_well(reference, chat, turn, *map(tokenizer.decode, parts)):
                return "has targets that don't start where an answer does"
    return None


def _starts_well(reference: Any, chat: Conversation, turn: int, before: str, first: str, after: str) -> bool:
    """Tell whether the text `before` ends in the generation prompt, and `after` has no more of it."""
    earlier, answer = chat._replace(messages=chat.messages[:turn]), chat.messages[turn]
    unasked, asked = (
        apply_reference(reference, earlier, tokenize=False, add_generation_prompt=on) for on in (False, True)
    )
    bare = _bare(before)
    text = _bare(answer["content"]) if isinstance(answer.get("content"), str) else ""
    # With no generation prompt, the targets start at the text, of which the block may leave little.
    if asked == unasked and text and _bare(after)[:_TAIL].startswith(text[: min(_TAIL, len(_bare(after)))]):
        return True
    header = len(_bare(os.path.commonprefix([unasked, asked])))  # noqa: RUF071
    for end in range(len(asked), max(0, len(asked) - _LONGEST_PROMPT), -1):
        written, rest = (
            _bare(asked[max(0, end - _LONGEST_PROMPT // 2) : end]),
            _MARKER_OR_WORD.match(asked, end),
        )
        if rest and (len(_bare(asked[:end])) < header - 2 or _bare(after).startswith(rest[1])):
            continue
        # The first target may hold the end of the prompt too.
        ends = (bare + _bare(first[:spanned]) for spanned in range(len(first) or 1))
        if any(one.endswith(written[-_TAIL:]) for one in ends):
            return True
    return False


def _bare(text: str) -> str:
    return "".join(text.split())
