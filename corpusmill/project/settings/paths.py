"""Check that each path in params.yaml is one that the pipeline builds, or a file of the right kind.

This only glances at a file. The stage that reads it checks its content.
"""

import zipfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from os.path import normpath
from pathlib import Path

from corpusmill.project import layout
from corpusmill.project.settings.params import Params

_ARTIFACTS = (layout.CORPUS, layout.TRAIN_SPLIT, layout.COMMUNICATION, layout.QUALITY, layout.SFT)
_PRETRAINED = layout.pretrained_path("any").parent


def missing_paths(params: Params) -> Iterator[str]:
    pretrained = list(map(layout.pretrained_path, params.pretrained))
    folders = [layout.TOKENIZER, layout.VOCAB_BUNDLE, *pretrained]
    files = [layout.VOCAB_BUNDLE / "vocab.json", *(folder / "tokenizer.json" for folder in folders)]
    for key, path in params.tokenizers().items():
        if not (Path(path).suffix == ".model" and Path(path).parent in pretrained):
            yield from _check(key, path, folders, files, _as_tokenizer)
    for name, source in params.sources.local.items():
        demo = [layout.DEMO, layout.DEMO_SPEECHES, layout.DEMO_CHATS]
        yield from _check(f"sources.local.{name}.path", source.path, [], demo)
    as_split = partial(_as_split, params.windows.seq_len)
    yield from _check("corpus.test_split", params.corpus.test_split, [layout.TEST_SPLIT], [], as_split)
    yield from _check("quality.base", params.quality.base, [layout.COMMUNICATION], [], _as_stream)
    artifacts = [*_ARTIFACTS, *map(layout.shards_path, params.shards)]
    for name, probe in params.probe.items():
        yield from _check(f"probe.{name}.artifact", probe.artifact, artifacts, [])


def _check(
    key: str,
    value: str,
    suggested: Sequence[Path],
    also_built: Sequence[Path],
    fault_of: Callable[[Path], str | None] = lambda path: None,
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
    if path.is_dir():
        fits = (path / "tokenizer.json").is_file() or any(path.glob("*.model"))
        fits |= (path / "vocab.json").is_file() and (path / "manifest.json").is_file()
    else:
        fits = path.suffix.lower() == ".model" or _start(path).lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"{")
    fix = "Name a Hugging Face folder or its tokenizer.json, a vocab bundle, a SentencePiece .model file"
    return None if fits else f"is not a tokenizer. {fix}"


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
