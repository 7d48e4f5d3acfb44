"""Mend the conflicts that git leaves in the files that corpusmill and DVC write.

Git merges lines, and so can join one branch's inputs to the other's output in an entry of dvc.lock. That
would let stale data pass for fresh. Here each entry comes whole from one branch, so it stays a true record
of a run, and DVC itself reruns the stages that neither branch's run can serve.
"""

import json
import re
import shlex
from collections.abc import Iterator
from contextlib import suppress
from io import BytesIO
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from corpusmill.core import layout
from corpusmill.core.errors import CorpusmillError, warn
from corpusmill.hub import cache
from corpusmill.matching.choices import choices_bytes, joined_choices, parse_choices
from corpusmill.project import revisions
from corpusmill.project.dvc_yaml import dvc_index, synced
from corpusmill.project.editing import comments_in, save
from corpusmill.project.lock import Entries, lock_bytes, locked_stages, md5_of, parse_lock, read_locked_stages
from corpusmill.project.stanzas import pipeline
from corpusmill.project.stores import file_at, git
from corpusmill.settings.params import Params, load_params

# Git's diff3 style adds the common ancestor's lines after `|||||||`.
_CONFLICT = re.compile(
    rb"^<{7} [^\n]*\n(?P<ours>.*?)(?:^\|{7}[ \r\n].*?)??^={7}\r?\n(?P<theirs>.*?)^>{7} [^\n]*\n?",
    re.MULTILINE | re.DOTALL,
)
_STAGED, _BASE, _OURS, _THEIRS = ":0", ":1", ":2", ":3"  # the versions of a file in git's index
# With this as its command, an entry makes DVC look for a run that really happened, or else run the stage.
_NO_COMMAND = "unmerged"
_VERSIONED = (
    layout.PARAMS,
    layout.PIPELINE,
    layout.LOCK,
    revisions.RECORD,
    cache.FILE,
    *layout.RECORDS,
    layout.LISTINGS,
    layout.STAGES,
)
# A file or folder that git keeps while it replays commits, and the command that goes on from there.
_REPLAYS = {
    "rebase-merge": "git rebase --continue",
    "rebase-apply": "git rebase --continue",
    "CHERRY_PICK_HEAD": "git cherry-pick --continue",
}


def mend_conflicts() -> list[Path]:
    """Mend each file of ours that has conflict markers, and return those files.

    If a conflict is the user's to settle, nothing is written.
    """
    if _has_conflict(layout.PARAMS):
        raise CorpusmillError(
            "params.yaml has a merge conflict, and only you can choose between the settings. Edit it, "
            "remove git's markers, and run `corpusmill build` again. That mends the other files."
        )
    params = load_params()
    mended: dict[Path, bytes | None] = {}
    if _has_conflict(layout.PIPELINE):
        mended[layout.PIPELINE] = _merged_pipeline(params)
    for path in filter(_has_conflict, (revisions.RECORD, cache.FILE)):
        mended[path] = _merged_record(path)
    for path in filter(_has_conflict, layout.RECORDS):
        mended[path] = _merged_choices(path)
    if _has_conflict(layout.LOCK):
        mended[layout.LOCK] = lock_bytes(_merged_lock(params))
    if metrics := sorted(filter(_has_conflict, layout.METRICS.rglob("*"))):
        lock = mended.get(layout.LOCK) or (layout.LOCK.read_bytes() if layout.LOCK.is_file() else b"")
        recorded = {path: md5 for run in parse_lock(lock).values() for path, md5 in run.outs.items()}
        mended |= {path: _version_with_hash(path, recorded[path]) for path in metrics if path in recorded}
    for path, content in mended.items():
        if content is None:  # DVC then runs its stage again
            path.unlink()
        else:
            save(path, content)
    return list(mended)


def void_spliced_entries() -> list[str]:
    """Make DVC rerun each stage whose entry the merge at hand may have spliced, and return those stages.

    Git sees no conflict if one branch changed a setting to no effect, and the other the input and the output.
    Such an entry is neither branch's, yet every output in it is one that a branch had built.
    """
    is_under_way = git("rev-parse", "--verify", "MERGE_HEAD")
    parents = ("HEAD", "MERGE_HEAD") if is_under_way else ("HEAD^1", "HEAD^2")
    ours, theirs = (file_at(parent, layout.LOCK) for parent in parents)
    # Git's own result is the staged one. An entry that differs from it has been built on since.
    merged = file_at(_STAGED, layout.LOCK)
    if not (ours and theirs and merged) or any(map(_CONFLICT.search, (ours, theirs, merged))):
        return []
    sides, lock = [locked_stages(ours), locked_stages(theirs)], read_locked_stages()
    spliced = []
    for stage, entry in locked_stages(merged).items():
        runs = [side[stage] for side in sides if stage in side]
        built = [out for run in runs for out in run.get("outs", [])]
        has_no_new_output = all(out in built for out in entry.get("outs", []))
        if len(runs) == len(sides) and entry not in runs and has_no_new_output and lock.get(stage) == entry:
            lock[stage] = entry | {"cmd": _NO_COMMAND}
            spliced.append(stage)
    if spliced:
        save(layout.LOCK, lock_bytes(lock))
    return spliced


def is_merging() -> bool:
    """Return whether git is waiting for a conflict in this project to be settled."""
    return bool(git("ls-files", "--unmerged"))


def check_out_cached() -> None:
    """Check out what dvc.lock names and DVC's cache holds, such as the other branch's data.

    `dvc repro` would run a stage again whose data was fetched from a remote but never checked out.
    """
    from dvc.exceptions import DvcException
    from dvc_data.hashfile.checkout import CheckoutError, PromptError

    absent = []
    with dvc_index() as index:
        for out in index.outs:
            if not (out.use_cache and out.hash_info and out.changed_checksum()):
                continue
            if out.changed_cache():
                absent.append(str(out))
                continue
            # DVC refuses to replace a file that its cache lacks, so the user's own changes stay.
            with suppress(DvcException, CheckoutError, PromptError):
                out.checkout()
    if absent:
        warn(f"DVC's cache lacks {', '.join(absent)}. If a remote has that, `dvc pull` saves building it.")


def commit_advice() -> str:
    """Return the commands that finish the merge or the rebase."""
    paths = [path.as_posix() for path in (*_VERSIONED, layout.METRICS) if path.exists()]
    finish = "git commit"
    for name, command in _REPLAYS.items():
        if (found := git("rev-parse", "--git-path", name)) and Path(found.decode().strip()).exists():
            finish = command
    return f"git add {shlex.join(paths)}\n  {finish}"


def _has_conflict(path: Path) -> bool:
    return (
        path.is_file() and b"<<<<<<< " in (content := path.read_bytes()) and bool(_CONFLICT.search(content))
    )


def _marked_sides(path: Path) -> list[bytes]:
    """Return the file with each conflict settled for our side, and then for theirs."""
    return [_CONFLICT.sub(side, path.read_bytes()) for side in (rb"\g<ours>", rb"\g<theirs>")]


def _left_to_user(path: Path, reason: str) -> CorpusmillError:
    return CorpusmillError(
        f"{path.as_posix()} has a merge conflict that can't be mended for you: {reason}. Edit it, remove "
        "git's markers, and run `corpusmill build` again. Nothing was changed."
    )


def _merged_pipeline(params: Params) -> bytes:
    """Write our stanzas anew into both sides. If the two then agree, nothing of the user's was in dispute."""
    with suppress(YAMLError, CorpusmillError, UnicodeError):
        wanted = pipeline(params)
        sides = [synced(side.decode("utf-8-sig"), wanted) for side in _marked_sides(layout.PIPELINE)]
        comments = {comment for side in sides for _, comment in comments_in(side)}
        complete = [side for side in sides if comments <= {comment for _, comment in comments_in(side)}]
        if complete and _load(sides[0]) == _load(sides[1]):
            return complete[0].encode()
    raise _left_to_user(
        layout.PIPELINE, "it reaches your own stages or comments. For corpusmill's stanzas, keep either side"
    )


def _merged_record(path: Path) -> bytes:
    """Join the keys of both sides of revisions.yaml or commits.json."""
    try:
        joined = _union(*map(_load, _marked_sides(path)))
    except (YAMLError, ValueError) as error:
        raise _left_to_user(path, str(error).partition("\n")[0]) from None
    if path.suffix == ".json":
        return (json.dumps(joined, indent=2, sort_keys=True) + "\n").encode()
    content = BytesIO()
    YAML().dump(joined, content)
    return content.getvalue()


def _merged_choices(path: Path) -> bytes:
    """Join the entries of both sides of held_out.json or set_aside.json."""
    try:
        return choices_bytes(joined_choices(*(parse_choices(side, path) for side in _marked_sides(path))))
    except ValueError as error:
        raise _left_to_user(path, str(error)) from None


def _union(ours: Any, theirs: Any, key: str = "its content") -> Any:
    if isinstance(ours, dict) and isinstance(theirs, dict):
        shared = {name: _union(ours[name], theirs[name], name) for name in ours if name in theirs}
        return ours | theirs | shared
    if ours != theirs:
        raise ValueError(f"{key} is {ours} on one side and {theirs} on the other")
    return ours


def _load(content: str | bytes) -> Any:
    return YAML(typ="safe").load(content)


def _merged_lock(params: Params) -> Entries:
    """Choose for each stage the branch whose run fits the settings, and the runs chosen before it."""
    ours, theirs = (file_at(side, layout.LOCK) for side in (_OURS, _THEIRS))
    if ours is None or theirs is None:
        return _lock_from_markers()
    base = locked_stages(file_at(_BASE, layout.LOCK) or b"")
    sides = [(locked_stages(content), parse_lock(content)) for content in (ours, theirs)]

    def candidates(stage: str) -> Iterator[tuple[Any, Any]]:
        return ((entries[stage], runs[stage]) for entries, runs in sides if stage in entries)

    # A stage that one branch pruned stays away, unless the other ran it again.
    stages = [
        stage
        for stage in sides[0][0] | sides[1][0]
        if [entry for entry, _ in candidates(stage)] != [base.get(stage)]
    ]
    written: dict[Path, str] = {}

    def fit(candidate: tuple[Any, Any]) -> tuple[bool, bool, bool]:
        entry, run = candidate
        has_inputs = all(written.get(path, md5) == md5 for path, md5 in run.deps.items())
        return not run.changes(params), has_inputs, entry != base.get(run.stage)

    chosen = {}
    for _ in stages:  # each pass settles at least one more step of the pipeline
        chosen = {stage: max(candidates(stage), key=fit) for stage in stages}
        outs = {path: md5 for _, run in chosen.values() for path, md5 in run.outs.items()}
        if outs == written:
            break
        written = outs
    return {stage: entry for stage, (entry, _) in chosen.items()}


def _lock_from_markers() -> Entries:
    """Mend a lock whose markers were staged or committed, so that git has forgotten the two versions.

    An entry with a conflict may also hold lines that git took from each branch, so it loses its command.
    """
    ours, theirs = map(locked_stages, _marked_sides(layout.LOCK))
    doubtful = {
        stage: {**entry, "cmd": _NO_COMMAND}
        for stage, entry in ours.items()
        if theirs.get(stage, entry) != entry
    }
    return ours | theirs | doubtful


def _version_with_hash(path: Path, md5: str) -> bytes | None:
    """Return the side of a metrics file that dvc.lock records, if either is."""
    versions = [file_at(_OURS, path), file_at(_THEIRS, path), *_marked_sides(path)]
    return next((content for content in versions if content and md5_of(content) == md5), None)
