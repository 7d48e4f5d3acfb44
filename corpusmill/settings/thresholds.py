"""Declare the thresholds of Gopher's, C4's and FineWeb's rules, with the defaults of datatrove 0.10.1.

A threshold has the name of its drop reason, less the first word. None turns it off.
"""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, ValidationError, ValidatorFunctionWrapHandler, WrapValidator

from corpusmill.settings.base import Amount, Count, Section


def _is_off(value: Any) -> bool:
    """Tell whether a value turns something off. In YAML 1.2, `off` is text."""
    return value is None or value is False or value == "off"


def _or_off(expected: str) -> WrapValidator:
    """Let a threshold be turned off, and say in one message what else it may be."""

    def checked(value: Any, check: ValidatorFunctionWrapHandler) -> Any:
        try:
            return None if _is_off(value) else check(value)
        except ValidationError:
            raise ValueError(f"it is {expected}, or `off`.") from None

    return WrapValidator(checked)


def _in_order(ends: list[float | None]) -> list[float | None]:
    least, most = ends
    if least is not None and most is not None and least > most:
        raise ValueError("no document would pass.")
    return ends


Share = Annotated[Annotated[float, Field(ge=0, le=1)] | None, _or_off("a share from 0 to 1, as 0.3 for 30%")]
Limit = Annotated[Amount | None, _or_off("a whole number from 0")]
Switch = Annotated[bool | None, _or_off("true")]
_End = Annotated[Annotated[float, Field(ge=0)] | None, _or_off("a number")]
Range = Annotated[
    Annotated[list[_End], AfterValidator(_in_order)] | None,
    _or_off("[least, most] in that order, each a number from 0 or `off`"),
]


class Thresholds(Section):
    """The thresholds of one set of rules."""

    @classmethod
    def checked(cls, value: Any) -> Any:
        """Check the setting of this set. Left to its union, pydantic would give a message for each type."""
        if isinstance(value, dict | cls):
            return cls.model_validate(value)
        if _is_off(value):
            return False
        has_variant = "variant" in cls.model_fields
        if value is True or (has_variant and value == "fineweb"):
            return value
        variant = ", or `fineweb`, for the rules as FineWeb applied them" if has_variant else ""
        raise ValueError(f"it is true, false or a mapping of thresholds{variant}.")

    @classmethod
    def of(cls, setting: Self | bool | str) -> Self | None:
        """Return the thresholds that a setting stands for, or None if the set is off."""
        if isinstance(setting, bool):
            return cls() if setting else None
        return cls.model_validate({"variant": setting}) if isinstance(setting, str) else setting


class GopherQuality(Thresholds):
    """The quality rules of Rae et al., 2021 (arXiv:2112.11446)."""

    variant: Literal["fineweb"] | None = None
    """`fineweb` counts each punctuation mark as a word without letters."""
    word_count: Range = [50, 100_000]
    """The fewest and the most words."""
    word_length: Range = [3, 10]
    """The bounds of a word's mean length, without punctuation."""
    hashes: Share = 0.1
    """The most `#` per word."""
    ellipses: Share = 0.1
    """The most ellipses per word."""
    bullet_lines: Share = 0.9
    """The most lines that start with a bullet."""
    ellipsis_lines: Share = 0.3
    """The most lines that end in an ellipsis."""
    words_without_letters: Share = 0.2
    """The most words without a letter."""
    stop_words: Annotated[Annotated[Amount, Field(le=8)] | None, _or_off("a whole number from 0 to 8")] = 2
    """The fewest of: the, be, to, of, and, that, have, with."""


class GopherRepetition(Thresholds):
    """The repetition rules of Rae et al., 2021."""

    repeated_paragraphs: Share = 0.3
    """The most paragraphs that are repeats."""
    repeated_paragraph_chars: Share = 0.2
    """The most characters in those."""
    repeated_lines: Share = 0.3
    """The most lines that are repeats."""
    repeated_line_chars: Share = 0.2
    """The most characters in those."""
    top_2gram: Share = 0.2
    """The most characters in the commonest run of 2 words."""
    top_3gram: Share = 0.18
    """Likewise for 3."""
    top_4gram: Share = 0.16
    """Likewise for 4."""
    repeated_5grams: Share = 0.15
    """The most characters in repeated runs of 5 words."""
    repeated_6grams: Share = 0.14
    """Likewise for 6."""
    repeated_7grams: Share = 0.13
    """Likewise for 7."""
    repeated_8grams: Share = 0.12
    """Likewise for 8."""
    repeated_9grams: Share = 0.11
    """Likewise for 9."""
    repeated_10grams: Share = 0.1
    """Likewise for 10."""


class C4(Thresholds):
    """The rules of Raffel et al., 2020 (arXiv:1910.10683)."""

    variant: Literal["fineweb"] | None = None
    """`fineweb` keeps lines that end without punctuation."""
    line_words: Annotated[Annotated[Count, Field(le=50)] | None, _or_off("a whole number from 1 to 50")] = 3
    """A line with fewer words is removed."""
    word_chars: Limit = 1000
    """A line with a longer word is removed."""
    lorem_ipsum: Switch = True
    """Drop a document if a line that is left has "lorem ipsum"."""
    curly_bracket: Switch = True
    """Drop it if such a line has `{`."""
    too_few_sentences: Limit = 5
    """The fewest sentences that must be left."""


class FineWebQuality(Thresholds):
    """The rules that Penedo et al., 2024 (arXiv:2406.17557) added."""

    line_punctuation: Share = 0.12
    """The fewest lines that end a sentence."""
    short_lines: Share = 0.67
    """The most short lines."""
    short_line_chars: Limit = 30
    """The most characters of a short line."""
    repeated_line_chars: Share = 0.01
    """The most characters in repeated lines."""
    list: Share = 0.3
    """The most line breaks per word or punctuation mark."""
