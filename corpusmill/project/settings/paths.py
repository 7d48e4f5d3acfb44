"""Check that each path in params.yaml exists, or is one that the pipeline builds."""

from collections.abc import Iterator
from pathlib import Path

from corpusmill.project import layout
from corpusmill.project.settings.params import Params


def missing_paths(params: Params) -> Iterator[str]:
    tokenizers = [layout.TOKENIZER, layout.VOCAB_BUNDLE, *map(layout.pretrained_path, params.pretrained)]
    tokenizer_files = [folder / "tokenizer.json" for folder in tokenizers]
    for key, path in params.tokenizers().items():
        if not (Path(path).suffix == ".model" and Path(path).parent in tokenizers):
            yield from _missing(key, path, [*tokenizers, *tokenizer_files], suggested=tokenizers)
    for name, source in params.sources.local.items():
        built = [layout.DEMO_SPEECHES, layout.DEMO_CHATS]
        yield from _missing(f"sources.local.{name}.path", source.path, [layout.DEMO, *built], suggested=[])
    yield from _missing("corpus.test_split", params.corpus.test_split, [layout.TEST_SPLIT])
    yield from _missing("quality.base", params.quality.base, [layout.COMMUNICATION])
    artifacts = [layout.CORPUS, layout.TRAIN_SPLIT, layout.COMMUNICATION, layout.QUALITY, layout.SFT]
    artifacts += map(layout.shards_path, params.shards)
    for name, probe in params.probe.items():
        yield from _missing(f"probe.{name}.artifact", probe.artifact, artifacts)


def _missing(key: str, value: str, built: list[Path], suggested: list[Path] | None = None) -> Iterator[str]:
    path = Path(value)
    # A .dvc file means that the path is tracked, and that DVC fetches it when asked to.
    if path in built or path.exists() or Path(f"{path}.dvc").exists():
        return
    choices = "".join(f", or {choice.as_posix()}" for choice in (built if suggested is None else suggested))
    yield f"{key} is {value}, which does not exist. Give a path from the project's root{choices}."
