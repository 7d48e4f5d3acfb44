"""Gopher's rules for one text, in plain Python. Each function maps the rules that fail to what they found."""

import re
from collections import Counter

import regex

STOP_WORDS = {b"the", b"be", b"to", b"of", b"and", b"that", b"have", b"with"}
REST_OF_TOKEN = r"[\pL\pN\pM]*(?:[.,:'’_@][\pL\pN][\pL\pN\pM]*)*"


def parts(text, separator):
    return [part.strip() for part in re.split(separator, text, flags=re.ASCII) if part.strip()]


def exceeded(shares):
    return {
        name: f"{part} of {whole} {unit}"
        for name, (part, whole, unit, percent) in shares.items()
        if 100 * part > percent * whole
    }


def naive_quality(text, *, count_marks=False):
    words, lines = text.split(), parts(text, "\n")
    bare = [inner for word in words if (inner := regex.sub(r"^[^\pL\pN]+|[^\pL\pN\pM]+$", "", word))]
    tokens, lettered = words, [word for word in words if regex.search(r"\pL", word)]
    if count_marks:
        tokens, lettered = (
            [token for word in words for token in regex.findall(pattern, word)]
            for pattern in (rf"[\pL\pN]{REST_OF_TOKEN}|\.+|-+|.", rf"\pL{REST_OF_TOKEN}")
        )
    failures = exceeded(
        {
            "hashes": (text.count("#"), len(words), "words", 10),
            "ellipses": (text.count("...") + text.count("…"), len(words), "words", 10),
            "bullet_lines": (sum(line[0] in "-*•‣◦▪●" for line in lines), len(lines), "lines", 90),
            "ellipsis_lines": (sum(line.endswith(("...", "…")) for line in lines), len(lines), "lines", 30),
            "words_without_letters": (len(tokens) - len(lettered), len(tokens), "words", 20),
        }
    )
    if not 50 <= len(bare) <= 100_000:
        failures["word_count"] = f"{len(bare)} words"
    if not 3 * len(bare) <= (length := len("".join(bare))) <= 10 * len(bare):
        failures["word_length"] = f"{length} characters in {len(bare)} words"
    if (stop_words := len(STOP_WORDS & {word.encode().lower() for word in bare})) < 2:
        failures["stop_words"] = f"{stop_words} of the stop words"
    return failures


def naive_repetition(text):
    shares = {}
    for name, separator in (("paragraph", r"\n[ \t\n\f\r]*\n"), ("line", "\n")):
        each = parts(text, separator)
        repeats = [part for part, count in Counter(each).items() for _ in range(count - 1)]
        shares[f"repeated_{name}s"] = len(repeats), len(each), f"{name}s", 30
        shares[f"repeated_{name}_chars"] = len("".join(repeats)), len(text), "characters", 20
    words = text.split()
    for size, percent in zip(range(2, 11), (20, 18, 16, 15, 14, 13, 12, 11, 10), strict=True):
        ngrams = [" ".join(words[i : i + size]) for i in range(len(words) - size + 1)]
        if size <= 4:
            repeated = [(count, len(ngram)) for ngram, count in Counter(ngrams).items() if count > 1]
            count, length = max(repeated, default=(0, 0))
            shares[f"top_{size}gram"] = count * length, len(text), "characters", percent
        else:
            firsts = {}
            repeats = [i for i, ngram in enumerate(ngrams) if firsts.setdefault(ngram, i) < i]
            covered = sum(len(words[i]) for i in {i + k for i in repeats for k in range(size)})
            shares[f"repeated_{size}grams"] = covered, len(text), "characters", percent
    return exceeded(shares)
