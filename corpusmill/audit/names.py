"""Which of a project's outputs the user means."""

from collections.abc import Mapping
from pathlib import Path

from corpusmill.core.errors import CorpusmillError
from corpusmill.project.settings.messages import suggestion


def names_meant(word: str, paths: Mapping[str, Path]) -> list[str]:
    """`word` is a name, a stage such as `shards`, a path or a last part of either: `pretrain`."""
    typed = word.replace("@", "/").rstrip("/")
    for is_meant in (
        lambda name, path: typed in (name, name.partition("/")[0]),
        lambda name, path: name in ("test", "train") and typed in ("holdout", f"holdout/{name}"),
        lambda name, path: Path(word).resolve() in (path.resolve(), path.resolve().parent),
        lambda name, path: typed in (path.name, path.stem),
    ):
        if found := [name for name, path in paths.items() if is_meant(name, path)]:
            return found
    raise CorpusmillError(f"params.yaml names no artifact {word!r}. {suggestion(word, paths)}")
