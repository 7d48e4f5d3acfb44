"""Release 3d181c2 as freeze.py saved it."""

import json
import shutil
import tarfile
from pathlib import Path

FOLDER = Path(__file__).parent / "3d181c2"


def recorded(name):
    return json.loads((FOLDER / f"{name}.json").read_text())


def unpack(folder, gpt2):
    """The built project, without its copy of the library, its demo data, git, or DVC's cache."""
    with tarfile.open(FOLDER / "project.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    pretrained = folder / "data/pretrained/gpt2"
    pretrained.mkdir()
    for name in recorded("gpt2_files"):
        shutil.copyfile(gpt2 / name, pretrained / name)
    return folder


def differences(old, new, where=""):
    """Where `new` lacks or changes something of `old`. It may have more keys."""
    if isinstance(old, dict) and isinstance(new, dict):
        missing = [f"{where}/{key} is missing" for key in old if key not in new]
        shared = (key for key in old if key in new)
        return missing + [one for key in shared for one in differences(old[key], new[key], f"{where}/{key}")]
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        pairs = enumerate(zip(old, new, strict=True))
        return [one for index, pair in pairs for one in differences(*pair, f"{where}/{index}")]
    return [] if old == new else [f"{where} was {old!r}, and is {new!r}"]
