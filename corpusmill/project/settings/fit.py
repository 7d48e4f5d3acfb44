"""For `check` scripts that still ask: `load_params` has already refused a tokenizer that won't fit."""

from collections.abc import Iterator

from corpusmill.project.table import Params


def unfit_tokenizers(params: Params) -> Iterator[str]:
    return (problem for entry in params.entries() for problem in entry.settings.problems(entry))
