"""Find all that can be known to be wrong before a build starts."""

import os
import re
import zipfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from os.path import normpath
from pathlib import Path

from corpusmill.core import layout
from corpusmill.core.errors import CorpusmillError
from corpusmill.project.dvc_yaml import body_of, read_pipeline, stages_in
from corpusmill.project.lock import foreign_files, outputs_of_user
from corpusmill.project.stanzas import output_paths
from corpusmill.settings.base import Input, Role
from corpusmill.settings.messages import refuse
from corpusmill.settings.params import Params
from corpusmill.tokens.definitions import ACCEPTED, find_definition

# MERGED Check that each path in params.yaml is one that the pipeline builds, or a file of the right kind.
#
# This only glances at a file. The stage that reads it checks its content.

_PRETRAINED = layout.pretrained_path("any").parent
_DEMO = (layout.DEMO, layout.DEMO_SPEECHES, layout.DEMO_CHATS)
# The section that builds each of these, for a setting that names one in a project without it.
_SECTIONS = {
    layout.TOKENIZER: "tokenizer",
    layout.VOCAB_BUNDLE: "vocab_bundle",
    layout.TEST_SPLIT: "holdout",
    layout.TRAIN_SPLIT: "holdout",
    layout.CORPUS: "corpus",
    layout.COMMUNICATION: "communication",
    layout.QUALITY: "quality",
    layout.SFT: "sft",
}


def missing_paths(params: Params, made_by_user: Sequence[Path] = ()) -> Iterator[str]:
    """`made_by_user` are the outputs of the user's own stages, which need not be there yet."""
    outputs = params.outputs()
    tokenizers = [output.path for output in outputs if output.reader in ("tokenizer", "bundle")]
    in_tokenizers = [layout.VOCAB_BUNDLE / "vocab.json"] * bool(params.vocab_bundle)
    in_tokenizers += [folder / "tokenizer.json" for folder in tokenizers]
    artifacts = [each.path for each in outputs if each.reader in ("windows", "stream", "sft", "shards")]
    seq_len = params.windows.seq_len if params.windows else 0
    roles: dict[Role, tuple[Sequence[Path], Sequence[Path], Callable[[Path], str | None]]] = {
        "tokenizer": (tokenizers, in_tokenizers, _as_tokenizer),
        "file": ([], _DEMO, lambda path: None),
        "split": ([layout.TEST_SPLIT] * bool(params.holdout), [], partial(_as_split, seq_len)),
        "stream": ([layout.COMMUNICATION] * bool(params.communication), [], _as_stream),
        "artifact": (
            artifacts,
            [*tokenizers, *(each.origins for each in outputs if each.origins)],
            lambda path: None,
        ),
    }
    for each in params.inputs():
        is_published_model = each.path.suffix == ".model" and each.path.parent.parent == _PRETRAINED
        if each.role == "source" or (is_published_model and each.path.parent in tokenizers):
            continue
        if not any(each.path.is_relative_to(made) or made.is_relative_to(each.path) for made in made_by_user):
            yield from _unbuilt(params, each) or _check(each.key, each.value, *roles[each.role])


def _unbuilt(params: Params, named: Input) -> list[str]:
    """DVC leaves a removed section's output on disk, and a fresh clone would not have it."""
    return [
        f"{named.key} is {named.value}, but there is no `{section}` section to build that. "
        "Add the section, or name another path."
        for path, section in _SECTIONS.items()
        if named.path.is_relative_to(path) and not getattr(params, section) and not _is_tracked(path)
    ]


def _check(
    key: str,
    value: str,
    suggested: Sequence[Path],
    also_built: Sequence[Path],
    fault_of: Callable[[Path], str | None],
) -> Iterator[str]:
    path, built = Path(value), [*suggested, *also_built]
    if path in built:
        return
    choices = "".join(f", or {choice.as_posix()}" for choice in suggested)
    # The stages know what the pipeline builds by its plain path.
    if same := [choice for choice in built if _plain(choice) == _plain(path)]:
        yield f"{key} is {value}, which this project builds. Write it as {same[0].as_posix()}."
    elif path.exists():
        if fault := fault_of(path):
            yield f"{key} is {value}, which {fault}{choices}."
    elif not _is_tracked(path):
        yield f"{key} is {value}, which does not exist. Give a path from the project's root{choices}."


def _plain(path: Path) -> str:
    """Not `resolve`: DVC may link equal files, which are still separate paths."""
    return normpath(path.absolute())


def _is_tracked(path: Path) -> bool:
    """Whether DVC fetches the path when asked to."""
    return any(Path(f"{part}.dvc").is_file() for part in (path, *path.parents[:-1]))


def _as_tokenizer(path: Path) -> str | None:
    if path.is_relative_to(_PRETRAINED) and not _is_tracked(path):
        # DVC leaves a removed entry's folder on disk, and a fresh clone would not have it.
        return "no entry of `pretrained` builds. Add the entry, or name a tokenizer outside data/"
    if found := find_definition(path):
        file, kind = found
        if kind == "sentencepiece" or _start(file).lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"{"):
            return None
    return f"is not a tokenizer. Name {ACCEPTED}"


def _as_split(seq_len: int, path: Path) -> str | None:
    from numpy.lib import format

    try:
        with zipfile.ZipFile(path) as archive, archive.open("tokens.npy") as member:
            is_first_version = format.read_magic(member) == (1, 0)
            header = format.read_array_header_1_0 if is_first_version else format.read_array_header_2_0
            shape, _, dtype = header(member)
    except Exception:  # zipfile, zlib and NumPy each have their own
        return "is not an .npz file with an array `tokens`. Name one saved by np.savez(file, tokens=array)"
    if dtype.kind not in "iu" or shape[1:] != (seq_len,):
        return (
            f"holds {dtype} of shape {shape}, and windows.seq_len is {seq_len}. "
            f"Name a file with integers of shape (rows, {seq_len})"
        )
    return None


def _as_stream(path: Path) -> str | None:
    try:
        with zipfile.ZipFile(path) as archive:
            fits = any(name.endswith("/data.pkl") for name in archive.namelist())
    except (zipfile.BadZipFile, OSError):
        fits = path.is_file() and _start(path).startswith(b"\x80")  # torch's older format
    return None if fits else "is not a .pt file. Name a tensor of token ids saved by torch.save"


def _start(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(1024)


# MERGED All that can be known to be wrong before a build starts.

_MOST_NAMED = 20


def refuse_missing_paths(params: Params) -> None:
    problems = list(missing_paths(params))
    if problems and layout.PIPELINE.exists():
        problems = list(missing_paths(params, outputs_of_user()))
    refuse(problems)


def refuse_unknown_languages(params: Params) -> None:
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


def refuse_foreign_files(params: Params) -> None:
    """Stop a build that would delete a file that we did not write."""
    stanzas = stages_in(read_pipeline())
    frozen = {name for name, stanza in stanzas.items() if body_of(stanza).get("frozen")}
    at_risk = [
        path
        for stage, paths in output_paths(params).items()
        if stage.partition("@")[0] not in {"check", *frozen}
        for path in paths
    ]
    if foreign := foreign_files([*at_risk, *_stale_records(params)]):
        listing = "".join(f"\n  {file.as_posix()}" for file in foreign[:_MOST_NAMED])
        if len(foreign) > _MOST_NAMED:
            listing += f"\n  and {len(foreign) - _MOST_NAMED:,} more"
        raise CorpusmillError(
            f"The build would delete these files, which are not as corpusmill wrote them:{listing}\n"
            "Move those that you want out of data/ and metrics/, and correct any path in params.yaml that "
            "names them. Delete the others, then build again."
        )


def remove_stale_records(params: Params) -> None:
    """Remove the cards and origins of removed entries, since other stages depend on these folders whole."""
    for file in _stale_records(params):
        file.unlink()


def _stale_records(params: Params) -> list[Path]:
    cards = [file for file in layout.CARDS.glob("*.*") if file.stem not in params.sources.names()]
    origins = {output.origins for output in params.outputs()}
    return cards + [file for file in layout.ORIGINS.rglob("*.parquet") if file not in origins]


def ignore_rules(params: Params) -> bytes:
    """The lines of .gitignore that could decide on a source's file.

    DVC adds a line for each output of the user's, which must not make every source be read again.
    """
    folders = {
        os.fsencode(part) for source in params.sources.local.values() for part in Path(source.path).parts
    }
    lines = layout.GITIGNORE.read_bytes().splitlines() if layout.GITIGNORE.is_file() else []
    anchored = (re.fullmatch(rb"/([\w .-]*[\w.-])/?", line) for line in lines)
    return b"".join(
        line + b"\n" for line, name in zip(lines, anchored, strict=True) if not name or name[1] in folders
    )
