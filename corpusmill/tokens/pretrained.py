"""Fetch a published tokenizer's files, and none of the model's weights or code."""

import shutil
from pathlib import Path

from corpusmill.core.errors import CorpusmillError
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


def download_tokenizer(repo: str, revision: str, folder: Path, *, setting: str) -> str:
    """Copy the files to `folder`, through the Hugging Face cache. Return the commit they came from."""
    from huggingface_hub import errors, snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    disable_progress_bars()
    try:
        cached = Path(snapshot_download(repo, revision=revision, allow_patterns=list(_FILES)))
    except errors.RevisionNotFoundError:
        problem = f"{repo} has no revision {revision}. Set {setting}.revision to a branch, tag or commit."
    except errors.GatedRepoError:
        problem = f"{repo} is gated. Accept its terms on its page, and set HF_TOKEN."
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        problem = f"there is no model {repo}. Correct {setting}.repo, or set HF_TOKEN if it is private."
    except Exception as error:  # the HTTP client's errors share no base class with the Hub's
        problem = f"{repo} can't be downloaded ({type(error).__name__}). Check the network and the name."
    else:
        names = [name for name in _FILES if (cached / name).is_file()]
        if any(name == "tokenizer.json" or name.endswith(".model") for name in names):
            with atomic_folder(folder) as unfinished:
                for name in names:
                    shutil.copyfile(cached / name, unfinished / name)
            return cached.name
        problem = f"{repo} has no tokenizer.json and no SentencePiece model. Choose another {setting}.repo."
    raise CorpusmillError(f"params.yaml: {setting}: {problem}")
