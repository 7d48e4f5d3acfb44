"""`sources.custom`: a source that the user's own script makes from another."""

from typing import Annotated, Any

from pydantic import AfterValidator

from corpusmill.project.kinds.base import SOURCE, SOURCE_OUTS, Entry, Kind, Stage, order_of
from corpusmill.project.settings.base import Location, Name


def _python_file(path: str) -> str:
    if not path.endswith(".py"):
        raise ValueError("a script is a Python file that defines `process`. Name one that ends in .py.")
    return path


class CustomSource(Kind):
    STAGES = (
        Stage(name="custom", reads={"source": "source", "script": "file", "deps": "file"}, outs=SOURCE_OUTS),
    )
    PRODUCT = SOURCE

    source: Name
    """The source that the script reads."""
    script: Annotated[Location, AfterValidator(_python_file)]
    """A Python file that defines `process`. Editing it reruns the step."""
    options: dict[str, Any] = {}
    """Keyword arguments for `process`. Changing the keys of a mapping among them needs a sync."""
    deps: list[Location] = []
    """Other files or folders that the script reads or imports, so that DVC watches them."""

    def remarks(self, entry: Entry, stage: Stage) -> list[str]:
        return order_of(self.options)
