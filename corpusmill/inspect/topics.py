"""Find the topics of some texts, with no model: spherical k-means on the TF-IDF of their words.

K-means gets stuck from a poor start, so it first makes many small clusters, and Ward's rule merges those.
Vectors hold whole numbers whose products and sums fit a float exactly, so any BLAS gives the same topics.
"""

from collections import Counter
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import regex
from numpy.typing import NDArray

from corpusmill.core.arrays import Ids, permutation, to_arrow

Vectors = NDArray[np.float32]

MOST_TEXTS = 4000  # that topics are learned from
_NO_TOPIC = -1  # of a text that shares no word with any topic

_MOST_TOPICS, _TEXTS_A_TOPIC = 12, 10
_CLUSTERS_A_TOPIC = 4  # before merging
_ROUNDS = 6
READ_CHARS = 2000  # from the middle of each text, since pages start with menus and code with licences
_VOCABULARY = 6000
_WORDS_A_TOPIC = 8
_TEXT_LENGTH, _CENTRE_LENGTH = 255, 4096  # of the vectors
# Chinese and Japanese have no spaces, and most of their words are two ideographs or a run of katakana.
_WORD = regex.compile(r"[a-z]{2,30}(?![\pL\pM])|\p{Han}{2}|[[\pL\pM]--[\p{Han}\p{Hiragana}]]{2,30}", regex.V1)


@dataclass(frozen=True)
class Topic:
    words: list[str]  # the most telling first
    places: list[int]  # of its texts among those given, the most typical first


def find_topics(texts: pa.Array) -> list[Topic]:
    """Learn up to 12 topics, the largest first, from `MOST_TEXTS` texts. One that shares no word has none."""
    places = permutation(len(texts), 0, "topics")[:MOST_TEXTS]
    words, vectors = _vectors(texts.take(to_arrow(places)))
    known = np.flatnonzero(vectors.any(axis=1))
    if not len(known):
        return []
    wanted = int(np.clip(len(known) // _TEXTS_A_TOPIC, 1, _MOST_TOPICS))
    clusters = _k_means(vectors, vectors[known[: wanted * _CLUSTERS_A_TOPIC]])
    centres = _k_means(vectors, _merged(vectors, _nearest(vectors, clusters), wanted))
    topics, order = _nearest(vectors, centres), np.argsort(-(vectors @ centres.T).max(axis=1), kind="stable")
    overall, found = np.count_nonzero(vectors, axis=0) / len(known), []
    for topic in np.unique(topics[topics != _NO_TOPIC]):
        rows = order[topics[order] == topic]
        # A telling word is one that many of the topic's texts have, and few others do.
        inside = np.count_nonzero(vectors[rows], axis=0) / len(rows)
        scores = np.round(np.sqrt(inside) * np.log((inside + 0.01) / (overall + 0.01)), 9)
        telling = np.lexsort([-inside, -scores])[:_WORDS_A_TOPIC]
        found.append(Topic([words[column] for column in telling if inside[column]], places[rows].tolist()))
    return sorted(found, key=lambda topic: -len(topic.places))


def middle_of(text: str) -> int:
    """Return where the stretch starts by which a text is judged."""
    return max(len(text) - READ_CHARS, 0) // 2


def _vectors(texts: pa.Array) -> tuple[list[str], Vectors]:
    """Return the words that the most texts have, and a row for each text with a column for each word."""
    middles = (text[middle_of(text) :][:READ_CHARS] for text in texts.to_pylist())
    counts = [Counter(_WORD.findall(text.lower())) for text in middles]
    uses = Counter(word for text in counts for word in text).most_common(_VOCABULARY)
    shared = {word: count for word, count in uses if count > 1}
    columns = {word: column for column, word in enumerate(shared)}
    weights = np.log((1 + len(counts)) / np.array(list(shared.values()), float))
    vectors = np.zeros((len(counts), len(columns)), np.float32)
    for vector, text in zip(vectors, counts, strict=True):
        if own := {columns[word]: count for word, count in text.items() if word in columns}:
            vector[list(own)] = _scaled(np.sqrt(list(own.values())) * weights[list(own)], _TEXT_LENGTH)
    return list(columns), vectors


def _scaled(vectors: NDArray[np.floating], length: int) -> Vectors:
    """Scale vectors to a length, in whole numbers."""
    norms = np.sqrt(np.square(vectors, dtype=np.float64).sum(axis=-1, keepdims=True))
    scaled: Vectors = np.rint(vectors * (length / norms)).astype(np.float32)
    return scaled


def _nearest(vectors: Vectors, centres: Vectors) -> Ids:
    products = vectors @ centres.T
    return np.where(products.any(axis=1), products.argmax(axis=1), _NO_TOPIC)


def _sums(vectors: Vectors, clusters: Ids) -> tuple[Vectors, Ids]:
    """Sum the vectors of each cluster that has any, and count them."""
    members = np.unique(clusters[clusters != _NO_TOPIC])[:, None] == clusters
    return members.astype(np.float32) @ vectors, members.sum(axis=1)


def _k_means(vectors: Vectors, starts: Vectors) -> Vectors:
    """Return the centres that some rounds of Lloyd's algorithm lead to."""
    centres = _scaled(starts, _CENTRE_LENGTH)
    for _ in range(_ROUNDS):
        centres = _scaled(_sums(vectors, _nearest(vectors, centres))[0], _CENTRE_LENGTH)
    return centres


def _merged(vectors: Vectors, clusters: Ids, wanted: int) -> Vectors:
    """Merge clusters, each time the two that cost least, and return the sums of the `wanted` that remain."""
    sums = _sums(vectors, clusters)[0].astype(np.float64)
    while len(sums) > wanted:
        products = sums @ sums.T
        squares = products.diagonal()
        lengths = np.sqrt(squares)
        # The length of a cluster's sum is how close its texts are to its centre, in all.
        costs = lengths[:, None] + lengths - np.sqrt(squares[:, None] + squares + 2 * products)
        np.fill_diagonal(costs, np.inf)
        first, second = divmod(int(costs.argmin()), len(sums))
        sums[first] += sums[second]
        sums = np.delete(sums, second, axis=0)
    return sums.astype(np.float32)
