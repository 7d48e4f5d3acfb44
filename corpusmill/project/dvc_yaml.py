"""Read dvc.yaml, tell our stanzas from the user's, and write ours while keeping the rest."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ruamel.yaml.comments import CommentedMap, CommentedSeq
from ruamel.yaml.error import YAMLError

from corpusmill.core import layout
from corpusmill.core.errors import CorpusmillError
from corpusmill.project import revisions
from corpusmill.project.editing import KeyPath, edit_yaml, flow, inline, load
from corpusmill.project.stanzas import COVERAGE_PLOT, Stanza, artifacts
from corpusmill.settings.params import kinds

Blocks = Mapping[str, Mapping[str, Any]]  # the items of each top-level block, by name
IsOurs = Callable[[str, Any], bool]  # a test of an item's name and value

HEADING = """\
# The pipeline, top to bottom. `corpusmill sync` writes its stanzas from params.yaml, and keeps your own
# stages and comments. Run it when `check` asks you to, or when DVC can't find a key that you have removed.
"""
# Projects of earlier releases run these, and `upgrade` clears their stanzas away.
_RETIRED_SCRIPTS = ("stamp", "curate_references")

_BLOCKS = {"vars": list, "artifacts": dict, "plots": list, "stages": dict}
_USERS_KEYS = ("desc", "meta", "frozen")  # The user may set these in a stanza of ours.
_WIDTH = 110


def read_pipeline() -> str:
    """Return the text of dvc.yaml with its own line ends, or only a heading if there is no such file."""
    if not layout.PIPELINE.is_file():
        return HEADING
    try:
        text = layout.PIPELINE.read_bytes().decode()
        document = load(text) or {}
        for block, shape in _BLOCKS.items():
            if not isinstance(document.get(block), shape | None):
                raise ValueError(f"`{block}` must be a {'list' if shape is list else 'mapping'}.")
        for name, stanza in (document.get("stages") or {}).items():
            is_mapping = isinstance(stanza, dict) and isinstance(stanza.get("do", {}), dict)
            if not (isinstance(name, str) and is_mapping):
                raise ValueError(
                    f"The stage {name} must be a mapping, with a name in quotes if it is a number."
                )
        return text
    except (YAMLError, ValueError, AttributeError) as error:
        raise CorpusmillError(f"dvc.yaml is not valid. Fix what is named below.\n{error}") from None


def stages_in(text: str) -> dict[str, Stanza]:
    """Return all the stanzas of a dvc.yaml, by name."""
    return dict((load(text) or {}).get("stages") or {})


def stages_of_user(text: str) -> dict[str, Stanza]:
    """Return the stanzas that the user wrote, by name."""
    return {name: stanza for name, stanza in stages_in(text).items() if not is_our_stage(name, stanza)}


def frozen_stages(text: str) -> set[str]:
    """Return the names of the stanzas that `dvc freeze` keeps from running."""
    return {name for name, stanza in stages_in(text).items() if body_of(stanza).get("frozen")}


def body_of(stanza: Stanza) -> Stanza:
    """Return a copy of the part of a stanza that has its command, which in a group is `do`."""
    return dict(stanza.get("do", stanza))


def script_of(stanza: Stanza) -> str | None:
    """Return the name of the script in stages/ that a stanza, or an entry of dvc.lock, runs."""
    found = re.match(r"python -m stages\.(\w+)", str(body_of(stanza).get("cmd")))
    return found[1] if found else None


def is_our_stage(name: str, stanza: Stanza) -> bool:
    """Tell our stanzas by their revision too, since a user's may have a name that a later release takes."""
    script = script_of(stanza)
    if script in (*layout.UNREVISED, *_RETIRED_SCRIPTS):
        return name == script or (script == "stamp" and name.endswith("_stamp"))
    files = [each for each in body_of(stanza).get("params") or [] if isinstance(each, dict)]
    return name == script and any(
        str(file).endswith(revisions.RECORD.name) and keys == [script]
        for each in files
        for file, keys in each.items()
    )


def without_users_keys(stanza: Stanza) -> Stanza:
    """Return a stanza of ours without the keys that the user may add to it."""
    body = {key: value for key, value in body_of(stanza).items() if key not in _USERS_KEYS}
    return stanza | {"do": body} if "do" in stanza else body


def stale_stages(text: str, wanted: Mapping[str, Stanza]) -> list[str]:
    """Return the names of our stanzas that are missing, different or left over."""
    found = {name: stanza for name, stanza in stages_in(text).items() if is_our_stage(name, stanza)}
    return [name for name in {**wanted, **found} if _meaning(found.get(name)) != _meaning(wanted.get(name))]


def synced(text: str, wanted: Blocks, is_ours: IsOurs = is_our_stage) -> str:
    """Return a dvc.yaml with exactly the wanted items of ours. One that has them is returned as it is."""
    theirs = {name: stanza for name, stanza in stages_in(text).items() if not is_ours(name, stanza)}
    if taken := sorted(theirs.keys() & wanted["stages"].keys()):
        raise CorpusmillError(
            f"dvc.yaml: your stage `{taken[0]}` has a name that params.yaml now needs. Rename it."
        )
    owners: dict[str, IsOurs] = {
        "vars": lambda name, value: (name, value) == ("probe", {}),  # Earlier releases wrote this.
        "artifacts": _is_our_artifact,
        "plots": lambda name, _: name == COVERAGE_PLOT,
        "stages": is_ours,
    }
    with suppress(YAMLError):
        for block, owner in owners.items():
            text = edit_block(text, block, wanted.get(block, {}), owner)
        if theirs.items() <= stages_in(text).items() and not stale_stages(text, wanted["stages"]):
            return text
    raise CorpusmillError(
        "dvc.yaml can't be edited safely, so it is unchanged. Move your stages aside for one sync."
    )


def edit_block(text: str, block: str, wanted: Mapping[str, Any], is_ours: IsOurs) -> str:
    """Make our items in one top-level block the wanted ones, and leave the user's items there alone."""
    found = _by_name((load(text) or {}).get(block) or {})
    ours = {name: value for name, value in found if is_ours(name, value)}
    written = {name: value for name, value in wanted.items() if name not in dict(found)}
    # An artifact is written only once, since its description and labels are then the user's.
    for name in ours.keys() & wanted.keys():
        if block == "stages" and _meaning(ours[name]) != _meaning(wanted[name]):
            written[name] = _with_users_keys(wanted[name], ours[name])
        elif block == "plots" and ours[name] != wanted[name]:
            written[name] = wanted[name]
    gone = ours.keys() - wanted.keys()
    if not written and not gone:
        return text

    def edit(document: Any) -> None:
        items = document.get(block) or (CommentedSeq() if _BLOCKS[block] is list else CommentedMap())
        items.fa.set_block_style()
        if isinstance(items, list):
            for index in reversed(range(len(found))):
                if found[index][0] in {*gone, *written}:
                    del items[index]
            items.extend({name: _laid_out(value, name, depth=2)} for name, value in written.items())
        else:
            _place_items(items, list(wanted), written, gone, is_stage=block == "stages")
        if not items:
            del document[block]
        elif block in document or "stages" not in document:
            document[block] = items
        else:
            document.insert(list(document).index("stages"), block, items)

    return edit_yaml(text, edit, _is_spaced)


@contextmanager
def dvc_index() -> Iterator[Any]:
    """Yield DVC's own view of the stages, with every `foreach` and `${...}` spelled out."""
    from dvc.exceptions import DvcException
    from dvc.repo import Repo

    try:
        with Repo(".") as repo:
            yield repo.index
    except DvcException as error:
        raise CorpusmillError(f"DVC can't read this project: {error}") from None


def outputs_of_user() -> list[Path]:
    """Return what the user's own stages make."""
    if not (theirs := stages_of_user(read_pipeline())):
        return []
    with dvc_index() as index:
        return [Path(str(out)) for out in index.outs if out.stage.addressing.partition("@")[0] in theirs]


def _meaning(stanza: Stanza | None) -> Any:
    """Return what a stanza says, whatever the order of its lists, which `dvc freeze` sorts."""
    if stanza is None:
        return None
    body = body_of(without_users_keys(stanza))
    lists = {
        key: sorted(json.dumps(each, sort_keys=True) for each in value)
        for key, value in body.items()
        if isinstance(value, list)
    }
    return stanza.get("foreach"), body | lists


def _is_our_artifact(name: str, value: Any) -> bool:
    ours = artifacts(kinds().values())
    return name in ours and isinstance(value, dict) and value.get("path") == ours[name]["path"]


def _by_name(items: Any) -> list[tuple[str, Any]]:
    """Pair a block's items with their names. An item of a list goes by its only key, or has no name."""
    if isinstance(items, dict):
        return list(items.items())
    return [
        next(iter(each.items())) if isinstance(each, dict) and len(each) == 1 else ("", each)
        for each in items
    ]


def _with_users_keys(ours: Stanza, found: Stanza) -> Stanza:
    kept = {key: value for key, value in body_of(found).items() if key in _USERS_KEYS}
    return ours | ({"do": ours["do"] | kept} if "do" in ours else kept)


def _place_items(
    items: CommentedMap, order: list[str], written: Mapping[str, Any], gone: set[str], *, is_stage: bool
) -> None:
    """Remove and replace items of a mapping, and insert each new one after those that come before it."""
    for name in gone:
        del items[name]
    place = 0
    for name in order:
        if name in written:
            value = _laid_out(written[name], name, depth=1, spread=is_stage)
            if name in items:
                items[name] = value
            else:
                items.insert(place, name, value)
        place = max(place, list(items).index(name)) + 1


def _laid_out(value: Any, key: str, *, depth: int, spread: bool = False) -> Any:
    """Style a value to stand on its key's line if it fits there, and else to have a line for each item."""
    if not isinstance(value, dict | list):
        return value
    is_files = isinstance(value, list) and all(isinstance(each, dict) for each in value)  # such as metrics
    fits = len(f"{'  ' * depth}{key}: {inline(value)}") <= _WIDTH
    if fits and not (spread or is_files or key in ("do", "foreach")):
        return flow(value)
    if isinstance(value, dict):
        return {name: _laid_out(each, name, depth=depth + 1) for name, each in value.items()}
    return [_laid_out(each, "-", depth=depth + 1, spread=True) for each in value]


def _is_spaced(path: KeyPath) -> bool:
    """Tell whether a key starts a block or a stanza, which a blank line sets off."""
    return len(path) == 1 or path[:-1] == ("stages",)
