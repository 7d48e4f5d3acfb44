"""The releases as freeze.py saved them."""

import json
import shutil
import tarfile
from pathlib import Path

import numpy as np

from corpusmill.artifacts.open import open_artifact
from corpusmill.core.snapshots import open_snapshot
from corpusmill.settings.params import load_params

HERE = Path(__file__).parent
RELEASES = FIRST, SECOND = "3d181c2", "5c2bea2"


def recorded(name, release=FIRST):
    return json.loads((HERE / release / f"{name}.json").read_text())


def unpack(folder, gpt2=None, release=FIRST):
    """The built project, without git, DVC's cache, or data/demo, which no stage reads.

    The first release's also lacks its copy of the library. Only that one needs `gpt2`, the folder of
    GPT-2's tokenizer, which is other people's work and so is not in the archive.
    """
    with tarfile.open(HERE / release / "project.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    if release == FIRST:
        pretrained = folder / "data/pretrained/gpt2"
        pretrained.mkdir()
        for name in recorded("gpt2_files"):
            shutil.copyfile(gpt2 / name, pretrained / name)
    return folder


def start_again(project, folder):
    """A new folder with a project's settings, inputs and downloads, and nothing that a release wrote."""
    (folder / ".dvc").mkdir(parents=True)
    (folder / ".dvc/config").write_text("[core]\nno_scm = true\nanalytics = false\n")
    for file in (project / "params.yaml", *project.glob("*.py")):
        shutil.copy(file, folder)
    for name in ("inputs", "data/pretrained"):
        if (project / name).exists():
            shutil.copytree(project / name, folder / name)
    return folder


def scored_text():
    """The test rows of the project here, and the origins of its held-out text and its validation parts."""

    def places(table):
        return list(zip(table["file"].to_pylist(), table["line"].to_pylist(), strict=True))

    found = {"test": np.load("data/test_tokens.npz")["tokens"].tolist()}
    for manifest in Path("data/held_out").glob("*/_snapshot.json"):
        pieces = open_snapshot(manifest.parent).pieces
        found[f"held_out/{manifest.parent.name}"] = [
            each for piece in pieces for each in places(piece.read())
        ]
    for folder in (Path("data/sft"), *Path("data/chat_sets").glob("*")):
        found[folder.name] = set(places(open_artifact(folder).splits["validation"].origins.table()))
    for name, settings in load_params().shards.items():
        if settings.validation_tokens:
            found[name] = places(open_artifact(Path("data/shards", name)).splits["val"].origins.table())
    return found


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
