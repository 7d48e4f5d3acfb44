"""Read params.yaml as DVC does (YAML 1.2), and check every section and the links between them."""

from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

from pydantic import ValidationError
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from corpusmill.core.errors import CorpusmillError
from corpusmill.project import layout
from corpusmill.project.settings.messages import explain, suggestion
from corpusmill.project.table import Params as Params


def load_params(path: Path = layout.PARAMS) -> Params:
    if not path.is_file():
        raise CorpusmillError(f"There is no {path} here. Run this in the root of a corpusmill project.")
    return parse_params(path.read_bytes(), path.as_posix())


def parse_params(content: bytes | str, name: str = "params.yaml") -> Params:
    try:
        params = Params.model_validate(YAML(typ="safe").load(content))
        problems = list(_broken_links(params))
    except ValidationError as error:
        problems = [explain(detail, Params) for detail in error.errors()]
    except (YAMLError, ValueError, RecursionError) as error:
        problems = [f"not valid YAML. Fix the line named below.\n{error}"]
    refuse(problems, name)
    return params


def refuse(problems: list[str], name: str = "params.yaml") -> None:
    if problems:
        raise CorpusmillError("\n".join(f"{name}: {problem}" for problem in problems))


def _broken_links(params: Params) -> Iterator[str]:
    taken: dict[str, str] = {}
    for entry in params.entries():
        # Sources of all kinds share a folder, and some file systems ignore letter case.
        place = f"{entry.section.partition('.')[0]}/{entry.name}".lower()
        if (other := taken.setdefault(place, entry.key)) != entry.key:
            yield f"{entry.key} has the same name as {other}. Rename one."
    names = params.sources.names()
    for each in params.inputs():
        if each.role == "source" and each.value not in names:
            advice = suggestion(each.value, names)
            yield f"{each.key} names {each.value!r}, which is not under `sources`. {advice}"
    problems = [problem for entry in params.entries() for problem in entry.settings.problems(entry)]
    yield from problems or _circles(params)


def _circles(params: Params) -> Iterator[str]:
    """Such as a mix that counts with a tokenizer that is trained on it."""
    makers = {output.path: output.entry.key for output in params.outputs()}
    needs: dict[str, dict[str, str]] = {}  # by entry: each entry that it reads, and the setting that says so
    for entry in params.entries():
        trains = any(stage.trains for stage in entry.settings.STAGES)
        needs[entry.key] = {"held_out": entry.key} if params.held_out and trains else {}
        for each in entry.inputs():
            made = (makers[path] for path in (each.path, *each.path.parents) if path in makers)
            needs[entry.key] |= dict.fromkeys(made, each.key)
    try:
        TopologicalSorter(needs).prepare()
    except CycleError as error:
        circle = error.args[1][::-1]
        names = " -> ".join(key.rpartition(".")[2] for key in circle)
        yield f"{needs[circle[0]][circle[1]]} leads back to itself ({names}). Name another source or path."
