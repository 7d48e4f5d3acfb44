"""Find the file that defines a tokenizer. The check of params.yaml asks too, so nothing heavy is imported."""

from pathlib import Path
from typing import Literal

SavedAs = Literal["huggingface", "vocab_and_merges", "bundle", "sentencepiece"]

TWO_PARTS = ("vocab.json", "merges.txt")
ACCEPTED = (
    "a Hugging Face folder or its tokenizer.json, a folder with vocab.json and merges.txt, a vocab bundle, "
    "or a SentencePiece .model file"
)


def find_definition(path: Path) -> tuple[Path, SavedAs] | None:
    """Return the file and its kind, or None for a folder that has none. A file is judged by its name."""
    folder = path.parent if path.name in ("tokenizer.json", *TWO_PARTS) and not path.is_dir() else path
    # A bundle's own tokenizer.json has its ids, but can't name its special tokens.
    if all((folder / name).is_file() for name in ("manifest.json", "vocab.json", "token_stats.npz")):
        return folder / "vocab.json", "bundle"
    for file in (path / "tokenizer.json", *sorted(path.glob("*.model"))) if path.is_dir() else (path,):
        if file.is_file() and file.name not in TWO_PARTS:
            return file, "sentencepiece" if file.suffix.lower() == ".model" else "huggingface"
    if all((folder / name).is_file() for name in TWO_PARTS):
        return folder / "vocab.json", "vocab_and_merges"
    return None if path.is_dir() else (path, "huggingface")
