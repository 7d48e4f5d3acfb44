"""Find all that can be known to be wrong before a build starts, while DVC has deleted nothing.

These checks only glance at a file. The stage that reads it checks its content.
"""

import os
import re
import zipfile
from collections.abc import Iterator, Sequence
from os.path import normpath
from pathlib import Path

from corpusmill.core import layout
from corpusmill.project.dvc_yaml import frozen_stages, outputs_of_user, read_pipeline
from corpusmill.project.frozen import refuse_unfit_copies
from corpusmill.project.guard import drop_spoiled_copies, refuse_foreign_files
from corpusmill.project.stanzas import artifacts, output_paths
from corpusmill.project.sync import refuse_unsynced
from corpusmill.settings.base import Input, Role, refuse
from corpusmill.settings.inputs import pattern_advice
from corpusmill.settings.params import Params, kinds
from corpusmill.settings.selected import scores_path
from corpusmill.settings.tokenizers import ACCEPTED, find_definition

_PRETRAINED = layout.pretrained_path("any").parent
_GLANCE_BYTES = 1024
_FILE_URL = re.compile(r"\w+://[^/]+/[^*?\[]+\.[a-z]\w*")


def refuse_known_faults(params: Params) -> None:
    """Stop a build that is bound to fail, or that would delete a file of the user's."""
    refuse_unsynced(params)
    refuse_unfit_copies(params)
    _refuse_missing_paths(params)
    _refuse_unknown_languages(params)
    _refuse_references_without_split(params)
    _refuse_nanochat_without_validation(params)
    _refuse_files_at_outputs(params)


def remove_stale_records(params: Params) -> None:
    """Remove the cards and origins of removed entries, since other stages depend on these folders whole."""
    for file in _stale_records(params):
        file.unlink()


def ignore_rules(params: Params) -> bytes:
    """Return the lines of .gitignore that could decide on a source's file.

    DVC adds a line for each output of the user's, which must not make every source be read again.
    """
    paths = (path for source in params.sources.local.values() for path, _ in source.each_path())
    folders = {os.fsencode(part) for path in paths for part in path.parts}
    lines = layout.GITIGNORE.read_bytes().splitlines() if layout.GITIGNORE.is_file() else []
    anchored = (re.fullmatch(rb"/([\w .-]*[\w.-])/?", line) for line in lines)
    return b"".join(
        line + b"\n" for line, name in zip(lines, anchored, strict=True) if not name or name[1] in folders
    )


def _refuse_missing_paths(params: Params) -> None:
    """Stop unless each path in params.yaml is one that a stage builds, or a file of the right kind."""
    problems = list(_missing_paths(params))
    if problems and layout.PIPELINE.exists():  # Asking DVC about the user's stages is slow.
        problems = list(_missing_paths(params, outputs_of_user()))
    refuse(problems)


def _refuse_unknown_languages(params: Params) -> None:
    """Stop at a language that the detector does not know."""
    wanted = [(each.key, code) for each in params.sources.curated.values() for code in each.language or []]
    if wanted:
        from corpusmill.curate.rules import known_languages  # It imports an optional library.

        known = known_languages()
        refuse(
            [
                f"{key}.language has {code!r}, but a language is named by its ISO 639 code, such as en. "
                f"Choose from: {', '.join(known)}."
                for key, code in wanted
                if code not in known
            ]
        )


def _refuse_references_without_split(params: Params) -> None:
    """Stop if a benchmark's folder has several splits. Its default, train, would leave the test unguarded."""
    references = {name for name, count in (params.held_out or {}).items() if count is None}
    references.update(name for each in params.sources.curated.values() for name in each.decontaminate)
    for name in sorted({root for reference in references for root in params.made_from(reference)}):
        remote, source = params.sources.remote.get(name), params.sources.local.get(name)
        if remote and remote.split is None and not all(map(_FILE_URL.fullmatch, remote.urls)):
            problem = f"{remote.key} is a benchmark, but without a `split` its test files might not be read."
            refuse([f"{problem} Set {remote.key}.split to test, or to all."])
        if source and source.split is None and any(path.is_dir() for path, _ in source.each_path()):
            from corpusmill.readers.local import files_of_other_splits  # The readers are slow to import.

            if files := files_of_other_splits(source):
                problem = f"{source.key} is a benchmark, but without a `split` {files[0]} would not be read."
                refuse([f"{problem} Set {source.key}.split to test, or to all."])


def _refuse_nanochat_without_validation(params: Params) -> None:
    """Stop if nanochat would take a file of training text for its validation text."""
    for each in params.shards.values():
        has_own = each.validation_tokens or each.validation
        if each.format == "nanochat" and not (has_own or params.held_out_of(each.source)):
            problem = f"{each.key}.format is nanochat, which validates on the last file."
            refuse([f"{problem} Set {each.key}.validation_tokens, or name one of its sources in `held_out`."])


def _refuse_files_at_outputs(params: Params) -> None:
    """Stop a build that would delete a file that we did not write."""
    frozen = frozen_stages(read_pipeline())
    at_risk = [
        path
        for stage, paths in output_paths(params).items()
        if stage.partition("@")[0] not in {"check", *frozen}
        for path in paths
    ]
    drop_spoiled_copies(set(at_risk))
    refuse_foreign_files([*at_risk, *_stale_records(params)])


def _missing_paths(params: Params, made_by_user: Sequence[Path] = ()) -> Iterator[str]:
    """Yield a sentence for each bad path. The outputs of the user's own stages need not be there yet."""
    for each in params.inputs():
        is_users = any(
            each.path.is_relative_to(made) or made.is_relative_to(each.path) for made in made_by_user
        )
        if each.role != "source" and not is_users and (fault := _fault_of(each, params)):
            yield f"{each.key} is {each.value}, {fault}"


def _fault_of(named: Input, params: Params) -> str | None:
    """Say what is wrong with a path, and how to mend it."""
    path = named.path
    suggested, also_built = _built_paths(named.role, params)
    is_published_model = path.suffix == ".model" and path.parent.parent == _PRETRAINED
    if path in (*suggested, *also_built) or (is_published_model and path.parent in suggested):
        return None
    # DVC leaves a removed section's output on disk, and a fresh clone would not have it.
    if (section := _absent_maker(path, params)) and not _is_tracked(path):
        return f"but there is no `{section}` section to build that. Add the section, or name another path."
    # The stages know what the pipeline builds by its plain path. Links don't count, as DVC links equal files.
    for built in (*suggested, *also_built):
        if normpath(built.absolute()) == normpath(path.absolute()):
            return f"which this project builds. Write it as {built.as_posix()}."
    choices = "".join(f", or {choice.as_posix()}" for choice in suggested)
    if path.exists():
        fault = _content_fault(named, params)
        return f"which {fault}{choices}." if fault else None
    if _is_tracked(path):
        return None
    if named.key.startswith("sources.local.") and (advice := pattern_advice(named.value)):
        return f"which does not exist. {advice}"
    if path.is_absolute() or "/.dvc/tmp/exps/" not in Path.cwd().as_posix():
        return f"which does not exist. Give a path from the project's root{choices}."
    missing = "which the temporary copy that this experiment runs in lacks."
    if Path(normpath(path)).parts[0] == "..":
        return f"{missing} Write a path outside the project in full."
    return f"{missing} Check the path, and track it with git or DVC, or pass `--copy-paths {named.value}`."


def _built_paths(role: Role, params: Params) -> tuple[list[Path], list[Path]]:
    """Return the paths that the project builds for a role: those worth suggesting, and the others."""
    # A project may have hundreds of sources, and their paths need no look at the outputs.
    outputs = params.outputs() if role in ("tokenizer", "split", "stream", "artifact") else []
    tokenizers = [each.path for each in outputs if each.reader in ("tokenizer", "bundle")]
    match role:
        case "tokenizer":
            files = [folder / "tokenizer.json" for folder in tokenizers]
            return tokenizers, files + [
                each.path / "vocab.json" for each in outputs if each.reader == "bundle"
            ]
        case "split":
            return [each.path for each in outputs if each.path == layout.TEST_SPLIT], []
        case "stream":
            return [each.path for each in outputs if each.path == layout.COMMUNICATION], []
        case "artifact":
            tokens = [each.path for each in outputs if each.reader in ("windows", "stream", "sft", "shards")]
            scores = [scores_path(name) for name in params.sources.selected]
            return tokens, tokenizers + scores + [each.origins for each in outputs if each.origins]
    return [], [layout.DEMO, layout.DEMO_SPEECHES, layout.DEMO_CHATS]


def _absent_maker(path: Path, params: Params) -> str | None:
    """Return the section that would build a path, if params.yaml leaves it out."""
    absent = {section: kind for section, kind in kinds().items() if getattr(params, section, {}) is None}
    for section, kind in absent.items():
        if any(path.is_relative_to(artifact["path"]) for artifact in artifacts([kind]).values()):
            return section
    return None


def _is_tracked(path: Path) -> bool:
    """Tell whether DVC fetches the path when asked to."""
    return any(Path(f"{part}.dvc").is_file() for part in (path, *path.parents[:-1]))


def _content_fault(named: Input, params: Params) -> str | None:
    match named.role:
        case "tokenizer":
            return _tokenizer_fault(named.path)
        case "split" if params.windows:
            return _split_fault(named.path, params.windows.seq_len)
        case "stream":
            return _stream_fault(named.path)
    return None


def _tokenizer_fault(path: Path) -> str | None:
    if path.is_relative_to(_PRETRAINED) and not _is_tracked(path):
        # DVC leaves a removed entry's folder on disk, and a fresh clone would not have it.
        return "no entry of `pretrained` builds. Add the entry, or name a tokenizer outside data/"
    if found := find_definition(path):
        file, kind = found
        if kind == "sentencepiece" or _start(file).lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"{"):
            return None
    return f"is not a tokenizer. Name {ACCEPTED}"


def _split_fault(path: Path, seq_len: int) -> str | None:
    from numpy.lib import format

    try:
        with zipfile.ZipFile(path) as archive, archive.open("tokens.npy") as member:
            is_first_version = format.read_magic(member) == (1, 0)
            header = format.read_array_header_1_0 if is_first_version else format.read_array_header_2_0
            shape, _, dtype = header(member)
    except Exception:  # zipfile, zlib and NumPy each raise errors of their own.
        return "is not an .npz file with an array `tokens`. Name one saved by np.savez(file, tokens=array)"
    if dtype.kind not in "iu" or shape[1:] != (seq_len,):
        return (
            f"holds {dtype} of shape {shape}, and windows.seq_len is {seq_len}. "
            f"Name a file with integers of shape (rows, {seq_len})"
        )
    return None


def _stream_fault(path: Path) -> str | None:
    try:
        with zipfile.ZipFile(path) as archive:
            fits = any(name.endswith("/data.pkl") for name in archive.namelist())
    except (zipfile.BadZipFile, OSError):
        fits = path.is_file() and _start(path).startswith(b"\x80")  # torch's older format is a pickle.
    return None if fits else "is not a .pt file. Name a tensor of token ids saved by torch.save"


def _start(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_GLANCE_BYTES)


def _stale_records(params: Params) -> list[Path]:
    cards = [file for file in layout.CARDS.glob("*.*") if file.stem not in params.sources.names()]
    origins = {output.origins for output in params.outputs()}
    return cards + [file for file in layout.ORIGINS.rglob("*.parquet") if file not in origins]
