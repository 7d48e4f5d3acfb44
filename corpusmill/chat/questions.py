"""Keep a question's passage and choices, and spell out an answer that only points at a choice.

Without them, a row of MMLU would train "Which is a mammal?" -> "1". A field that can't be placed raises
`UnusableChat`, since the answer makes no sense without it.
"""

import re
from string import ascii_lowercase, ascii_uppercase
from typing import Any

from corpusmill.chat.chat import UnusableChat, first_filled, from_string

_PASSAGE_FIELDS = ("passage", "article")
_CHOICE_FIELDS = ("choices", "options", "endings")
# A table may have a column for each choice.
_CHOICE_COLUMNS = [
    [prefix + letter for letter in ascii_lowercase[:10]] for prefix in ("", "option_", "choice_")
]
QUESTION_PARTS = frozenset().union(_PASSAGE_FIELDS, _CHOICE_FIELDS, *_CHOICE_COLUMNS)
# A row with all the fields of one entry has the layout of ARC, OpenBookQA, SQuAD or HellaSwag.
QUESTION_LAYOUTS = (
    {"question", "choices", "answerkey"},
    {"question_stem", "choices", "answerkey"},
    {"question", "context", "answers"},
    {"ctx", "endings", "label"},
)
# An answer is the number just past the last choice. Then each of the file's other answers would be misread.
COUNTS_FROM_ONE = "answers_count_from_one"

_POINTER = re.compile(r"\(?([A-Za-z]|-?\d{1,9})(?:\.0|[.)])?")  # B, (b), 1

_Choices = dict[str, str]  # by label, in order


def question_layout(row: dict[str, Any]) -> dict[str, Any]:
    """Rewrite one of `QUESTION_LAYOUTS` with `question` and `answer`. Return any other row as it is."""
    if "choices" in row and "answerkey" in row:
        return {"question": row.get("question_stem"), "answer": row["answerkey"]} | row
    if "ctx" in row and "endings" in row:
        return {"question": row["ctx"], "answer": row.get("label")} | row
    if "answers" in row and "question" in row and "context" in row:
        answers = from_string(row["answers"])
        answers = answers.get("text") if isinstance(answers, dict) else answers
        # SQuAD lists the answers of several annotators, and none for a question that has no answer.
        first = next(iter(answers), None) if isinstance(answers, list) else answers
        return {"answer": first.get("text") if isinstance(first, dict) else first} | row
    return row


def with_question_parts(prompt: str, answer: Any, row: dict[str, Any]) -> tuple[str, Any]:
    """Put the row's passage before the prompt and its choices after it, unless the prompt has them."""
    if (passage := first_filled(row, _PASSAGE_FIELDS)) is not None:
        if not (text := _as_text(passage)):
            raise UnusableChat("unplaced_passage")
        prompt = prompt if text in prompt else f"{text}\n\n{prompt}"
        answer = {"true": "Yes", "false": "No"}.get(str(answer).lower(), answer)  # as in BoolQ
    if (given := _given_choices(row)) is None:
        return prompt, answer
    if isinstance(given, str):  # they are written out, with the labels that the answer uses
        return prompt if given.strip() in prompt else f"{prompt}\n\n{given}", answer
    if not (choices := _labelled(given)):
        raise UnusableChat("unplaced_choices")
    if not all(_is_listed(label, text, prompt) for label, text in choices.items()):
        prompt += "\n\n" + "\n".join(f"{label}. {text}" for label, text in choices.items())
    return prompt, _chosen(answer, choices)


def require_question_parts(texts: list[str], row: dict[str, Any]) -> None:
    """Refuse a list of messages that lacks the passage or the choices beside it. Their place is not known."""
    said = "\n".join(texts)
    if any(_as_text(row.get(name)) not in said for name in (*_PASSAGE_FIELDS, "context")):
        raise UnusableChat("unplaced_passage")
    if any(text not in said for text in _labelled(_given_choices(row)).values()):
        raise UnusableChat("unplaced_choices")


def readable_parts(row: dict[str, Any]) -> dict[str, Any]:
    """Return the fields that are plainly a passage or choices, for a row whose layout the user has named."""
    parts = {name: row[name] for name in (*_PASSAGE_FIELDS, "context") if isinstance(row.get(name), str)}
    choices = _labelled(_given_choices(row))
    return parts | {"choices": choices} if choices else parts


def _as_text(value: Any) -> str:
    """Return a text, or a list of paragraphs as one. Anything else gives no text."""
    parts = value if isinstance(value, list) else [value]
    return "\n\n".join(parts).strip() if all(isinstance(part, str) for part in parts) else ""


def _given_choices(row: dict[str, Any]) -> Any:
    if (given := first_filled(row, _CHOICE_FIELDS)) is not None:
        return from_string(given)
    for names in _CHOICE_COLUMNS:
        # One or two columns of such short names may be anything, such as the operands of a sum.
        if all(name in row for name in names[: 3 if names[0] == "a" else 2]):
            return {name[-1].upper(): row[name] for name in names if first_filled(row, [name]) is not None}
    return None


def _labelled(given: Any) -> _Choices:
    """Read a list of choices, a mapping by label, or ARC's labels and texts. Any other form gives none."""
    if isinstance(given, list) and all(isinstance(one, dict) for one in given):
        given = {key: [one.get(key) for one in given] for key in ("label", "text")}
    if isinstance(given, list):
        labels, texts = list(ascii_uppercase[: len(given)]), given
    elif not isinstance(given, dict):
        return {}
    elif isinstance(given.get("label"), list) and isinstance(given.get("text"), list):
        labels, texts = given["label"], given["text"]
    else:
        labels, texts = list(given), list(given.values())
    labels = list(map(str, labels))
    if len(set(labels)) != len(texts) or not all(map(_POINTER.fullmatch, labels)):
        return {}
    if not all(isinstance(text, str | int | float) for text in texts):
        return {}
    return {label: str(text) for label, text in zip(labels, texts, strict=False)}


def _is_listed(label: str, text: str, prompt: str) -> bool:
    return text in prompt and bool(re.search(rf"\b{re.escape(label)}[.):] ?{re.escape(text)}", prompt))


def _chosen(answer: Any, choices: _Choices) -> Any:
    """Return the choice that a label or an index from 0 points at. An answer in words stays as it is."""
    if isinstance(answer, list | dict):
        raise UnusableChat("unplaced_answer")
    written, texts = str(answer).strip(), list(choices.values())
    if not (found := _POINTER.fullmatch(written)):
        return answer
    pointer = found[1]
    meant = {text for label, text in choices.items() if label.lower() == pointer.lower()}
    if not meant and pointer.isdigit() and int(pointer) < len(texts):
        meant = {texts[int(pointer)]}
    # Among choices that are numbers, the text "2" may be one of them. The number 2 is an index.
    if written in texts and (isinstance(answer, str) or not meant):
        meant.add(written)
    if len(meant) != 1:
        is_past_the_end = not meant and pointer == str(len(texts))
        raise UnusableChat(COUNTS_FROM_ONE if is_past_the_end else "unplaced_answer")
    return meant.pop()
