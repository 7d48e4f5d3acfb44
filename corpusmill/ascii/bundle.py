"""Write a bundle's folder, and load it to encode, decode and read the priors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any
from zipfile import BadZipFile

import numpy as np
from numpy.typing import NDArray

from corpusmill.ascii.folding import DIGITS, LETTERS, PUNCTUATION, folding_table
from corpusmill.ascii.vocabulary import (
    SPECIAL_TOKENS,
    Vocabulary,
    decode,
    encode,
    parse_vocabulary,
    tokenizer_definition,
)
from corpusmill.core.arrays import Ids, Texts
from corpusmill.core.errors import CorpusmillError
from corpusmill.core.files import atomic_folder, check_version, read_json, require, write_json

if TYPE_CHECKING:
    from corpusmill.core.snapshots import Snapshot
    from corpusmill.settings.tokenizers import VocabBundleSettings

Arrays = dict[str, NDArray[Any]]

BUNDLE_VERSION = 9

MANIFEST = "manifest.json"
VOCAB = "vocab.json"
TOKENIZER = "tokenizer.json"
TOKEN_STATS = "token_stats.npz"
PAIR_STATS = "pair_stats.npz"

_ATOMIC = "atomic_single_character"
_RULES = {
    "special_tokens": SPECIAL_TOKENS,
    "allowed_ascii_letters": LETTERS,
    "allowed_ascii_digits": DIGITS,
    "allowed_ascii_punctuation": PUNCTUATION,
    "normalization": {
        "casefold_uppercase_to_lowercase": True,
        "latin_accent_folding": True,
        "bracket_like_marks_folded_to_parentheses": True,
        "non_latin_scripts_to_space": True,
        "emoji_removed": True,
        "unsupported_symbols_to_space": True,
        "collapse_spaces": True,
        "trim_long_newlines": True,
    },
    "token_shape_policy": {
        "learned_multi_character_tokens": "letters_only",
        **dict.fromkeys(("digits", "punctuation", "spaces", "newlines"), _ATOMIC),
    },
    "pair_prior_scope": {"counted_pairs": "alpha_to_alpha_only", "non_alpha_pairs": "neutral_default_prior"},
}


@dataclass(frozen=True)
class Bundle:
    """An opened vocab bundle."""

    folder: Path
    manifest: dict[str, Any] = field(repr=False)
    vocabulary: Vocabulary = field(repr=False)

    @property
    def vocab_size(self) -> int:
        """The number of tokens."""
        return len(self.vocabulary)

    @property
    def token_to_id(self) -> Mapping[str, int]:
        """The id of each token."""
        return self.vocabulary.ids

    @property
    def id_to_token(self) -> Sequence[str]:
        """The tokens by id."""
        return self.vocabulary.tokens

    def encode(self, text: str) -> list[int]:
        """Fold and encode a text, with no BOS or EOS."""
        ids: list[int] = encode(self.vocabulary, [text]).ids.tolist()
        return ids

    def encode_batch(self, texts: Texts) -> list[Ids]:
        """Fold and encode texts, and return an int32 array for each."""
        if isinstance(texts, str):
            raise TypeError("encode_batch takes a list of texts. For one text, call encode.")
        rows = encode(self.vocabulary, texts)
        return [rows.ids[start:end] for start, end in pairwise(rows.offsets.tolist())]

    def decode(self, ids: Ids | Sequence[int]) -> str:
        """Return the folded text, with special tokens by their names."""
        return decode(self.vocabulary, ids)

    @cached_property
    def token_stats(self) -> Arrays:
        """The arrays of token_stats.npz, each of shape (V,)."""
        return _read_arrays(self.folder / TOKEN_STATS)

    @cached_property
    def pair_stats(self) -> Arrays:
        """The arrays of pair_stats.npz, each of shape (V, V)."""
        return _read_arrays(self.folder / PAIR_STATS)


def load_bundle(folder: Path | str) -> Bundle:
    """Open a bundle. Its statistics are read when first used."""
    folder = Path(folder)
    if require(folder).is_file():
        raise CorpusmillError(f"{folder.as_posix()} is a file. Name the bundle's folder.")
    manifest = read_json(folder / MANIFEST)
    if not isinstance(manifest, dict) or "bundle_version" not in manifest:
        raise _damaged(folder / MANIFEST, "it has no bundle_version")
    check_version(folder, manifest["bundle_version"], BUNDLE_VERSION)
    try:
        return Bundle(folder, manifest, parse_vocabulary(require(folder / VOCAB).read_bytes()))
    except ValueError as error:
        raise _damaged(folder / VOCAB, error) from None


def write_bundle(
    folder: Path,
    vocabulary: Vocabulary,
    token_stats: Arrays,
    pair_stats: Arrays,
    source: "Snapshot",
    settings: "VocabBundleSettings",
) -> None:
    """Write the bundle's five files. The manifest records the source and every setting."""
    manifest = {
        "bundle_version": BUNDLE_VERSION,
        "description": "A lower-case ASCII vocabulary whose learned pieces are letters only, with priors.",
        **{key: source.manifest.get(key) for key in ("dataset", "config", "split")},
        "vocab_size": len(vocabulary),
        "requested_vocab_size": settings.vocab_size,
        **_RULES,
        "unicode_version": folding_table().unicode_version,
        **settings.model_dump(exclude={"vocab_size"}),
    }
    with atomic_folder(folder) as unfinished:
        write_json(unfinished / MANIFEST, manifest)
        write_json(unfinished / VOCAB, vocabulary.as_json())
        write_json(unfinished / TOKENIZER, tokenizer_definition(vocabulary))
        np.savez(unfinished / TOKEN_STATS, allow_pickle=False, **token_stats)
        np.savez(unfinished / PAIR_STATS, allow_pickle=False, **pair_stats)


def _read_arrays(path: Path) -> Arrays:
    try:
        with require(path).open("rb") as file, np.lib.npyio.NpzFile(file) as arrays:
            return dict(arrays)
    except (ValueError, EOFError, BadZipFile) as error:
        raise _damaged(path, error) from None


def _damaged(path: Path, reason: object) -> CorpusmillError:
    return CorpusmillError(
        f"{path.as_posix()} is not part of a whole vocab bundle ({reason}). "
        "Check the path, or restore it with `dvc checkout --force`."
    )
