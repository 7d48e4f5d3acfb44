"""`held_out`: documents that nothing in the project trains on."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import ValidationError, ValidatorFunctionWrapHandler, WrapValidator

from corpusmill.core.files import require
from corpusmill.project import layout
from corpusmill.project.kinds.base import Entry, Input, Kind, Product, Stage
from corpusmill.project.settings.base import Count

if TYPE_CHECKING:
    from corpusmill.core.held_out import HeldOut
    from corpusmill.project.table import Params


def _one_message(value: Any, check: ValidatorFunctionWrapHandler) -> Any:
    """pydantic would give a message for each type of the union."""
    try:
        return check(value)
    except ValidationError:
        raise ValueError("it is a number of documents from 1, `auto`, or null for all of them.") from None


HeldOutCount = Annotated[Count | Literal["auto"] | None, WrapValidator(_one_message)]


class HeldOutSettings(Kind):
    """The section is a plain mapping, `params.held_out`, so this has no settings of its own."""

    STAGES = (Stage(name="held_out", outs=("data/held_out",)),)
    PRODUCT = Product(name="held_out", reader="held_out", reported="files")

    def inputs(self, entry: Entry, stage: Stage) -> Iterator[Input]:
        yield from (Input(f"held_out.{name}", name, "source") for name in sorted(entry.params.held_out))

    def problems(self, entry: Entry) -> Iterator[str]:
        params = entry.params
        for name in params.held_out:
            for source in sorted(params.made_from(name)):
                if (made := params.source(source)) and any(stage.trains for stage in made.settings.STAGES):
                    yield (
                        f"held_out.{name} can't be held out, since {made.key} leaves held-out text out. "
                        "Name the sources that it is made from."
                    )


def load_held_out(params: "Params") -> "HeldOut":
    """What the stage `held_out` set aside. It is empty if params.yaml has no such section."""
    from corpusmill.core.held_out import open_held_out

    # `auto` takes nothing from a source of one document.
    names = [
        name
        for name, count in params.held_out.items()
        if count != "auto" or (require(layout.HELD_OUT) / name).exists()
    ]
    return open_held_out(layout.HELD_OUT, names)
