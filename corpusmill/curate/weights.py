"""Fetch and load a published model, from the Hub or a folder. No pickle is loaded, and none of its code runs.

`setting` is the dotted key of the settings that have `model` and `revision`, or else an option, such as
`--model`.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from corpusmill.core.arrays import Ids
from corpusmill.core.errors import CorpusmillError, first_line
from corpusmill.core.files import read_json, require
from corpusmill.core.parallel import thread_map
from corpusmill.settings.selected import folder_of_model

Result = TypeVar("Result")

_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_NEEDED = (".json", ".txt", ".model", ".jinja", ".safetensors")
_TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"
_BATCH_TOKENS = {"cpu": 2048, "cuda": 32_768, "mps": 8192}


def fetch_model(model: str, revision: str, setting: str) -> tuple[Path, dict[str, Any]]:
    """Return the model's folder, and its name for the metrics. A rerun stays on the recorded commit."""
    if folder := folder_of_model(model):
        return folder, {"model": model}
    from corpusmill.hub.cache import record_commit, recorded_commit  # they bring the Hub's client
    from corpusmill.hub.models import download_model

    known = recorded_commit(model, revision, repo_type="model")
    choose = partial(_model_files, setting)
    folder, commit = download_model(model, revision, choose, setting=setting, commit=known)
    if not setting.startswith("--"):  # Only what a stage has read belongs in the project's record.
        record_commit(model, revision, commit, repo_type="model")
    return folder, {"model": model, "commit": commit}


def load_weights(folder: Path, auto_class: str, kind: str, setting: str, *, half_on_gpu: bool = False) -> Any:
    """Load a model onto the best device with a class of `transformers`. `kind` says in words what it must be.

    It is in float32, unless `half_on_gpu` asks for bfloat16 on a GPU that has it.
    """
    _refuse_pickles(require(folder), setting)
    import torch
    import transformers

    device = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    is_half = half_on_gpu and device == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        model, loading = getattr(transformers, auto_class).from_pretrained(
            folder,
            dtype=torch.bfloat16 if is_half else torch.float32,
            use_safetensors=True,
            trust_remote_code=False,
            local_files_only=True,
            output_loading_info=True,
        )
    except Exception as error:  # transformers and safetensors each raise their own
        raise refusal(
            setting,
            f"can't be loaded as a {kind} ({first_line(error)}). "
            "Name one that `transformers` loads without remote code.",
        ) from None
    if missing := loading["missing_keys"]:  # transformers makes them up, so the results would be noise
        raise refusal(setting, f"has no weights for {min(missing)}. Name a trained {kind}.")
    return model.eval().to(device)


def refusal(setting: str, problem: str) -> CorpusmillError:
    """Return an error about the model that a setting or an option names."""
    where = setting if setting.startswith("--") else f"params.yaml: {setting}.model"
    return CorpusmillError(f"{where} {problem}")


def processor_of(model: Any) -> str:
    """Name what the model runs on. Processors round differently, so remembered work depends on it."""
    import torch

    kind = model.device.type
    name = torch.cuda.get_device_name() if kind == "cuda" else torch.backends.cpu.get_cpu_capability()
    return f"{kind} {name}"


def batches_by_length(lengths: Ids, model: Any) -> Iterator[Ids]:
    """Yield the rows in batches of like length, which spares padding. The longest come first."""
    waiting = np.argsort(-lengths, kind="stable")
    while len(waiting):
        size = max(1, _BATCH_TOKENS[model.device.type] // max(1, int(lengths[waiting[0]])))
        yield waiting[:size]
        waiting = waiting[size:]


def map_batches(
    model: Any, run: Callable[[Ids], Result], batches: Iterable[Ids]
) -> Iterator[tuple[Ids, Result]]:
    """Yield each batch with what `run` makes of it.

    On a CPU each batch gets one thread, so that the order of its sums does not depend on the worker count.
    """
    import torch

    def run_alone(rows: Ids) -> tuple[Ids, Result]:
        torch.set_num_threads(1)
        return rows, run(rows)

    threads = torch.get_num_threads()
    try:
        yield from (thread_map if model.device.type == "cpu" else map)(run_alone, batches)
    finally:
        torch.set_num_threads(threads)


def infer(model: Any, run: Callable[[Ids], Result], batches: Iterable[Ids]) -> Iterator[tuple[Ids, Result]]:
    """Apply `map_batches` without gradients."""
    import torch

    def run_alone(rows: Ids) -> Result:
        with torch.inference_mode():
            return run(rows)

    return map_batches(model, run_alone, batches)


def _model_files(setting: str, names: list[str]) -> list[str]:
    """Choose the files of a repository that loading needs. Refuse one without safetensors."""
    if _WEIGHTS not in names and _INDEX not in names:
        raise refusal(
            setting,
            f"has no {_WEIGHTS}. Other weights are pickles, which can run code. "
            "Choose another model or revision, or convert it with `save_pretrained` and name that folder.",
        )
    # Mistral's repositories hold the weights a second time, as `consolidated.safetensors`.
    at_top = [name for name in names if "/" not in name and not name.startswith("consolidated")]
    return [name for name in at_top if name.endswith(_NEEDED)] + [*{_TOOL_TEMPLATE}.intersection(names)]


def _refuse_pickles(folder: Path, setting: str) -> None:
    """Refuse weights of another kind, to which an index or a configuration can point."""
    _model_files(setting, [file.name for file in folder.glob("*")])
    named = [*read_json(folder / _INDEX).get("weight_map", {}).values()] if (folder / _INDEX).exists() else []
    named.append(read_json(folder / "config.json").get("transformers_weights") or _WEIGHTS)
    if not all(str(name).endswith(".safetensors") or name == _INDEX for name in named):
        _model_files(setting, [])
