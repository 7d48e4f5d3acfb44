"""`sources.selected`: the documents of a source that a classifier scores highest."""

from corpusmill.project.kinds.base import SOURCE, SOURCE_OUTS, Kind, Stage
from corpusmill.project.settings.base import Fraction, Name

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
        Stage(name="select", reads={"source": "source"}, deps=(_SCORES,), outs=SOURCE_OUTS),
    )
    PRODUCT = SOURCE

    source: Name
    like: Name | None = None
    keep: Fraction | None = None
    min_score: float | None = None
