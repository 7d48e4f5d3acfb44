"""Work out what the tokenizer reads when its source can't be made before it, as a mix that it counts can't.

Such a source waits for the tokenizer, which trains on a stand-in: the same steps, measured in bytes.
mix/stand_ins.py makes it.
"""

from collections.abc import Iterator
from pathlib import Path

from corpusmill.core import layout
from corpusmill.settings.base import OUR_TOKENIZER, Input, Kind
from corpusmill.settings.mixed import MixedSource
from corpusmill.settings.sections import Sections

# A mix's stand-in is the same whatever these are, so that a new budget keeps the token ids.
_UNUSED_OF_MIX = {"tokenizer", "tokens", "bytes", "max_repeats", "compress"}


def waiting_sources(params: Sections) -> dict[str, Kind]:
    """Return the sources that the tokenizer's text comes through, and that are made after the tokenizer."""
    if not params.tokenizer or params.tokenizer.frozen:
        return {}
    lineage = sorted(params.made_from(params.tokenizer.source))
    return {name: step for name in lineage if (step := params.sources.named(name)) and _waits(params, name)}


def tokenizer_inputs(params: Sections) -> Iterator[Input]:
    """Yield what the tokenizer's stage reads: its sources, and for one that waits, what that is made from."""
    assert params.tokenizer
    waiting = waiting_sources(params)
    inputs = list(params.tokenizer.named_by("source", "source"))
    for name, step in waiting.items():
        inputs += [each for each in _last_inputs(step) if each.role != "tokenizer"]
        inputs += [Input(step.key, dep.format(name=name), "artifact") for dep in step.STAGES[-1].deps]
    yield from (each for each in inputs if each.role != "source" or each.value not in waiting)


def stand_in_keys(params: Sections) -> list[str]:
    """List the keys of params.yaml that decide the stand-ins. DVC can watch only those written out."""
    return [
        f"{step.key}.{setting}"
        for step in waiting_sources(params).values()
        for setting in sorted(step.model_fields_set)
        if not (isinstance(step, MixedSource) and setting in _UNUSED_OF_MIX)
    ]


def stand_in_problems(params: Sections) -> Iterator[str]:
    """Report a selection of a source that waits, since its scores can't be had before the tokenizer."""
    waiting = waiting_sources(params)
    for name, step in params.sources.selected.items():
        read = [*layout.source_names(step.source), *step.targets]
        if name in waiting and (late := [each for each in read if _waits(params, each)]):
            yield (
                f"tokenizer.source leads back to itself: {step.key} reads {late[0]}, which needs the "
                f"tokenizer. Train it on {late[0]}, or select first and mix afterwards."
            )


def _waits(params: Sections, source: str) -> bool:
    steps = filter(None, map(params.sources.named, params.made_from(source)))
    return any(_is_our_tokenizer(each) for step in steps for each in _last_inputs(step))


def _last_inputs(step: Kind) -> Iterator[Input]:
    return step.inputs(step.STAGES[-1])


def _is_our_tokenizer(each: Input) -> bool:
    return each.role == "tokenizer" and Path(each.value).is_relative_to(OUR_TOKENIZER)
