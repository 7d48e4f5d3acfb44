"""Chat data beside `apply_chat_template`: the same ids, and targets that start where a model starts to write.

That takes milliseconds a chat, so it is done for a sample. The sample has a run of targets after each
distinct pair of ids, so one run that is out of place is in it too.
"""

import re
from collections.abc import Iterator
from itertools import takewhile
from typing import Any

import numpy as np

from corpusmill.audit.verify.outcome import Failed, expect
from corpusmill.core.arrays import Ids, to_arrow
from corpusmill.core.errors import first_line
from corpusmill.sft import store
from corpusmill.sft.export import stored_conversations
from corpusmill.sft.forms import Conversation
from corpusmill.sft.reference import applied, reference_for
from corpusmill.tokens.tokenizer import Tokenizer

_SPREAD = 50  # examples of each split
_MOST_CONTEXTS = 300
_BATCH = 1 << 24
_TAIL = 8  # characters of a prompt's end that are compared
_UNIT = re.compile(r"\s*(<[^<>\s]*>|\w+|\S)")


def as_served(splits: list[store.Split], tokenizer: Tokenizer) -> str:
    count = 0
    with reference_for(tokenizer) as reference:
        for split in splits:
            sample = _sample(split)
            for index, chat, targets in _chats(split, np.array(sorted(sample), np.int64)):
                try:
                    problem = _problem(reference, tokenizer, split, index, chat, targets, sample[index])
                except Exception as error:  # a template can raise anything
                    raise Failed(
                        f"Example {index} of {split.folder.name} fails the template: {first_line(error)}"
                    ) from None
                expect(not problem, f"Example {index} of {split.folder.name} {problem}.")
            count += len(sample)
    return f"{count:,} sampled examples have the ids of apply_chat_template, and targets after its prompt"


def _sample(split: store.Split) -> dict[int, set[int]]:
    """Some examples, and for each the places where the runs to check start, beside its first and last."""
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


def _chats(split: store.Split, indices: Ids) -> Iterator[tuple[int, Conversation, list[bool]]]:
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
    split: store.Split,
    index: int,
    chat: Conversation,
    targets: list[bool],
    places: set[int],
) -> str | None:
    ids, mask = split.example(index)
    spells_marker = any(name in str(chat) for name in split.manifest["markers"])  # which we keep as text
    has_ids = tokenizer.kind == "huggingface" and not spells_marker
    if has_ids and applied(reference, chat)[: split.manifest["block_size"] + 1] != ids.tolist():
        return "has other ids than apply_chat_template gives its chat"
    if split.manifest["loss"] == "all":
        return None
    turns = [n for n, message in enumerate(chat.messages) if message["role"] == "assistant"]
    answers = [n for n, is_target in zip(turns, targets, strict=True) if is_target]
    starts = (np.flatnonzero(mask[1:] > mask[:-1]) + 1).tolist()
    if len(starts) != len(answers):
        if len(starts) < len(answers) and any(n - 1 in turns for n in answers):
            return None  # nothing need stand between two answers
        if len(starts) > len(answers) or len(ids) <= split.manifest["block_size"]:
            return f"has {len(starts)} runs of targets for {len(answers)} answers"
    for start, turn in zip(starts, answers, strict=False):
        if turn and start in {starts[0], starts[-1], *places}:
            before, after = (
                tokenizer.decode(ids[max(0, start - 60) : start]),
                tokenizer.decode(ids[start : start + 60]),
            )
            if not _starts_well(
                reference, chat, turn, before, tokenizer.decode(ids[start : start + 1]), after
            ):
                return "has targets that don't start where an answer does"
    return None


def _starts_well(reference: Any, chat: Conversation, turn: int, before: str, first: str, after: str) -> bool:
    """Whether the text `before` ends in the generation prompt, and `after` has no more of it.

    White space is left out of the comparison, since tokenizers add, strip and normalize it.
    """
    earlier, answer = chat._replace(messages=chat.messages[:turn]), chat.messages[turn]
    unasked, asked = (
        applied(reference, earlier, tokenize=False, add_generation_prompt=on) for on in (False, True)
    )
    bare = _bare(before)
    text = _bare(answer["content"]) if isinstance(answer.get("content"), str) else ""
    # With no generation prompt, the targets start at the text, of which the block may leave little.
    if asked == unasked and text and _bare(after)[:_TAIL].startswith(text[: min(_TAIL, len(_bare(after)))]):
        return True
    header = len(_bare(asked[: len(list(takewhile(bool, map(str.__eq__, unasked, asked))))]))
    for end in range(len(asked), max(0, len(asked) - 400), -1):
        written, rest = _bare(asked[max(0, end - 200) : end]), _UNIT.match(asked, end)
        if rest and (len(_bare(asked[:end])) < header - 2 or _bare(after).startswith(rest[1])):
            continue
        # The first target may hold the end of the prompt too.
        ends = (bare + _bare(first[:spanned]) for spanned in range(len(first) or 1))
        if any(one.endswith(written[-_TAIL:]) for one in ends):
            return True
    return False


def _bare(text: str) -> str:
    return "".join(text.split())
