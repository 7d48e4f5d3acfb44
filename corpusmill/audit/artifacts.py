"""List a project's token artifacts."""

from dataclasses import dataclass
from pathlib import Path

from corpusmill.outputs.artifacts import BATCH_TOKENS, Contents, Kind, Split, kind_of, open_artifact
from corpusmill.project import layout
from corpusmill.project.settings.params import Params

__all__ = ["BATCH_TOKENS", "Artifact", "Contents", "Kind", "Split", "list_artifacts", "open_artifact"]


@dataclass(frozen=True)
class Artifact:
    name: str  # test, train, corpus, communication, quality, sft or shards/NAME
    path: Path
    kind: Kind
    tokenizer: Path
    metrics: Path


def list_artifacts(params: Params) -> list[Artifact]:
    """Those that the settings name, whether or not they are on disk."""
    windows, metrics = Path(params.windows.tokenizer), layout.metrics_path
    return [
        Artifact("test", layout.TEST_SPLIT, "windows", windows, metrics("holdout", "test")),
        Artifact("train", layout.TRAIN_SPLIT, "windows", windows, metrics("holdout", "train")),
        Artifact("corpus", layout.CORPUS, "windows", windows, metrics("corpus")),
        *(
            Artifact(name, path, kind_of(path), Path(getattr(params, name).tokenizer), metrics(name))
            for name, path in [("communication", layout.COMMUNICATION), ("quality", layout.QUALITY)]
        ),
        Artifact("sft", layout.SFT, "sft", Path(params.sft.tokenizer), metrics("sft")),
        *(
            Artifact(
                f"shards/{name}",
                layout.shards_path(name),
                "shards",
                Path(settings.tokenizer),
                metrics("shards", name),
            )
            for name, settings in params.shards.items()
        ),
    ]
