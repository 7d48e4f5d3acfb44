"""TRL's trainers on exported chat data. `python -m tests.chat.trainers MODEL` tries a real model."""

import copy
import math
import os
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import pyarrow.parquet as pq

from tests.chat.chats import build, chat, exported_table
from tests.helpers import download_tokenizer

os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_UPDATE_DOWNLOAD_COUNTS": "0"}  # TRL reports its use

CHATS = [
    chat("Is the pier open?", "Yes, until dusk."),
    chat("Hi", "Hello", "Bye", "Goodbye.", system="Be brief."),
]
PAIRS = [
    {"chosen": one, "rejected": [*one[:-1], {"role": "assistant", "content": "Go away."}]} for one in CHATS
]


def exported(folder, tokenizer, rows, *, kind="sft", **flags):
    from datasets import load_dataset

    build(folder, tokenizer, rows, template="tokenizer", kind=kind)
    (folder / "export").mkdir()
    table, summary = exported_table(folder, **flags)
    pq.write_table(table, folder / "export/train.parquet")
    names = {"data": load_dataset(str(folder / "export"), cache_dir=str(folder / "cache"))}
    if "```python" in summary:  # the card's own lines decode the columns of JSON
        exec(summary.split("```")[1].removeprefix("python"), names)
    return names["data"]["train"]


def losses(kind, model, tokenizer, dataset, folder, *, steps=2, **options):
    """Of each step, on a copy of the model. A step takes every row."""
    import trl

    quiet = {"report_to": "none", "save_strategy": "no", "disable_tqdm": True, "logging_steps": 1}
    plain = {
        "use_cpu": True,
        "bf16": False,
        "gradient_checkpointing": False,
        "optim": "sgd",
        "max_length": None,
    }
    size = {"max_steps": steps, "per_device_train_batch_size": len(dataset), "learning_rate": 1e-3}
    config = getattr(trl, f"{kind}Config")(str(folder / "run"), **quiet | plain | size | options)
    others = {} if kind == "SFT" else {"ref_model": model}
    trainer = getattr(trl, f"{kind}Trainer")(
        copy.deepcopy(model), args=config, train_dataset=dataset, processing_class=tokenizer, **others
    )
    trainer.train()
    found = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    assert len(found) == steps and all(map(math.isfinite, found))
    return found


def first_sft_losses(model, tokenizer, path, folder, rows):
    """From our rows, from our packed rows, and from TRL's own preparation of the same chats."""
    ours, packed = (
        exported(folder / name, path, rows, packed=name == "packed") for name in ("ours", "packed")
    )
    chats = exported(folder / "chats", path, rows, messages=True)
    return (
        losses("SFT", model, tokenizer, ours, folder)[0],
        losses("SFT", model, tokenizer, packed, folder, steps=1)[0],
        losses("SFT", model, tokenizer, chats, folder, steps=1, assistant_only_loss=True)[0],
    )


if __name__ == "__main__":
    import torch
    from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast
    from trl.chat_template_utils import get_training_chat_template

    path = download_tokenizer(sys.argv[1])
    model = AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
    tokenizer = PreTrainedTokenizerFast.from_pretrained(path)
    with TemporaryDirectory() as scratch:
        found = first_sft_losses(model, tokenizer, path, Path(scratch), CHATS)
        print("first losses of SFT, from our rows, our packed rows and TRL's own:", found)
        # TRL also trains on a line break after the end marker, which no model has to write.
        tokenizer.chat_template = get_training_chat_template(tokenizer).replace(
            "<|im_end|>\\n' }}\n        {%- endgeneration %}", "<|im_end|>' }}{% endgeneration %}{{ '\\n' }}"
        )
        chats = exported(Path(scratch, "again"), path, CHATS, messages=True)
        found = losses("SFT", model, tokenizer, chats, Path(scratch), steps=1, assistant_only_loss=True)
        print("TRL's own, without that line break:", found)
        for kind in ("dpo", "kto"):
            dataset = exported(Path(scratch, kind), path, PAIRS, kind=kind)
            print(kind, losses(kind.upper(), model, tokenizer, dataset, Path(scratch), max_length=256))
