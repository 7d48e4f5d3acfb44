"""Declare the settings of a selected source."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, TypeAdapter

from corpusmill.core import layout
from corpusmill.settings.base import (
    HUB_REPO,
    SOURCE,
    SOURCE_OUTS,
    Fraction,
    Input,
    Kind,
    Location,
    Seed,
    Size,
    SourceNames,
    Stage,
)
from corpusmill.settings.mixed import Weights

PASSAGE_CHARS = 1000

_LIKELY_SHARE = 0.25  # of a selection whose settings give none
_SCORES = "data/scores/{name}"


def _examples(value: Any) -> Any:
    """Check `like` with one message, where a union would give one for each type."""
    return TypeAdapter(Weights if isinstance(value, dict) else SourceNames).validate_python(
        value, strict=True
    )


Examples = Annotated[SourceNames | Weights, BeforeValidator(_examples)]


class SelectedSource(Kind):
    """The best of a source: passages that fill a budget, or the documents with the best scores."""

    STAGES = (
        Stage(
            name="score",
            reads={"source": "source", "like": "source"},
            outs=(_SCORES,),
            ignores=("count", "highest", "keep", "min_score", "tokenizer"),
            trains=True,
        ),
        Stage(
            name="selected",
            reads={"source": "source", "tokenizer": "tokenizer"},
            deps=(_SCORES,),
            outs=SOURCE_OUTS,
            trains=True,
        ),
    )
    PRODUCT = SOURCE

    source: SourceNames
    """The source to select from."""
    like: Examples | None = None
    """The examples to learn from, with weights if you like."""
    tokens: Size | None = None
    """The budget. With `like` alone it picks passages. With `label` or `model` it takes whole documents, from
    the best score down."""
    tokenizer: Location | None = None
    """The [tokenizer](#tokenizers) that counts the budget."""
    passage_chars: Annotated[Size, Field(ge=100)] | None = PASSAGE_CHARS
    """With `like` and `tokens`: most passages have half as many characters to as many. `null` picks whole
    documents."""
    label: Annotated[str, Field(min_length=1)] | None = None
    """With `like`: its column of grades, which its `columns` must keep. With `model`: the class that you
    want."""
    model: Location | None = None
    """A Hugging Face model, as `OWNER/NAME` or a folder: a chat model with `by`, and else a classifier."""
    by: Literal["answer_fit", "answer_loss"] | None = None
    """[Judge answers](select.md#chats) with `model`: by how much their prompt helps it, or by its loss."""
    highest: bool = False
    """With `answer_loss`: keep the hardest answers, and not the easiest."""
    revision: Annotated[str, Field(pattern=r"^\S+$")] = "main"
    """The model's branch, tag or commit."""
    distill: Annotated[Size, Field(ge=10, le=100_000)] | None = None
    """`model` grades only this many documents, and the fast model learns from those grades."""
    count: Size | None = None
    """The number of documents to keep. With `min_score`, it may keep fewer."""
    keep: Fraction | None = None
    """The share of the documents to keep. Of equal scores, the earlier document stays."""
    min_score: float | None = None
    """The lowest score to keep. With `keep`, a document must pass both."""
    seed: Seed = 42
    """Chooses the examples, where there are more than are used, and the order of a selection by budget."""

    @property
    def targets(self) -> dict[str, float]:
        """The weight of each source of examples, by name in sorted order, unless it is 0."""
        like = (
            self.like
            if isinstance(self.like, dict)
            else dict.fromkeys(layout.source_names(self.like or []), 1.0)
        )
        return {name: like[name] for name in sorted(like) if like[name]}

    @property
    def ranks_passages(self) -> bool:
        """Whether the stage `score` stores a ranking of passages, and not a score for each document."""
        return bool(self.tokens and self.like and not self.label)

    @property
    def sign(self) -> int:
        """What turns a stored value into a score, of which the higher is always the better."""
        return -1 if self.by == "answer_loss" and not self.highest else 1

    @property
    def likely_share(self) -> float:
        """The share of a set's scored text that is expected to come through the cut."""
        return 1 if self.tokens else self.keep or _LIKELY_SHARE

    def ignored_by(self, stage: Stage) -> tuple[str, ...]:
        """Add the budget where scores are stored, which serve any budget."""
        return (*stage.ignores, "tokens") if stage.ignores and not self.ranks_passages else stage.ignores

    def inputs(self, stage: Stage) -> Iterator[Input]:
        """Yield the sources, and the model if it is a folder."""
        yield from super().inputs(stage)
        if stage.name == "score" and self.model and folder_of_model(self.model):
            yield from self.named_by("model", "file")

    def problems(self) -> Iterator[str]:
        """Yield what keeps these settings from naming one scorer and a cut."""
        key = self.key
        if self.by and (self.like or not self.model):
            yield f"{key}.by needs a chat model in `model`, as OWNER/NAME or a folder, and takes no `like`."
        elif (self.like is None) == (self.model is None):
            yield f"{key} needs either `like`, a source of examples, or `model`. Give it one."
        for setting in ("label", "distill"):
            if self.by and getattr(self, setting):
                yield f"{key}.{setting} goes with a classifier, and not with `by`. Remove it."
        if self.highest and self.by != "answer_loss":
            yield f"{key}.highest goes with `by: answer_loss`. Any other selection keeps the highest scores."
        cuts = [name for name in ("tokens", "count", "keep", "min_score") if getattr(self, name) is not None]
        if not cuts:
            yield f"{key} has no cut. Add a budget in `tokens`, a `count`, a share in `keep`, or `min_score`."
        if len(cuts) > 1 and cuts not in (["count", "min_score"], ["keep", "min_score"]):
            yield f"{key} has two cuts, `{cuts[0]}` and `{cuts[1]}`. Remove one."
        if self.tokens and not self.tokenizer:
            yield f"{key}.tokens is {self.tokens}, but no tokenizer counts them. Set {key}.tokenizer."
        if self.tokenizer and not self.tokens:
            yield f"{key}.tokenizer goes with `tokens`, which is not set. Remove it."
        if "passage_chars" in self.model_fields_set and not self.ranks_passages:
            yield f"{key}.passage_chars goes with `like` and `tokens`, and with no `label`. Remove it."
        for setting in ("distill", "revision"):
            if self.model is None and setting in self.model_fields_set and getattr(self, setting):
                yield f"{key}.{setting} goes with `model`, which is not set. Remove it."
        if {*layout.source_names(self.source)} <= {*self.targets} and not self.label:
            yield f"{key}.like is its own source, so nothing tells them apart. Name a source of examples."


def scores_path(name: str) -> Path:
    """Return the folder with the scores of a selected source."""
    return Path(_SCORES.format(name=name))


def folder_of_model(model: str) -> Path | None:
    """Return a model's folder, which as in `transformers` wins over a Hub model of the same name."""
    path = Path(model)
    is_folder = not HUB_REPO.fullmatch(model) or path.is_relative_to(layout.DATA) or path.exists()
    return path if is_folder else None
