import pytest

from tests.chat.chats import CHATML, TAGS
from tests.helpers import download_tokenizer, make_snapshot, train_tokenizer


@pytest.fixture(scope="session")
def ours(tmp_path_factory, prose):
    """The folder of a small tokenizer of our own, for each template."""
    folder = tmp_path_factory.mktemp("tokenizers")
    # With tokens for runs of line breaks, which can span a header and its text.
    text = make_snapshot(folder / "text", [f"{text}\n\n\n  blue\n\n" for text in prose[:100]])
    for name, markers in (("chatml", CHATML), ("tags", TAGS)):
        special_tokens = ["<|pad|>", "<|bos|>", "<|eos|>", "<|unk|>", *markers]
        train_tokenizer(text, folder / name, vocab_size=800, special_tokens=special_tokens)
    return {name: folder / name for name in ("chatml", "tags")}


@pytest.fixture(scope="session")
def references(ours):
    """The same tokenizers, as `transformers` loads them."""
    from transformers import AutoTokenizer

    return {name: AutoTokenizer.from_pretrained(folder) for name, folder in ours.items()}


@pytest.fixture(scope="session")
def smollm():
    return download_tokenizer("HuggingFaceTB/SmolLM2-135M-Instruct")
