"""Check the tokenizers and the vocab bundle."""

import math
import string
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from corpusmill.artifacts.token_files import npz_array
from corpusmill.core.files import read_json
from corpusmill.verify import expect
from corpusmill.verify.subject import Check, Subject, expect_checksums, expect_setting

Floats = NDArray[np.float64]

# The bundle's first ids: four special tokens, and then the characters that never merge.
_FIXED = ["<pad>", "<bos>", "<eos>", "<unk>", *" \n0123456789.,!?'\"-():;@#+%=/\\*"]
_TOKEN_ARRAYS = {"count": "int64", **dict.fromkeys(["prob", "surprisal", "importance_prior"], "float32")}
_PAIR_ARRAYS = {
    "pair_count": "int32",
    **dict.fromkeys(["pair_prob", "pair_surprisal", "pair_importance_prior"], "float32"),
    "pair_valid_mask": "uint8",
}
_CELLS_AT_ONCE = 1 << 18


def tokenizer_intact(subject: Subject) -> str:
    return f"a tokenizer of {subject.tokenizer.vocab_size} entries"


def recorded_hash(subject: Subject) -> str:
    """Check a tokenizer against its hash, which is in dvc.lock, or in the metrics of an earlier release."""
    tokenizer = subject.tokenizer
    subject.expect_metrics({"vocab_size": tokenizer.vocab_size})
    if "tokenizer_sha256" in subject.metrics:
        subject.expect_metrics({"tokenizer_sha256": tokenizer.sha256})
    else:
        problem = f"{subject.path.as_posix()} lacks the hash that dvc.lock records."
        expect(subject.record.is_unchanged(subject.output), f"{problem} Run `dvc checkout --force`.")
    return f"it has the recorded hash, and the SHA-256 {tokenizer.sha256[:12]}"


def tokenizer_vocabulary(subject: Subject) -> str:
    """Check the trained tokenizer's size and special tokens against the settings."""
    settings, tokenizer = subject.settings, subject.tokenizer
    if settings.vocab_size != "auto":
        expect_setting("tokenizer.vocab_size", settings.vocab_size, tokenizer.vocab_size)
    due = {name: token for token, name in enumerate(settings.special_tokens)}
    expect(tokenizer.markers == due, "Its special tokens are not tokenizer.special_tokens, from id 0 on.")
    # We could guess them from their names, but AutoTokenizer would load without them.
    for role in ("pad", "bos", "eos", "unk"):
        is_named = f"<|{role}|>" not in due or tokenizer.config.get(f"{role}_token") == f"<|{role}|>"
        expect(is_named, f"tokenizer_config.json doesn't name <|{role}|> as its {role}_token.")
    return f"{len(due)} special tokens come first, as set"


def round_trip(subject: Subject) -> str:
    """Check that a text with every byte is encoded and decoded without loss."""
    tokenizer = subject.tokenizer
    # These characters have every byte that UTF-8 can hold.
    characters = map(chr, [*range(0x800), 0x800, *range(0x1000, 0x110000, 0x1000)])
    text = "".join(characters) + " The words  of\r\na text. " + " ".join(tokenizer.markers)
    ids = tokenizer.encode([text]).ids
    expect(tokenizer.decode(ids) == text, "A text changes when it is encoded and decoded.")
    return "a text with every byte comes back unchanged"


def bundle_intact(subject: Subject) -> str:
    """Check that the bundle's five files open."""
    for name in ("manifest.json", "vocab.json", "tokenizer.json"):
        expect(isinstance(read_json(subject.path / name), dict), f"{name} is not a JSON object.")
    for name in ("token_stats.npz", "pair_stats.npz"):
        expect_checksums(subject.path / name)
    return "five files, with good checksums"


def bundle_shape(subject: Subject) -> str:
    """Check the bundle's manifest against the settings, and each array's dtype and shape."""
    manifest = read_json(subject.path / "manifest.json")
    for key, value in subject.settings.model_dump().items():
        expect_setting(f"vocab_bundle.{key}", value, manifest.get(key))
    size = manifest["vocab_size"]
    for key, dtype in (_TOKEN_ARRAYS | _PAIR_ARRAYS).items():
        array, due = _array(subject, key), (size, size) if key in _PAIR_ARRAYS else (size,)
        expect(
            array.dtype == dtype and array.shape == due,
            f"{key} is {array.dtype} of shape {array.shape}, and should be {dtype} of shape {due}.",
        )
    return f"all nine arrays fit a vocabulary of {size}"


def bundle_vocabulary(subject: Subject) -> str:
    """Work the ids out again from the merges, and compare them with both files that hold them."""
    vocab, pieces = read_json(subject.path / "vocab.json"), set(string.ascii_lowercase)
    for left, right in vocab["merges"]:
        is_new = {left, right} <= pieces and left + right not in pieces
        expect(is_new, f"The merge of {left!r} and {right!r} makes no new piece from earlier ones.")
        pieces.add(left + right)
    ids = {token: index for index, token in enumerate([*_FIXED, *sorted(pieces)])}
    expect_setting("vocab_bundle.vocab_size", subject.settings.vocab_size, len(ids))
    expect(
        vocab["token_to_id"] == ids and vocab["id_to_token"] == {str(i): token for token, i in ids.items()},
        "The ids in vocab.json are not the fixed ones followed by the letter pieces in order.",
    )
    model = read_json(subject.path / "tokenizer.json")["model"]
    expect(
        (model["vocab"], model["merges"]) == (ids, vocab["merges"]), "tokenizer.json has other ids or merges."
    )
    return f"{len(ids)} ids follow from the merges, in vocab.json and tokenizer.json"


def token_priors(subject: Subject) -> str:
    """Work the statistics of tokens out again from their counts."""
    counts = _array(subject, "count")
    prob = (counts + 1.0) / (counts.sum() + len(counts))
    surprisal, clip = -np.log(prob), subject.settings.token_prior_clip
    prior = _prior(surprisal, surprisal.mean(), surprisal.std(), clip)
    for key, due in {"prob": prob, "surprisal": surprisal, "importance_prior": prior}.items():
        _expect_close(key, _array(subject, key), due)
    return "probabilities, surprisals and priors follow from the counts"


def pair_priors(subject: Subject) -> str:
    """Work the statistics of pairs out again from their counts, some rows at a time."""
    settings, counts = subject.settings, _array(subject, "pair_count")

    def population() -> Iterator[Floats]:
        for rows, prob in _pair_probabilities(counts):
            all_cells = settings.pair_prior_baseline == "all"
            yield -np.log(prob if all_cells else prob[counts[rows] >= settings.min_pair_count])

    sizes, sums = zip(*((part.size, part.sum()) for part in population()), strict=True)
    mean = math.fsum(sums) / max(1, sum(sizes))
    deviation = math.sqrt(math.fsum(((part - mean) ** 2).sum() for part in population()) / max(1, sum(sizes)))
    stored = {key: _array(subject, key) for key in _PAIR_ARRAYS}
    for rows, prob in _pair_probabilities(counts):
        valid, surprisal = counts[rows] >= settings.min_pair_count, -np.log(prob)
        prior = np.full(prob.shape, 0.5)
        prior[valid] = _prior(surprisal[valid], mean, deviation, settings.pair_prior_clip)
        due = {"prob": prob, "surprisal": surprisal, "importance_prior": prior, "valid_mask": valid}
        for key, values in due.items():
            _expect_close(f"pair_{key}", stored[f"pair_{key}"][rows], values)
    return "probabilities, surprisals, priors and the valid mask follow from the counts"


def bundle_counts(subject: Subject) -> str:
    """Check that the counts of tokens and pairs fit each other and the metrics."""
    tokens, pairs = _array(subject, "count"), _array(subject, "pair_count")
    expect(min(tokens.min(), pairs.min()) >= 0, "It has a negative count.")
    in_pairs = np.maximum(pairs.sum(axis=0), pairs.sum(axis=1))
    expect(not in_pairs[: len(_FIXED)].any(), "It counts a pair that is not of two letter pieces.")
    expect((in_pairs <= tokens).all(), "A token is in more pairs than it has occurrences.")
    found = {
        "vocab_size": len(tokens),
        "statistics.tokens": int(tokens.sum()),
        "unused_tokens": int((tokens[4:] == 0).sum()),
        "pairs": int(pairs.sum()),
        "valid_pairs": int((pairs >= subject.settings.min_pair_count).sum()),
    }
    return subject.expect_metrics(found)


def _array(subject: Subject, key: str) -> NDArray[Any]:
    flat, shape = npz_array(subject.path / f"{'pair' if key in _PAIR_ARRAYS else 'token'}_stats.npz", key)
    return flat[:].reshape(shape)


def _pair_probabilities(counts: NDArray[Any]) -> Iterator[tuple[slice, Floats]]:
    step = max(1, _CELLS_AT_ONCE // len(counts))
    for rows in (slice(start, start + step) for start in range(0, len(counts), step)):
        yield rows, (counts[rows] + 1.0) / (counts[rows].sum(axis=1, keepdims=True) + len(counts))


def _prior(surprisal: Floats, mean: float, deviation: float, clip: float) -> Floats:
    """Map surprisals to 0..1 by their clipped z-scores. With next to no deviation, all map to 0.5."""
    scores = (surprisal - mean) / deviation if deviation >= 1e-8 else np.zeros_like(surprisal)
    return np.asarray((scores.clip(-clip, clip) + clip) / (2 * clip))


def _expect_close(key: str, stored: NDArray[Any], due: NDArray[Any]) -> None:
    """Compare to the precision of float32. A prior may be 0, so its error is taken as absolute."""
    scale = 1.0 if key.endswith("prior") else np.abs(due)
    expect(
        (np.abs(stored - due.astype(np.float64)) <= 1e-6 * scale).all(),
        f"{key} doesn't follow from the counts.",
    )


PRETRAINED: dict[str, Check] = {"intact": tokenizer_intact, "hash": recorded_hash}
TRAINED: dict[str, Check] = {"vocabulary": tokenizer_vocabulary, "round_trip": round_trip}
BUNDLE: dict[str, Check] = {
    "intact": bundle_intact,
    "shape": bundle_shape,
    "vocabulary": bundle_vocabulary,
    "token_priors": token_priors,
    "pair_priors": pair_priors,
    "counts": bundle_counts,
}
