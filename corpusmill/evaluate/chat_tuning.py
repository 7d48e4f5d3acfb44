"""Tune a chat model briefly, always from its published weights, and measure its loss on other chats."""

from collections.abc import Callable, Iterable
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np
import torch

from corpusmill.core.arrays import Floats, Ids
from corpusmill.core.parallel import worker_count
from corpusmill.curate.language_model import LanguageModel
from corpusmill.curate.weights import batches_by_length, map_batches
from corpusmill.evaluate.chat_samples import Examples

# Adam's best rate falls with a model's width. This gives 9e-5 at a width of 576, and 1e-5 at 4,096.
_RATE_TIMES_WIDTH = 0.05
_MOST_GRADIENT_NORM = 1.0
_TIMED_CHATS = 10
_SCORING_COST = 1 / 3  # of a token that is scored, beside one that is trained on


class Tuner:
    """A model, and a copy of its published weights. It stays without dropout, so no run needs a seed."""

    def __init__(self, model: LanguageModel) -> None:
        self.model, self.weights = model, list(model.model.parameters())
        self.published = [each.detach().to("cpu", copy=True) for each in self.weights]

    def losses(self, scored: Examples, advance: Callable[[int], object]) -> Floats:
        """Return each chat's summed loss on its targets, and advance by the work that it took."""
        losses = self.model.losses(scored.tokens, scored.mask.ids)
        advance(scoring_work(scored))
        return losses

    def tune(self, chats: Examples, steps: int, advance: Callable[[int], object]) -> None:
        """Start again from the published weights, and make one pass of AdamW at a rate that falls to 0."""
        with torch.no_grad():
            for weight, published in zip(self.weights, self.published, strict=True):
                weight.copy_(published)
        rate = _RATE_TIMES_WIDTH / self.model.model.get_input_embeddings().embedding_dim
        optimizer = torch.optim.AdamW(self.weights, rate, weight_decay=0, fused=True)

        def update(_: Ids) -> None:
            torch.nn.utils.clip_grad_norm_(self.weights, _MOST_GRADIENT_NORM)
            optimizer.step()
            optimizer.zero_grad()

        for step, rows in enumerate(np.array_split(np.arange(len(chats)), steps)):
            self._add_gradients(batch := chats.take(rows))
            optimizer.param_groups[0]["lr"] = rate * (1 - step / steps)
            list(
                map_batches(self.model.model, update, [rows])
            )  # Its sums must not depend on the cores either.
            advance(len(batch.tokens.ids))

    def seconds_a_token(self, chats: Examples) -> float:
        """Time the gradients of a few chats, which change no weight."""
        self._add_gradients(chats.take(chats.tokens.lengths.argmin(0, keepdims=True)))  # The first are slow.
        batch = chats.take(np.arange(min(len(chats), max(2 * worker_count(), _TIMED_CHATS))))
        start = perf_counter()
        self._add_gradients(batch)
        float(self.weights[0].grad.sum())  # A GPU is done only once a result is read.
        self.model.model.zero_grad()
        return (perf_counter() - start) / len(batch.tokens.ids)

    def _add_gradients(self, chats: Examples) -> None:
        """Sum the gradients of the mean loss, in a fixed order. A CPU's cores take a chat each."""
        model = self.model.model
        on_cpu = model.device.type == "cpu"
        batches: Iterable[Ids] = (
            np.arange(len(chats))[:, None] if on_cpu else batches_by_length(chats.tokens.lengths, model)
        )
        for _, gradients in map_batches(model, partial(self._gradients, chats), batches):
            for weight, gradient in zip(self.weights, gradients, strict=True):
                weight.grad = gradient if weight.grad is None else weight.grad.add_(gradient)

    def _gradients(self, chats: Examples, rows: Ids) -> Any:
        batch = chats.take(rows)
        loss = self.model.batch_losses(batch.tokens, batch.mask.ids).sum() / int(chats.mask.ids.sum())
        return torch.autograd.grad(loss, self.weights, materialize_grads=True)


def scoring_work(scored: Examples) -> int:
    """Return the work of scoring these chats, in tokens trained on."""
    return round(_SCORING_COST * len(scored.tokens.ids))
