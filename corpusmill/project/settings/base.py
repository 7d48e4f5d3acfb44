"""The value types that sections share.

The string under a field is its description in docs/reference/settings.md: see reference.py.
A validator's message is printed after "KEY is VALUE, but ", so it starts in lower case.
"""

import re
from pathlib import PurePosixPath
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

HUB_REPO = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
OUR_TOKENIZER = "data/tokenizer"
LARGEST = 2**62  # of any integer setting, so that it fits an int64


class Section(BaseModel):
    # Strict, so that `rows: true` or `rows: "5"` is an error and not a guess.
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False, defer_build=True)


def _whole(value: Any) -> Any:
    """YAML reads 1e8 as a float."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _name(value: str) -> str:
    # Names end up in paths, commands and DVC's dotted keys.
    if not re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9_-]{0,63}", value):
        raise ValueError("a name has up to 64 letters, digits, `_` and `-`. Rename it.")
    return value


def _location(value: str) -> str:
    if not PurePosixPath(value).parts or value.startswith("~"):
        raise ValueError("DVC can't track that. Name a file or a subfolder, or give the full path.")
    return value


Whole = Annotated[int, BeforeValidator(_whole), Field(le=LARGEST)]
Count = Annotated[Whole, Field(ge=1)]
Amount = Annotated[Whole, Field(ge=0)]
Seed = Amount
Fraction = Annotated[float, Field(gt=0, le=1)]
Name = Annotated[str, AfterValidator(_name)]
Location = Annotated[str, AfterValidator(_location)]
