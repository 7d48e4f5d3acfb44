"""Make a new project's params.yaml from a recipe, and the user's data, examples, budget and model."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from corpusmill.core import layout
from corpusmill.core.errors import REQUIREMENTS, CorpusmillError
from corpusmill.project.chat_recipe import fit_chat_recipe
from corpusmill.project.editing import REMOVED, with_changes
from corpusmill.project.places import Place, places_of
from corpusmill.project.sync import template_root
from corpusmill.settings.base import OUR_TOKENIZER
from corpusmill.settings.inputs import KIND_OF_PLACE, LocalSource
from corpusmill.settings.params import Params, parse_params

# The flags of `init` that each recipe takes. The others take none.
_FLAGS = {
    "pretrain": ("--data", "--tokens"),
    "select": ("--data", "--like", "--tokens"),
    "crawl": ("--data", "--like", "--tokens"),
    "chat": ("--data", "--model"),
}


def first_params(
    recipe: str,
    root: Path,
    data: Sequence[str] = (),
    likes: Sequence[str] = (),
    tokens: int | str | None = None,
    model: str | None = None,
) -> tuple[bytes, list[str]]:
    """Return the params.yaml of a project at `root`, and a line for the user about each choice made."""
    content = _recipe(recipe)
    for flag, value in {"--data": data, "--like": likes, "--tokens": tokens, "--model": model}.items():
        if value and flag not in _FLAGS.get(recipe, ()):
            others = " or ".join(name for name, flags in _FLAGS.items() if flag in flags)
            raise CorpusmillError(f"The {recipe} recipe takes no {flag}. Leave it out, or choose {others}.")
    heap, examples = places_of("--data", data, root), places_of("--like", likes, root)
    if recipe == "chat":
        return fit_chat_recipe(content, heap, model, root)
    if recipe == "select":
        from corpusmill.project.heap import fit_recipe  # The readers are slow to import.

        fitted = fit_recipe(heap, examples, tokens, root)
        return with_changes(content, fitted.changes), fitted.notes
    # A recipe's first local source is the text, and its second the examples.
    inputs = zip(parse_params(content).sources.local, ("--data", "--like"), (heap, examples), strict=False)
    for name, flag, places in inputs:
        if places:
            content = with_changes(content, _reading(parse_params(content), name, flag, places))
    if recipe == "crawl" and not likes:
        content = with_changes(content, _without_selection(parse_params(content)))
    if tokens:
        content = with_changes(content, _with_budget(parse_params(content), tokens))
    return content, []


def recipe_names() -> list[str]:
    return sorted(recipe.stem for recipe in (template_root() / "recipes").glob("*.yaml"))


def _recipe(recipe: str) -> bytes:
    """Return a recipe's params.yaml, less the sources that only corpusmill's own repository has."""
    if missing := [
        name for name in ("stages", "recipes", REQUIREMENTS.name) if not (template_root() / name).exists()
    ]:
        raise CorpusmillError(
            f"{template_root()} lacks {', '.join(missing)}, which a new project needs. "
            "Restore what is missing, or install corpusmill again."
        )
    if recipe not in recipe_names():
        raise CorpusmillError(f"There is no recipe {recipe!r}. Choose one of: {', '.join(recipe_names())}.")
    content = (template_root() / "recipes" / f"{recipe}.yaml").read_bytes()
    return with_changes(
        content, without_sources(content, lambda source: source.path in ("corpusmill", "docs"))
    )


def _with_budget(params: Params, tokens: int | str) -> dict[str, Any]:
    """Return the changes that make a recipe's selection, or else its shards, take this many tokens."""
    if selection := params.sources.selected.get("best"):
        key = selection.key
        return {f"{key}.keep": REMOVED, f"{key}.tokens": tokens, f"{key}.tokenizer": OUR_TOKENIZER}
    return {"shards.pretrain.train_tokens": tokens}


def without_sources(content: bytes, is_gone: Callable[[LocalSource], bool]) -> dict[str, Any]:
    """Return the changes to params.yaml for a project that lacks a folder of ours, such as the package."""
    params = parse_params(content)
    changes: dict[str, Any] = {}
    gone = [name for name, source in params.sources.local.items() if is_gone(source)]
    others = params.quality and set(params.quality.sources) - set(gone)
    for name in gone:
        users = {each.key for each in params.inputs() if (each.role, each.value) == ("source", name)}
        is_reference = any(name in curated.decontaminate for curated in params.sources.curated.values())
        if not is_reference and users <= ({f"quality.sources.{name}"} if others else set()):
            changes |= dict.fromkeys([*users, f"sources.local.{name}"], REMOVED)
        else:  # what is left of the project's code
            changes[f"sources.local.{name}"] = {"path": layout.STAGES.name, "include": ["**/*.py"]}
    return changes


def _without_selection(params: Params) -> dict[str, Any]:
    """Return the changes that take the learned filter and its examples out of a recipe."""
    changes: dict[str, Any] = {"sources.selected": REMOVED}
    for name, selection in params.sources.selected.items():
        is_last = len(params.sources.local) == 1  # as when the crawl is on the Hub
        changes["sources.local" if is_last else f"sources.local.{selection.like}"] = REMOVED
        changes |= {each.key: selection.source for each in params.inputs() if each.value == name}
    return changes


def _reading(params: Params, name: str, flag: str, found: Sequence[Place]) -> dict[str, Any]:
    """Return the changes that point one of a recipe's local sources at the user's data."""
    (key,) = found[0]
    if len(found) > 1 and (datasets := [each["dataset"] for each in found if "dataset" in each]):
        raise CorpusmillError(
            f"{flag} names the Hub dataset {datasets[0]} and more, but only paths can share a source. Start "
            "without it, and add it to `sources.hub` and to a mix in params.yaml."
        )
    if not all(key in each for each in found):
        raise CorpusmillError(
            f"{flag} names both paths and URLs, which can't share a source. Start with the paths, and add "
            "the URLs to `sources.remote` and to a mix in params.yaml."
        )
    value, kind = [each[key] for each in found] if len(found) > 1 else found[0][key], KIND_OF_PLACE[key]
    if kind == "local":
        return {f"sources.local.{name}.path": value}
    settings = {key: value} | params.sources.local[name].model_dump(exclude={"path"}, exclude_unset=True)
    section = f"sources.{kind}"
    added = {f"{section}.{name}": settings} if getattr(params.sources, kind) else {section: {name: settings}}
    return added | {f"sources.local.{name}" if len(params.sources.local) > 1 else "sources.local": REMOVED}
