"""Fit the `chat` recipe to the user's chats, and to the model that they will tune.

The recipe is edited as text, since its comments hold settings that must name the model too.
"""

import re
import tempfile
from collections.abc import Sequence
from pathlib import Path

from corpusmill.core import layout
from corpusmill.core.errors import CorpusmillError, warn
from corpusmill.core.files import read_json
from corpusmill.project.editing import inline
from corpusmill.project.places import Place, by_kind, hub_name, named, path_in_project
from corpusmill.settings.base import OUR_TOKENIZER
from corpusmill.settings.params import parse_params
from corpusmill.settings.tokenizers import PretrainedSettings

_OUR_NAMES = ("chats", "benchmark", "best", "sft", "pairs")
_BLOCK_SIZE = 2048  # as the recipe has it
_MODEL_PREFIX = re.compile(r"^(hf://|https://huggingface\.co/)")
_DEMO_SOURCE = f"  local:\n    demo: {{path: {layout.DEMO_CHATS.as_posix()}}}\n"
_TRAINED_TOKENIZER = re.compile(r"^tokenizer:\n(.+\n)+\n", re.MULTILINE)


def fit_chat_recipe(
    recipe: bytes, data: Sequence[Place], model: str | None, root: Path
) -> tuple[bytes, list[str]]:
    """Return the params.yaml of a project at `root`, and a line for the user about each choice."""
    text, notes = recipe.decode(), list[str]()
    if model is not None:
        text, notes = _with_model(text, model, root)
    if data:
        text = _with_sources(text, named(data, _OUR_NAMES))
    cleaning = parse_params(text).sources.curated["chats"]
    rules = [key for key, value in cleaning if value == "drop"]
    notes += [
        f"`chats` joins {', '.join(cleaning.source)}, and drops copies, {', '.join(rules)}.",
        "If your chats teach when to refuse, as safety and tool sets do, set `refusals: keep`.",
        "Comments in params.yaml show how to keep a benchmark out, select with a model and add a DPO set.",
    ]
    return text.encode(), notes


def _with_sources(text: str, places: dict[str, Place]) -> str:
    """Write the user's sources in the place of the demo's. `local` comes last, for the benchmark's line."""
    lines = []
    for kind, sources in reversed(by_kind(places).items()):
        if sources or kind == "local":
            lines.append(f"  {kind}:\n" if sources else f"  # {kind}:\n")
        lines += [f"    {inline({name: place})[1:-1]}\n" for name, place in sources.items()]
    return text.replace("[demo]", inline(list(places))).replace(_DEMO_SOURCE, "".join(lines))


def _with_model(text: str, typed: str, root: Path) -> tuple[str, list[str]]:
    """Put a model's tokenizer in the place of the one that the recipe would train."""
    note: str | None
    if (model := path_in_project(typed, root)) and (root / model).is_dir():
        note, context = _about_template(root / model, typed), _context_of(root / model)
        tokenizer, section = model, ""
    elif not model and (model := hub_name(typed, _MODEL_PREFIX)):
        note, context = _about_published(model)
        tokenizer = layout.pretrained_path("model").as_posix()
        section = f"pretrained:\n  model: {inline({'repo': model})}\n\n"
    else:
        raise CorpusmillError(
            f"--model is {typed}, which is no folder. Name a model's folder, or a model on the Hub as "
            "OWNER/NAME or hf://OWNER/NAME."
        )
    values = {OUR_TOKENIZER: inline(tokenizer), "OWNER/NAME": inline(model)}
    text = re.sub("|".join(values), lambda found: values[found[0]], _TRAINED_TOKENIZER.sub(section, text))
    if context and context <= _BLOCK_SIZE:  # An example has one token more than its block.
        text = text.replace(f"block_size: {_BLOCK_SIZE}", f"block_size: {context - 1}")
    return text, [note] if note else []


def _about_published(repo: str) -> tuple[str | None, int | None]:
    """Download a model's tokenizer for its template and context. The Hub may be out of reach for now."""
    from corpusmill.hub.models import download_tokenizer  # It is slow to import.

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "tokenizer")
        try:
            download_tokenizer(PretrainedSettings(repo=repo).at("pretrained.model"), folder)
        except CorpusmillError as error:
            warn(f"{repo} can't be fetched yet. Mend this before you build:\n{error}")
            return None, None
        return _about_template(folder, repo), _context_of(folder)


def _context_of(folder: Path) -> int | None:
    """Return the most tokens that a model takes, if its configuration says so."""
    config = read_json(path) if (path := folder / "config.json").is_file() else {}
    context = config.get("max_position_embeddings") or config.get("n_positions")
    return context if isinstance(context, int) else None


def _about_template(folder: Path, model: str) -> str:
    """Say which template will write the chats, or stop if none can."""
    from corpusmill.chat.encoder import own_template  # These are slow to import.
    from corpusmill.chat.rendering import templates_of
    from corpusmill.tokens.tokenizer import load_tokenizer

    tokenizer = load_tokenizer(folder, fast=False)
    if templates_of(tokenizer):
        return f"The chats get the tokenizer and the chat template of {model}."
    if built_in := own_template(tokenizer):
        return f"{model} has no chat template. The chats get `{built_in}`, for which it has the markers."
    raise CorpusmillError(
        f"--model is {model}, which has no chat template, and no markers for one of ours. Name its "
        "instruction-tuned version, or save the model in a folder with a chat_template.jinja."
    )
