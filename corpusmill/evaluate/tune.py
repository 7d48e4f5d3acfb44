"""Run `corpusmill tune`, which searches a mix's weights or a selected source's `keep`."""

import argparse
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from corpusmill.core import layout
from corpusmill.core.errors import CorpusmillError, warn
from corpusmill.core.snapshots import MANIFEST, open_snapshot
from corpusmill.core.terminal import prepare_output, print_table
from corpusmill.curate.select import read_scores
from corpusmill.evaluate.inputs import (
    add_shared_arguments,
    built_tokenizer,
    open_encoding,
    open_sources,
    open_targets,
    refuse_changed,
    require_sources,
)
from corpusmill.evaluate.outcomes import as_json, print_comparison
from corpusmill.evaluate.search import PRESENT, TUNED, TunedKeep, TunedMix, demand_on, tune_keep, tune_mix
from corpusmill.project.editing import set_params
from corpusmill.project.evidence import wording_of
from corpusmill.settings.evaluation import BYTES
from corpusmill.settings.params import Params, load_params
from corpusmill.settings.selected import scores_path


@dataclass(frozen=True)
class _Proposal:
    """What a search found, in the forms that are printed and written."""

    changes: Mapping[str, float]  # by dotted key; none if the present settings are the best found
    found: dict[str, Any]  # for --json
    table: list[list[str]]
    remark: str
    tuned: TunedMix | TunedKeep


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help="a mixed or a selected source")
    add_shared_arguments(parser, tokens="the source's budget, up to a quick one")
    parser.add_argument("--write", action="store_true", help="put what is found in params.yaml")


def run(arguments: argparse.Namespace) -> None:
    """Search, print what was found, and write it to params.yaml if asked."""
    prepare_output()
    params, name = load_params(), arguments.source
    require_sources(params, [name])
    tunable = [*params.sources.mixed, *params.sources.selected]
    if name not in tunable:
        advice = f"Name one: {', '.join(tunable)}." if tunable else "Add one to params.yaml."
        raise CorpusmillError(
            f"Only a mixed or a selected source has something to tune, and {name} is neither. {advice}"
        )
    search = _propose_weights if name in params.sources.mixed else _propose_keep
    proposal = search(params, name, arguments.on, arguments.tokens)
    if arguments.json:
        _print_json(name, proposal)
    else:
        _print(name, proposal)
    if not proposal.changes:
        return
    advice = "--write puts it in params.yaml."
    if arguments.write:
        if (verdict := proposal.tuned.gain["candidates"][TUNED]["verdict"]) != "better":
            warn(f"On text that the search did not see, the verdict on what is written is {verdict}.")
        set_params(proposal.changes)
        advice = "Written to params.yaml. `corpusmill build` builds it."
    if not arguments.json:
        print(advice)


def _propose_weights(params: Params, name: str, on: list[str], tokens: int | None) -> _Proposal:
    mix, path = params.sources.mixed[name], layout.snapshot_path(name)
    if len(mix.sources) < 2:
        raise CorpusmillError(
            f"params.yaml: {mix.key} has one source, so there are no weights to tune. Add another."
        )
    sources = open_sources(params, list(mix.sources | (mix.anneal.sources if mix.anneal else {})))
    refuse_changed(params, [*sources, *on])
    targets = open_targets(params, on, sources, open_encoding(mix.tokenizer or BYTES, sources))
    built = open_snapshot(path).manifest.get("sources") if (path / MANIFEST).exists() else None
    tuned = tune_mix(mix, sources, targets, tokens=tokens, built=built, template=params.template_of_mix(name))
    present = tuned.present
    passes = {source: round(count, 2) for source, count in tuned.passes.items()}
    table = [["source", "present", "tuned", "passes"]]
    table += [
        [each, f"{present[each]:.4f}", f"{tuned.weights[each]:.4f}", f"{passes[each]:.2f}"]
        for each in present
    ]
    changes = {f"{mix.key}.sources.{source}": weight for source, weight in tuned.weights.items()}
    no_budget = (
        f"It has no budget, so nothing repeats. Set {mix.key}.{wording_of(tuned.gain).unit} to allow that."
    )
    return _Proposal(
        changes if tuned.weights != present else {},
        {"weights": tuned.weights, "present": present, "passes": passes},
        table,
        "" if mix.tokens or mix.bytes else no_budget,
        tuned,
    )


def _propose_keep(params: Params, name: str, on: list[str], tokens: int | None) -> _Proposal:
    selected = params.sources.selected[name]
    if selected.tokens or selected.count:
        raise CorpusmillError(
            f"params.yaml: {selected.key} fills a budget or a count, so it has no `keep` to tune. "
            "`corpusmill compare` tells what it gains."
        )
    pool = layout.source_name(selected.source)
    sources, demand = open_sources(params, [pool]), demand_on(params, name)
    scores = read_scores(scores_path(name), sources[pool], selected.sign)
    refuse_changed(params, [*sources, *on])
    encoding = open_encoding(demand.tokenizer if demand else built_tokenizer(params, [name]), sources)
    targets = open_targets(params, on, sources, encoding)
    tuned = tune_keep(selected, sources[pool], scores, targets, demand=demand, tokens=tokens)
    table = [["keep", "bits/byte", "passes", ""]]
    for keep, trial in tuned.trials.items():
        marks = [mark for mark, value in ((PRESENT, tuned.present), (TUNED, tuned.keep)) if value == keep]
        table.append([f"{keep:g}", f"{trial.bits_per_byte:.4f}", f"{trial.passes:.2f}", ", ".join(marks)])
    trials = [
        {"keep": keep, **{key: round(figure, 5) for key, figure in asdict(trial).items()}}
        for keep, trial in tuned.trials.items()
    ]
    if demand:
        origin_of_budget = f"what {demand.setting} takes from it"
    else:
        origin_of_budget = "--tokens" if tokens else "its present size; --tokens sets another"
    return _Proposal(
        {f"{selected.key}.keep": tuned.keep} if tuned.keep != tuned.present else {},
        {"keep": tuned.keep, "present": tuned.present, "trials": trials},
        table,
        f"That is {origin_of_budget}.",
        tuned,
    )


def _print_json(name: str, proposal: _Proposal) -> None:
    tuned, gain = proposal.tuned, proposal.tuned.gain
    report = {
        "format_version": 1,
        "name": name,
        **proposal.found,
        **as_json(gain["candidates"][TUNED]),
        "present_bits_per_byte": gain["candidates"][PRESENT]["bits_per_byte"],
        "budget": tuned.budget,
        "max_repeats": tuned.max_repeats,
        "tokens": gain["tokens"],
        "tokenizer": gain["tokenizer"],
    }
    print(json.dumps(report, indent=2))


def _print(name: str, proposal: _Proposal) -> None:
    tuned = proposal.tuned
    limit = f"up to {tuned.max_repeats:g} passes" if tuned.max_repeats > 1 else "one pass"
    print(
        f"{name}, for {tuned.budget:,} {wording_of(tuned.gain).unit} in {limit}. {proposal.remark}".strip(),
        end="\n\n",
    )
    print_table(proposal.table, right=(1, 2))
    if proposal.changes:
        print("\nOn the half of the scored text that the search did not see:")
        print_comparison(tuned.gain)
    else:
        print("\nThe search found nothing better than the present settings.")
