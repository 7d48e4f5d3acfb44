"""Read the marks by which a dataset says what must not be learned: weights, and labels of answers."""

from typing import Any

from corpusmill.chat.chat import UnusableChat, as_list, from_string, lowered

VERDICT_FIELDS = ("label", "kto_tag")
_ROW_WEIGHTS = ("weight", "loss_weight", "loss")  # A row's `train` may name its split.
MARK_FIELDS = (*VERDICT_FIELDS, *_ROW_WEIGHTS)
_WEIGHTS = (*_ROW_WEIGHTS, "train", "training", "trainable", "loss_mask", "step_loss_mask", "loss_scale")
_SWITCHES = {"0": False, "false": False, "no": False, "1": True, "true": True, "yes": True}
_VERDICTS = {
    **dict.fromkeys(["false", "-1", "bad", "rejected", "undesirable", "incorrect", "wrong"], False),
    **dict.fromkeys(["thumbs_down", "thumbsdown", "dislike"], False),
    **dict.fromkeys(["true", "good", "chosen", "accepted", "desirable", "correct"], True),
    **dict.fromkeys(["thumbs_up", "thumbsup", "like"], True),
}
# Outside KTO's layout, these are as likely to name a class.
_KTO_VERDICTS = _VERDICTS | _SWITCHES | {"negative": False, "positive": True}


def verdict_of(row: dict[str, Any], answer: str = "") -> bool | None:
    """Tell whether a row marks its answer as good. A word that is the answer itself is a class."""
    row, verdicts = lowered(row), set()
    for field in row.keys() & VERDICT_FIELDS:
        is_kto = field == "kto_tag" or ("prompt" in row and "completion" in row)
        word = _word(row[field])
        if field == "kto_tag" or word in ("true", "false", "0", "1") or word != _word(answer).rstrip("."):
            verdicts.add((_KTO_VERDICTS if is_kto else _VERDICTS).get(word))
    if False in verdicts:
        return False
    return True if True in verdicts else None


def require_weight(row: dict[str, Any]) -> None:
    """Refuse a row that is marked, as a whole, not to be learned. Its field names are in lower case."""
    if any(_SWITCHES.get(_word(row[name])) is False for name in _ROW_WEIGHTS if name in row):
        raise UnusableChat("zero_weight")


def has_weight(message: dict[str, Any]) -> bool:
    """Tell whether an answer may be a target. A mask covers whole turns, so a mark on one part decides."""
    if len(message) == 2 and not isinstance(message.get("content"), list | dict):  # A role and a text.
        return True
    parts = [*as_list(message.get("content")), *as_list(from_string(message.get("train_detail")))]
    marked = [message, *(lowered(part) for part in parts if isinstance(part, dict))]
    words = [_word(fields[name]) for fields in marked for name in _WEIGHTS if name in fields]
    if not all(word in _SWITCHES for word in words if word):  # A mask has no other values.
        raise UnusableChat("unsupported_weight")
    is_bad = "label" in message and _KTO_VERDICTS.get(_word(message["label"])) is False
    is_masked = message.get("masked") is True or message.get("mask") is True
    return all(_SWITCHES[word] for word in words if word) and not is_bad and not is_masked


def _word(value: object) -> str:
    """Spell a mark alike, whether a file has it as a number, a boolean or text."""
    return str(value).strip().lower().removesuffix(".0").replace(" ", "_")
