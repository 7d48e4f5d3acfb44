"""Build a project with one command: mend merge conflicts, sync, run `dvc repro`, and sum up the result."""

import argparse
import shlex
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tqdm import tqdm

from corpusmill.core import layout
from corpusmill.core.errors import CorpusmillError, printable
from corpusmill.core.files import read_json
from corpusmill.core.terminal import print_wrapped
from corpusmill.project import conflicts, revisions
from corpusmill.project.checks import refuse_known_faults
from corpusmill.project.dvc_yaml import outputs_of_user, read_pipeline, stages_of_user
from corpusmill.project.evidence import print_evidence
from corpusmill.project.frozen import refuse_absent
from corpusmill.project.id_changes import changed_vocabularies, note_vocabularies
from corpusmill.project.losses import losses_of
from corpusmill.project.repro import OUTCOMES, repro
from corpusmill.project.stanzas import output_paths, stage_names
from corpusmill.project.sync import sync
from corpusmill.settings.base import suggestion
from corpusmill.settings.params import Output, Params, load_params, names_meant


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "targets",
        nargs="*",
        metavar="TARGET",
        help="a stage, or a name or path such as shards/NAME or data/tokenizer (default: everything)",
    )
    parser.add_argument(
        "--refresh", action="store_true", help="first look for new, changed and removed files at each URL"
    )


def run(arguments: argparse.Namespace) -> int:
    """Build the targets and all that they need, and return DVC's status."""
    revisions.refuse_old_scripts()
    # The first release's projects have no revisions, and `sync` refuses them.
    mended = conflicts.mend_conflicts() if revisions.project_file().is_file() else []
    if mended:
        print_wrapped(f"Mended the merge conflicts in {', '.join(path.as_posix() for path in mended)}.")
    params = load_params()
    stages = [stage for target in arguments.targets for stage in _stages_meant(target, params)]
    if changed := sync(params):
        print_wrapped(f"dvc.yaml: updated {', '.join(changed)}.")
    if is_merging := bool(mended) or conflicts.is_merging():
        conflicts.check_out_cached()
    refuse_known_faults(params)
    for entry in (entry for entry in params.entries() if entry.is_frozen):
        refuse_absent(entry.key)
    if arguments.refresh:
        from corpusmill.readers.remote import refresh  # The readers are slow to import.

        for name, source in params.sources.remote.items():
            print_wrapped(f"{source.key}: {refresh(source, layout.listing_path(name))}.")
    if spliced := conflicts.void_spliced_entries():
        print_wrapped(
            f"Both merged branches changed {', '.join(spliced)}, so what dvc.lock records there is checked."
        )

    note_vocabularies(params)
    status, outcomes = repro(list(dict.fromkeys(stages)), params)
    if status:
        _print_id_changes(params)
        print("The build did not finish. `corpusmill build` goes on from where it stopped.", file=sys.stderr)
        return status
    _print_summary(params, outcomes)
    for name in params.compare:
        if f"compare@{name}" in outcomes and (metrics := layout.metrics_path("compare", name)).is_file():
            print_evidence(read_json(metrics))
    _print_id_changes(params)
    if not is_merging:
        print(f"\nNext: {shlex.join(['corpusmill', 'verify', *_verifiable(params, stages)])}")
    elif stages:
        print("\nNext: run `corpusmill build` with no target, to bring all of the merge up to date.")
    else:
        print(f"\nNext, to finish the merge:\n  {conflicts.commit_advice()}")
    return 0


def _stages_meant(target: str, params: Params) -> list[str]:
    """Return DVC's targets for a stage, a group of stages, or an output's name or path."""
    ours = stage_names(params)
    theirs = stages_of_user(read_pipeline())
    groups = {stage.partition("@")[0] for stage in ours}
    if target in ours or target in groups or target.partition("@")[0] in theirs:
        return [target]
    outputs = {output.name: output for output in params.outputs()}
    try:
        names = names_meant(target, {name: output.path for name, output in outputs.items()})
    except CorpusmillError:
        if makers := [stage for stage, paths in output_paths(params).items() if Path(target) in paths]:
            return makers
        is_dvc_file = target.endswith(".dvc") or layout.PIPELINE.name in target
        if is_dvc_file or Path(target) in outputs_of_user():
            return [target]
        choices = dict.fromkeys([*outputs, *sorted(ours), *theirs])
        raise CorpusmillError(
            f"There is no stage or output {target!r}. {suggestion(target, choices)}"
        ) from None
    return [outputs[name].stage for name in names]


def _verifiable(params: Params, stages: Sequence[str]) -> list[str]:
    """Return the names by which `verify` knows the outputs of these stages."""
    return [each.name for each in params.outputs() if {each.stage, each.stage.partition("@")[0]} & {*stages}]


def _print_summary(params: Params, outcomes: Mapping[str, str]) -> None:
    """Print a line for each product that the build reached, and then what was lost on the way."""
    counts = Counter(outcomes.values())
    totals = [f"{counts[outcome]} {outcome}" for outcome in OUTCOMES.values() if counts[outcome]]
    print(f"\nStages: {', '.join(totals) or 'none to run'}.")
    rows, losses, listed = [], [], set()
    for output in params.outputs():
        if output.stage in outcomes and output.path.exists():
            metrics = read_json(output.metrics) if output.metrics.is_file() else {}
            rows.append((output.path, _count(output, metrics), outcomes[output.stage]))
            listed.add(output.stage)
            if lost := losses_of(output, metrics):
                reasons = ", ".join(f"{count:,} {reason}" for reason, count in lost.most_common())
                losses.append(f"  {output.name}: {reasons} ({output.metrics.as_posix()})")
    if "report" in outcomes and layout.REPORT.exists():
        rows.append((layout.REPORT, "", outcomes["report"]))
        listed.add("report")
    width = max((len(path.as_posix()) for path, _, _ in rows), default=0)
    for path, count, outcome in rows:
        print(printable(f"  {path.as_posix():{width}}  {count:>24}  {_disk_size(path):>8}  {outcome}"))
    if others := [stage for stage, outcome in outcomes.items() if outcome == "built" and stage not in listed]:
        print_wrapped(f"Also built: {', '.join(others)}.")
    if losses:
        print("\nLost or cut short:")
        for line in losses:
            print_wrapped(line)


def _print_id_changes(params: Params) -> None:
    for change in changed_vocabularies(params):
        print()
        print_wrapped(change)


def _count(output: Output, metrics: Mapping[str, Any]) -> str:
    """Return an output's size in its own unit, or nothing if its metrics have none."""
    match output.reader:
        case "snapshot":
            parts, key, unit = [metrics], "kept", "documents"
        case "held_out" | "set_aside":
            parts, key, unit = list(metrics.get("sources", {}).values()), "kept", "documents"
        case "tokenizer" | "bundle":
            parts, key, unit = [metrics], "vocab_size", "entries"
        case "windows":
            parts, key, unit = [metrics], "sequences" if "sequences" in metrics else "kept", "rows"
        case "sft":
            parts, key, unit = [metrics.get("train", {}), metrics.get("validation", {})], "tokens", "tokens"
        case "shards":
            parts, key, unit = list(metrics.get("splits", {}).values()), "tokens", "tokens"
        case "stream":
            parts, key, unit = [metrics], "tokens", "tokens"
        case _:
            return ""
    counts = [part[key] for part in parts if key in part]
    if not counts:
        return ""
    return f"{sum(counts):,} {unit.removesuffix('s') if sum(counts) == 1 else unit}"


def _disk_size(path: Path) -> str:
    size = sum(file.stat().st_size for file in (path, *path.rglob("*")) if file.is_file())
    return str(tqdm.format_sizeof(size, "B"))
