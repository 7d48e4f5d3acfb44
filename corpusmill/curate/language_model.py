"""Measure a causal language model's loss on the targets of chats.

    folder, about = fetch_model("OWNER/NAME", "main", "--model")
    model = load_language_model(folder, "--model")
    encoder = model.encoder(snapshots)      # for `make_examples`, whose ids and masks the next two take
    model.losses(tokens, mask)              # each example's sum, in batches
    model.batch_losses(tokens, mask)        # each target's, in one batch and with gradients

Logits are a model's largest tensor by far, so they are computed only at the targets, and in parts. A hook on
the output layer chooses its input. That way whatever the model then does to its logits, such as capping or
scaling them, is still done by its own code.
"""

import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from corpusmill.chat.encoder import ChatEncoder, encoder_for, own_template
from corpusmill.core.arrays import Flags, Floats, Ids, Ragged, row_sums
from corpusmill.core.snapshots import Snapshot
from corpusmill.curate.weights import batches_by_length, infer, load_weights, refusal
from corpusmill.tokens.tokenizer import load_tokenizer

_LOGITS_AT_ONCE = {"cpu": 1 << 25, "cuda": 1 << 28, "mps": 1 << 26}
_USUAL_CONTEXT = 2048  # for a model that states none


class _OutputLayer(threading.local):
    """What the output layer gets in place of its input, for each thread."""

    choose: Callable[[Any], Any] | None = None


_output_layer = _OutputLayer()


@dataclass(frozen=True)
class LanguageModel:
    """A causal model of `transformers` on its device, and the folder that also holds its tokenizer."""

    model: Any
    folder: Path
    setting: str

    @property
    def context(self) -> int:
        """The most tokens that the model takes."""
        config = self.model.config.get_text_config()
        return int(getattr(config, "max_position_embeddings", None) or _USUAL_CONTEXT)

    def encoder(self, snapshots: Iterable[Snapshot]) -> ChatEncoder:
        """Make the encoder for the model's own template, and check it on a sample of the snapshots."""
        tokenizer = load_tokenizer(self.folder, fast=False)
        if (template := own_template(tokenizer)) is None:
            raise refusal(self.setting, "has no chat template. Name a model that is tuned for chat.")
        if tokenizer.vocab_size > (size := self.model.get_input_embeddings().num_embeddings):
            raise refusal(
                self.setting,
                f"knows {size:,} tokens, but its tokenizer has {tokenizer.vocab_size:,}. Save them anew.",
            )
        return encoder_for(template, tokenizer, self.setting, snapshots, calls="as_text", reasoning="as_text")

    def losses(
        self, tokens: Ragged, mask: Ids | Flags, on_batch: Callable[[int], object] | None = None
    ) -> Floats:
        """Return each example's summed loss on its targets, in nats.

        `mask` lies beside `tokens.ids`, unshifted, and no example's first token is a target. `on_batch` is
        told how many more tokens are done. The longest examples come first, so their count would mislead.
        """
        masks, sums = Ragged(mask.astype(np.uint8), tokens.offsets), np.zeros(len(tokens))

        def run(rows: Ids) -> Floats:
            batch, targets = tokens.take(rows), masks.take(rows).ids
            each = np.zeros(len(targets))
            each[targets == 1] = self.batch_losses(batch, targets).cpu().numpy()
            return row_sums(each, batch.offsets)

        for rows, found in infer(self.model, run, batches_by_length(tokens.lengths, self.model)):
            sums[rows] = found
            if on_batch:
                on_batch(int(tokens.lengths[rows].sum()))
        if not np.isfinite(sums).all():
            raise refusal(self.setting, "gave a loss that is no number. Use another model.")
        return sums

    def batch_losses(self, tokens: Ragged, mask: Ids | Flags) -> Any:
        """Return a tensor with the loss on each target of one batch, in the order of `tokens.ids`."""
        import torch

        # The padding follows each example, where a causal model never looks, so it needs no attention mask.
        is_token = np.arange(tokens.lengths.max()) < tokens.lengths[:, None]
        padded, flags = np.zeros(is_token.shape, np.int64), np.zeros(is_token.shape, np.bool_)
        padded[is_token], flags[is_token] = tokens.ids, mask
        device = self.model.device
        ids, predicts = torch.from_numpy(padded).to(device), torch.from_numpy(flags[:, 1:]).to(device)
        size = _LOGITS_AT_ONCE[device.type] // self.model.config.get_text_config().vocab_size
        states, losses = list[Any](), list[Any]()

        def next_states(hidden: Any) -> Any:
            if not states:
                states.extend(hidden[predicts].split(size))
            return states[len(losses)][None]

        _output_layer.choose = next_states
        try:
            for targets in ids[:, 1:][predicts].split(size):
                # The first call finds the states of all the targets, so one token is input enough after it.
                logits = self.model(ids[:1, :1] if states else ids[:, :-1], use_cache=False).logits
                if not states:
                    raise refusal(self.setting, "does not use its own output layer. Use another model.")
                losses.append(torch.nn.functional.cross_entropy(logits[0].float(), targets, reduction="none"))
        finally:
            _output_layer.choose = None
        return torch.cat(losses)


def load_language_model(folder: Path, setting: str, *, half_on_gpu: bool = False) -> LanguageModel:
    """Load the model in a folder onto the best device. `half_on_gpu` is for a model that won't be trained."""
    kind = "causal language model"
    model = load_weights(folder, "AutoModelForCausalLM", kind, setting, half_on_gpu=half_on_gpu)
    model.get_output_embeddings().register_forward_pre_hook(_chosen_input)
    return LanguageModel(model, folder, setting)


def _chosen_input(_: Any, inputs: tuple[Any, ...]) -> Any:
    return _output_layer.choose(inputs[0]) if _output_layer.choose else None
