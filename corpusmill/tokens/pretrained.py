"""Fetch a published tokenizer's files, and none of the model's weights or code."""

import shutil
import time
from pathlib import Path

from corpusmill.core.errors import CorpusmillError, warn
from corpusmill.core.files import atomic_folder

_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "config.json",  # `AutoTokenizer` finds the tokenizer's class by it
    "tokenizer.model",
    "spiece.model",
    "sentencepiece.bpe.model",
)
_WAITS = (1, 2, 4)  # seconds between tries: the Hub's client retries some routes and not others


def download_tokenizer(repo: str, revision: str, folder: Path, *, setting: str) -> str:
    """Copy the files to `folder`, through the Hugging Face cache. Return the commit they came from."""
    cached = _download_patiently(repo, revision, setting)
    names = [name for name in _FILES if (cached / name).is_file()]
    if not any(name == "tokenizer.json" or name.endswith(".model") for name in names):
        raise CorpusmillError(
            f"params.yaml: {setting}: {repo} has no tokenizer.json and no SentencePiece model. "
            f"Choose another {setting}.repo."
        )
    with atomic_folder(folder) as unfinished:
        for name in names:
            shutil.copyfile(cached / name, unfinished / name)
    return cached.name


def _download_patiently(repo: str, revision: str, setting: str) -> Path:
    from huggingface_hub import constants, errors

    waits = iter(_WAITS)
    while True:
        try:
            return _download(repo, revision)
        except errors.RevisionNotFoundError:
            problem = f"{repo} has no revision {revision}. Set {setting}.revision to a branch, tag or commit."
        except errors.GatedRepoError:
            problem = f"{repo} is gated. Accept its terms on its page, and set HF_TOKEN."
        except (errors.RepositoryNotFoundError, errors.HFValidationError):
            problem = f"there is no model {repo}. Correct {setting}.repo, or set HF_TOKEN if it is private."
        except Exception as error:  # the HTTP client's errors share no base class with the Hub's
            if isinstance(error, OSError) and error.filename:  # the cache's disk, and not the network
                raise
            problem = f"{repo} can't be downloaded ({type(error).__name__}). Check the network and the name."
            if constants.HF_HUB_OFFLINE:
                problem = f"{repo} is not in the cache, and HF_HUB_OFFLINE is set. Unset it."
            elif wait := next(waits, None):
                warn(f"The Hub did not send {repo} ({type(error).__name__}). Trying again in {wait} s.")
                time.sleep(wait)
                continue
        raise CorpusmillError(f"params.yaml: {setting}: {problem}")


def _download(repo: str, revision: str) -> Path:
    from huggingface_hub import HfApi, constants, snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    disable_progress_bars()
    cached = Path(snapshot_download(repo, revision=revision, allow_patterns=list(_FILES)))
    # When the Hub fails, the client silently gives the commit that the branch had at the last download.
    is_settled = cached.name == revision or constants.HF_HUB_OFFLINE
    if not is_settled and HfApi().model_info(repo, revision=revision).sha != cached.name:
        raise ConnectionError
    return cached
