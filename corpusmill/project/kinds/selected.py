"""`sources.selected`: the documents of a source that a classifier scores highest."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from corpusmill.project import layout
from corpusmill.project.commits import record_commit, recorded_commit
from corpusmill.project.kinds.base import SOURCE, SOURCE_OUTS, Entry, Input, Kind, Stage
from corpusmill.project.settings.base import HUB_REPO, Count, Fraction, Location, Name, Seed

_SCORES = "data/scores/{name}"


class SelectedSource(Kind):
    STAGES = (
        Stage(
            name="score",
            reads={"source": "source", "like": "source"},
            outs=(_SCORES,),
            ignores=("keep", "min_score"),
            trains=True,
        ),
        Stage(name="selected", reads={"source": "source"}, deps=(_SCORES,), outs=SOURCE_OUTS),
    )
    PRODUCT = SOURCE

    source: Name
    """The source to select from."""
    like: Name | None = None
    """A source of examples to learn from."""
    label: Annotated[str, Field(min_length=1)] | None = None
    """With `like`: its column of grades, which its `columns` must keep. With `model`: the class that you
    want."""
    model: Location | None = None
    """A Hugging Face sequence classifier: `OWNER/NAME`, or a folder."""
    revision: Annotated[str, Field(pattern=r"^\S+$")] = "main"
    """The model's branch, tag or commit."""
    distill: Annotated[Count, Field(ge=10, le=100_000)] | None = None
    """`model` grades only this many documents, and the fast model learns from those grades."""
    keep: Fraction | None = None
    """The share of the documents to keep. Of equal scores, the earlier document stays."""
    min_score: float | None = None
    """The lowest score to keep. With `keep`, a document must pass both."""
    seed: Seed = 42
    """Chooses the examples, where there are more than are used."""

    @property
    def model_folder(self) -> Path | None:
        """As in `transformers`, a folder goes before a model of the same name on the Hub."""
        if self.model is None:
            return None
        path = Path(self.model)
        is_folder = not HUB_REPO.fullmatch(self.model) or path.is_relative_to(layout.DATA) or path.exists()
        return path if is_folder else None

    def inputs(self, entry: Entry, stage: Stage) -> Iterator[Input]:
        yield from super().inputs(entry, stage)
        if stage.name == "score" and self.model_folder:
            yield from self.named_by(entry.key, "model", "file")

    def problems(self, entry: Entry) -> Iterator[str]:
        key = entry.key
        if (self.like is None) == (self.model is None):
            yield f"{key} needs either `like`, a source of examples, or `model`, a classifier. Give it one."
        if self.keep is None and self.min_score is None:
            yield f"{key} has no cut. Add `keep`, a share of the documents, or `min_score`."
        for setting in sorted({"distill", "revision"} & self.model_fields_set) if self.model is None else ():
            if getattr(self, setting):
                yield f"{key}.{setting} goes with `model`, which is not set. Remove it."
        if self.like == self.source and not self.label:
            yield f"{key}.like is its own source, so nothing tells them apart. Name a source of examples."


def scores_path(name: str) -> Path:
    return Path(_SCORES.format(name=name))


def fetch_model(settings: SelectedSource, setting: str) -> tuple[Path, dict[str, Any]]:
    """The classifier's folder, and what the metrics say of it. A rerun stays on the recorded commit."""
    if folder := settings.model_folder:
        return folder, {"model": settings.model}
    from corpusmill.curate.classifier import model_files
    from corpusmill.hub.models import download_model

    repo, revision = str(settings.model), settings.revision
    known = recorded_commit(repo, revision, repo_type="model")
    folder, commit = download_model(
        repo, revision, partial(model_files, setting), setting=setting, commit=known
    )
    record_commit(repo, revision, commit, repo_type="model")
    return folder, {"model": repo, "commit": commit}
