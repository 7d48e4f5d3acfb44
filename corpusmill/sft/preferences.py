"""The examples that a row gives a DPO or a KTO set: whole chats, with targets on the judged answer alone."""

from typing import Any

from corpusmill.sft.cleaning import Record, answer_places, through_answer
from corpusmill.sources.chat_values import UnusableChat

_SHARED = ("tools", "template_args")
_OWN = ("turns", "messages", "unstructured", "tagged")


def pair_of(record: Record) -> list[Record]:
    """The chosen chat and the rejected one."""
    if "rejected" not in record or "label" in record:
        raise UnusableChat("no_rejected_answer")
    sides = [_side(record, record.get("chosen", record)), _side(record, record["rejected"])]
    chosen, rejected = ([(turn["role"], turn["content"]) for turn in side["turns"]] for side in sides)
    if chosen == rejected:
        raise UnusableChat("equal_answers")
    shortest = min(len(chosen), len(rejected))
    shared = next((index for index in range(shortest) if chosen[index] != rejected[index]), shortest)
    if shared == shortest:  # one has only more turns than the other
        raise UnusableChat("no_answer")
    # Where the two part, the assistant must speak, and what the user says must all come before.
    parted = [turns[shared:] for turns in (chosen, rejected)]
    if any(turns[0][0] != "assistant" or any(role == "user" for role, _ in turns) for turns in parted):
        raise UnusableChat("different_prompts")
    return [
        _judged(side, sum(role == "assistant" for role, _ in turns))
        for side, turns in zip(sides, parted, strict=True)
    ]


def labelled(record: Record) -> list[Record]:
    """One chat with its `label`, or the two of a pair."""
    if "label" in record:
        side = _side(record, record if record["label"] else record["rejected"])
        return [_judged(side, record.get("completion", 1)) | {"label": record["label"]}]
    if "rejected" not in record:
        raise UnusableChat("no_label")
    return [side | {"label": label} for side, label in zip(pair_of(record), (True, False), strict=True)]


def _side(record: Record, side: dict[str, Any]) -> Record:
    return {key: record[key] for key in _SHARED if key in record} | {
        key: side[key] for key in _OWN if key in side
    }


def _judged(side: Record, answers: int) -> Record:
    """With its last `answers` assistant turns as the targets, and nothing after them."""
    places = answer_places(side["turns"])
    if not places or any(not side["turns"][place]["content"].strip() for place in places[-answers:]):
        raise UnusableChat("no_answer")
    side, first = through_answer(side, len(places)), places[-answers]
    turns = [
        turn | {"train": index >= first and turn["role"] == "assistant"}
        for index, turn in enumerate(side["turns"])
    ]
    return side | {"turns": turns}
