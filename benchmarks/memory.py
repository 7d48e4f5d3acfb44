"""Each stage at one size and at ten times that size, to show how its memory grows."""

import shutil

from benchmarks import sft
from benchmarks.harness import ROOT, Run, project, report, stage
from benchmarks.inputs import GPT2, Inputs
from benchmarks.steps import in_turn

MEGABYTES = 50
_RULES = {
    "language": ["en"],
    "gopher_repetition": True,
    "gopher_quality": "fineweb",
    "c4": "fineweb",
    "fineweb_quality": True,
    "dedup": "near",
    "dedup_lines": True,
}
_STAGES = (
    *("ingest speeches", "curate clean", "set_aside", "score best", "selected best"),
    *("tokenizer", "vocab_bundle", "holdout test", "holdout train", "corpus"),
    *("communication", "quality", "shards pretrain"),
)


def run(inputs: Inputs) -> None:
    small, large = (_text_stages(inputs, size) for size in (MEGABYTES, 10 * MEGABYTES))
    for name in _STAGES:
        report(f"`{name}`, {MEGABYTES * inputs.scale:g} MB", small[name], "ten times the text", large[name])
    _chat_set(inputs)


def _text_stages(inputs: Inputs, megabytes: int) -> dict[str, Run]:
    folder = inputs.work / "memory"
    shutil.rmtree(folder, ignore_errors=True)
    settings = {
        "sources.local.speeches": {"path": str(inputs.text(megabytes))},
        "sources.local.chats": {"path": str(inputs.chats)},
        "sources.local.docs.path": str(ROOT / "docs"),
        "sources.curated": {"clean": {"source": "speeches", **_RULES}},
        "sources.selected": {"best": {"source": "speeches", "like": "chats", "keep": 0.1}},
        "corpus.rows": None,
        "holdout.test_rows": 100,
        "holdout.train_rows": 100,
        "communication.sources": {"speeches": 1},
        "quality.sources": {"docs": 3},
    }
    project(folder, settings)
    shutil.copytree(ROOT / GPT2, folder / GPT2)
    in_turn(folder, "ingest chats", "ingest docs")
    runs = {command: stage(folder, *command.split()) for command in _STAGES}
    shutil.rmtree(folder)
    return runs


def _chat_set(inputs: Inputs) -> None:
    """The larger set takes the same snapshot again as ten sources."""
    settings = sft.settings_for(inputs)
    folder = project(inputs.work / "memory", settings)
    stage(folder, "ingest", "chats")
    small = stage(folder, "sft")
    names = [f"chats{number}" for number in range(10)]
    sources = {f"sources.local.{name}": settings["sources.local.chats"] for name in names}
    project(folder, settings | sources | {"sft.sources": dict.fromkeys(names, 1)})
    for name in names:
        shutil.copytree(folder / "data/raw/chats", folder / "data/raw" / name)
    report(
        f"`sft`, {int(sft.CHATS * inputs.scale):,} chats", small, "ten times as many", stage(folder, "sft")
    )
    shutil.rmtree(folder)
