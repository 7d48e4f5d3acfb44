"""The limit on a word's length, which both trainers of merges keep. Encoding has none."""

from corpusmill.core.errors import warn

MAX_WORD_CHARACTERS = 4096


def warn_of_cut_words(section: str, count: int) -> None:
    if count:
        warn(
            f"{section}: the text has words of over {MAX_WORD_CHARACTERS:,} characters ({count:,} in all). "
            f"Merges are learned from the first {MAX_WORD_CHARACTERS:,} of each. Encoding takes them whole."
        )
