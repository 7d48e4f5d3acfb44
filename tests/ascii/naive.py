"""Slow and plain versions of the bundle's rules, which share no code with the real ones."""

import json
import math
import re
import statistics
import unicodedata
from collections import Counter
from functools import cache
from itertools import pairwise
from string import ascii_lowercase, digits

from hypothesis import strategies as st
from tokenizers import Tokenizer, models, trainers

PUNCTUATION = ".,!?'\"-():;@#+%=/\\*"
KEPT = set(ascii_lowercase + digits + PUNCTUATION + " \n")
FIXED_TOKENS = ["<pad>", "<bos>", "<eos>", "<unk>", " ", "\n", *digits, *PUNCTUATION]
EVERY_CHARACTER = [chr(code) for code in range(0x110000) if not 0xD800 <= code < 0xE000]

_SPECIAL = str.maketrans(
    dict(zip("æœøðþłđħı", ["ae", "oe", "o", "d", "th", "l", "d", "h", "i"], strict=True))
    | dict.fromkeys("\r\x85\u2028\u2029", "\n")
    | dict.fromkeys("\t\v\f™℠🅪🅫🅬≠≮≯", " ")
    | dict.fromkeys("‘’‚‛‹›❛❜❟❮❯`´ʹʻʼʽʾʿˈˊˋ՚′‵ꞌ\u1ffd", "'")
    | dict.fromkeys("“”„‟«»❝❞❠⹂〝〞〟🙶🙷🙸ʺˮ″‶", '"')
    | dict.fromkeys("[{<【〈《「『〔〖", "(")
    | dict.fromkeys("]}>】〉》」』〕〗", ")")
    | dict.fromkeys("−˗⁓", "-")
    | {"⁄": "/"}
)

# Few enough that they often meet, and of every kind that a rule treats by its neighbours.
_NEIGHBOURS = [
    *"abeAÉß's 19.,\n\r\t²³₂₃½①⒈⁻$~{|&日😀\u200b\u0301\x00\x01™ﬁ…㈠",
    "<bos>",
    "the",
    "\r\n",
    "\n\n",
]
awkward_texts = st.lists(st.sampled_from(_NEIGHBOURS), max_size=25).map("".join)


@cache
def fold_character(character):
    if unicodedata.category(character).startswith("M"):
        return ""
    decomposed = unicodedata.normalize("NFKD", character.translate(_SPECIAL))
    decomposed = "".join(part for part in decomposed if not unicodedata.category(part).startswith("M"))
    folded = ""
    for part in decomposed.casefold().translate(_SPECIAL):
        category = unicodedata.category(part)
        folded += part if part in KEPT else "-" if category == "Pd" else "" if category[0] in "CM" else " "
    return folded


def fold(text):
    folded, last_style = "", None
    for character in text.replace("\r\n", "\n"):
        if not (part := fold_character(character)):
            continue
        style = None
        if unicodedata.category(character) == "No" and re.search("[0-9]", part):
            style = unicodedata.decomposition(character).split()[0]
        continues = style == last_style and style in (None, "<super>", "<sub>")
        if not continues and part[0] in digits and re.search(r"[0-9][.,]?\Z", folded[-2:]):
            folded += " "
        folded, last_style = folded + part, style
    folded = re.sub(" ?\n ?", "\n", re.sub(" +", " ", folded))
    return re.sub("\n{3,}", "\n\n", folded).strip(" ")


def trainer_merges(texts, count):
    tokenizer = Tokenizer(models.BPE())
    trainer = trainers.BpeTrainer(
        vocab_size=26 + count, min_frequency=2, initial_alphabet=list(ascii_lowercase), show_progress=False
    )
    tokenizer.train_from_iterator([w for text in texts for w in re.findall("[a-z]+", fold(text))], trainer)
    return [tuple(merge) for merge in json.loads(tokenizer.to_str())["model"]["merges"]]


def encoder(merges):
    """A function from a text to its ids."""
    ranks = {tuple(merge): rank for rank, merge in enumerate(merges)}
    tokens = FIXED_TOKENS + sorted([*ascii_lowercase, *("".join(merge) for merge in merges)])

    @cache
    def ids_of(run):
        pieces = list(run)
        while known := [(ranks[pair], at) for at, pair in enumerate(pairwise(pieces)) if pair in ranks]:
            at = min(known)[1]
            pieces[at : at + 2] = [pieces[at] + pieces[at + 1]]
        return [tokens.index(piece) for piece in pieces]

    return lambda text: [token for run in re.findall("[a-z]+|[^a-z]", fold(text)) for token in ids_of(run)]


def _priors(values, population, clip):
    mean, deviation = statistics.fmean(population), statistics.pstdev(population)
    scores = [(value - mean) / deviation if deviation >= 1e-8 else 0 for value in values]
    return [(min(max(score, -clip), clip) + clip) / (2 * clip) for score in scores]


def token_stats(rows, size, clip):
    counted = Counter(token for row in rows for token in row)
    count = [counted[token] for token in range(size)]
    prob = [(n + 1) / (counted.total() + size) for n in count]
    surprisal = [-math.log(p) for p in prob]
    prior = _priors(surprisal, surprisal, clip)
    return {"count": count, "prob": prob, "surprisal": surprisal, "importance_prior": prior}


def pair_stats(rows, size, min_count, clip, baseline):
    """Each array row after row, as one list."""
    counted = Counter(pair for row in rows for pair in pairwise(row) if min(pair) >= len(FIXED_TOKENS))
    count = [counted[left, right] for left in range(size) for right in range(size)]
    totals = [sum(count[left * size : (left + 1) * size]) for left in range(size)]
    prob = [(n + 1) / (totals[cell // size] + size) for cell, n in enumerate(count)]
    surprisal = [-math.log(p) for p in prob]
    valid = [n >= min_count for n in count]
    population = [value for value, ok in zip(surprisal, valid, strict=True) if ok or baseline == "all"]
    priors = _priors(surprisal, population or [0], clip)
    return {
        "pair_count": count,
        "pair_prob": prob,
        "pair_surprisal": surprisal,
        "pair_importance_prior": [prior if ok else 0.5 for prior, ok in zip(priors, valid, strict=True)],
        "pair_valid_mask": valid,
    }
