"""Does the recipe that `selected` and `tune` find reach the pool's loss with half the tokens?

The search sees the pool, with no labels, and a hundred documents of each target: half as examples for
the filter, and half as the text that `tune` scores. The transformer is judged on a hundred others.
"""

from pathlib import Path

import numpy as np

from benchmarks.harness import stage
from benchmarks.proxy.chart import Curves, draw_curves
from benchmarks.proxy.projects import command, start_project, texts_of
from benchmarks.proxy.reference import STEP_TOKENS, STEPS, Reference
from benchmarks.proxy.texts import DOMAINS, KEPT_OUT
from corpusmill.core.files import write_bytes

TARGETS = ("encyclopedia", "code")
SEEDS, SCORINGS = 3, 6


def find_recipe(reference: Reference, work: Path) -> list[str]:
    examples = {name: reference.texts.path(f"{name}_examples") for name in TARGETS}
    selected = {f"like_{name}": {"source": "pool", "like": name, "keep": 0.1} for name in TARGETS}
    mix = {
        "sources": dict.fromkeys([*selected, "pool"], 1),
        "tokenizer": reference.tokenizer.path,
        "tokens": STEPS // 2 * STEP_TOKENS,
    }
    folder = start_project(
        work / "payoff",
        {"pool": reference.texts.path("pool"), **examples},
        sources={"selected": selected, "mixed": {"recipe": mix}},
        held_out=dict.fromkeys(TARGETS, KEPT_OUT // 2),
    )
    stage(folder, "held_out")
    for target, name in zip(TARGETS, selected, strict=True):
        stage(folder, "score", name)
        print(f"{name}: keep {command(folder, 'tune', name, '--on', target, '--write')['keep']}", flush=True)
        stage(folder, "selected", name)
    tuned = command(folder, "tune", "recipe", "--write")
    print(f"recipe: weights {tuned['weights']}, passes {tuned['passes']}", flush=True)
    stage(folder, "mix", "recipe")
    return texts_of(folder, "recipe")


def pay(reference: Reference, work: Path, chart: Path) -> None:
    runs = {
        "the pool": (reference.texts.read("pool"), STEPS, SCORINGS),
        "the tuned recipe": (find_recipe(reference, work), STEPS // 2, SCORINGS // 2),
    }
    curves: dict[str, Curves] = {domain: {} for domain in DOMAINS}
    for name, (texts, steps, scorings) in runs.items():
        result = reference.train(texts, steps=steps, seeds=SEEDS, scorings=scorings)
        print(f"{name}: {steps * STEP_TOKENS:,} tokens, {result['seconds'] / SEEDS:.0f} CPU seconds a seed")
        tokens = np.arange(1, scorings + 1) * steps * STEP_TOKENS / scorings
        for domain in DOMAINS:
            curves[domain][name] = tokens, np.array(result["bits_per_byte"][domain])
    print(f"\n| Domain | {' | '.join(runs)} |\n|---|---|---|")
    for domain, lines in curves.items():
        cells = (", ".join(f"{score:.3f}" for score in scores[:, -1]) for _, scores in lines.values())
        print(f"| {domain}{' (target)' * (domain in TARGETS)} | {' | '.join(cells)} |")
    order = [*TARGETS, *(domain for domain in DOMAINS if domain not in TARGETS)]
    panels = {f"{domain}{' (target)' * (domain in TARGETS)}": curves[domain] for domain in order}
    write_bytes(chart, draw_curves(panels).encode())
