"""Train a tiny decoder-only transformer for each seed, and score each.

A seed has one CPU thread, and seeds run side by side. Sums that are split among threads round differently, so
this keeps the result the same at any worker count.
"""

import math
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from threading import Event

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from corpusmill.core.arrays import Ids, Ragged, permutation
from corpusmill.core.errors import CorpusmillError
from corpusmill.core.parallel import worker_count
from corpusmill.core.terminal import progress
from corpusmill.settings.evaluation import HEAD_WIDTH, Budget

_FREQUENCY_BANDS = (512, 2048, 8192, 20000)
_WARMUP_SHARE = 0.05


class Layer(nn.Module):
    """A pre-norm block of causal attention and a feed-forward network."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention_in = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width, bias=False))
        self.attention_out = nn.Linear(width, width, bias=False)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 4 * width, bias=False),
            nn.GELU(),
            nn.Linear(4 * width, width, bias=False),
        )

    def forward(self, states: Tensor) -> Tensor:
        heads = self.attention_in(states).unflatten(-1, (3, -1, HEAD_WIDTH))
        queries, keys, values = heads.permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(queries, keys, values, is_causal=True)
        states = states + self.attention_out(attended.transpose(1, 2).flatten(2))
        return states + self.feed_forward(states)  # type: ignore[no-any-return]


class Transformer(nn.Module):
    """A tiny language model. Its ids must be numbered from the most frequent.

    A plain softmax over GPT-2's 50,257 ids would cost many times what the layers do. The adaptive softmax
    (Grave et al., 2017) is still an exact distribution over the whole vocabulary, but rare ids cost little.
    """

    def __init__(self, vocab_size: int, *, width: int, layers: int, context: int, seed: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocab_size, width)
        self.positions = nn.Parameter(torch.empty(context, width))
        self.layers = nn.Sequential(*(Layer(width) for _ in range(layers)), nn.LayerNorm(width))
        cutoffs = [band for band in _FREQUENCY_BANDS if band < vocab_size] or [vocab_size - 1]
        self.softmax = nn.AdaptiveLogSoftmaxWithLoss(width, vocab_size, cutoffs, div_value=1, head_bias=True)
        # The threads of other seeds share torch's global generator, so each model has its own.
        generator = torch.Generator().manual_seed(seed)
        nn.init.zeros_(self.softmax.head.bias)
        for weights in self.parameters():
            if weights.ndim == 2:
                # Large embeddings stand out from what the layers add, which speeds up so short a run.
                deviation = 0.3 if weights is self.embedding.weight else 0.02
                nn.init.normal_(weights, std=deviation, generator=generator)

    def forward(self, rows: Tensor) -> Tensor:
        """Return the loss in nats of each id but a row's first, given the ids before it."""
        inputs, targets = rows[:, :-1], rows[:, 1:]
        states = self.layers(self.embedding(inputs) + self.positions[: inputs.shape[1]])
        log_probabilities: Tensor = self.softmax(states.flatten(0, 1), targets.flatten()).output
        return -log_probabilities.view(targets.shape)


@dataclass(frozen=True)
class TrainingRun:
    """What training with one seed measured."""

    losses: NDArray[np.float64]  # of each step, in nats a token
    document_bits: NDArray[np.float64]  # a row for each time that the scored documents were scored
    parameters: int

    @property
    def scored_bits(self) -> float:
        return float(self.document_bits[-1].sum())


def pick_device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def train_and_score(
    tokens: Ids,
    scored: Ragged,
    *,
    start_id: int,
    vocab_size: int,
    budget: Budget,
    device: str,
    setting: str,
    scorings: int = 1,
) -> list[TrainingRun]:
    """Train a model for each seed, and score it at `scorings` even intervals, the last at the end.

    `start_id` goes before each scored document, and is not itself scored.
    """
    by_frequency = np.argsort(-np.bincount(tokens, minlength=vocab_size), kind="stable")
    ranks = np.argsort(by_frequency).astype(np.int32)
    rows = _rows(ranks[tokens], budget.context)
    scored_rows, is_scored = scoring_rows(scored, start_id, budget.context)
    document_of_target = np.repeat(np.arange(len(scored)), scored.lengths)
    scored_steps = {budget.steps * n // scorings for n in range(1, scorings + 1)}
    stopped = Event()

    def run(seed: int) -> TrainingRun:
        shape = {"width": budget.width, "layers": budget.layers, "context": budget.context}
        model = Transformer(vocab_size, **shape, seed=seed).to(device)
        losses, document_bits = [], []
        for loss in _train(model, rows, budget, seed):
            if stopped.is_set():
                raise InterruptedError
            if not math.isfinite(loss):
                raise CorpusmillError(f"params.yaml: training diverged. Lower {setting}.learning_rate.")
            losses.append(loss)
            bar.update()
            if len(losses) in scored_steps:
                bits = _bits(model, ranks[scored_rows], budget.batch_size)[is_scored]
                document_bits.append(np.bincount(document_of_target, bits, len(scored)))
        parameters = sum(weights.numel() for weights in model.parameters())
        return TrainingRun(np.array(losses), np.array(document_bits), parameters)

    with (
        _repeatable(device),
        progress(setting, total=budget.seeds * budget.steps, unit="step") as bar,
        ThreadPoolExecutor(worker_count() if device == "cpu" else 1) as pool,
    ):
        try:
            return list(pool.map(run, range(budget.seeds)))
        except torch.OutOfMemoryError:
            raise CorpusmillError(f"The GPU is out of memory. Lower {setting}.batch_size.") from None
        finally:
            stopped.set()  # Otherwise Ctrl-C would wait for the seeds that are running.


def scoring_rows(documents: Ragged, start_id: int, context: int) -> tuple[Ids, NDArray[np.bool_]]:
    """Lay documents out in rows where each id is a target once, and mark which targets those are."""
    joined = documents.delimited(start_id, before=True)
    is_text = np.ones(len(joined.ids), bool)
    is_text[joined.offsets[:-1]] = False
    padding = (0, -(len(joined.ids) - 1) % context)
    return _rows(np.pad(joined.ids, padding), context), np.pad(is_text, padding)[1:].reshape(-1, context)


@torch.no_grad()
def _bits(model: Transformer, rows: Ids, batch_size: int) -> NDArray[np.float64]:
    """Return the bits that the model needs for each target."""
    batches = (rows[start : start + batch_size] for start in range(0, len(rows), batch_size))
    losses = np.concatenate([model(_on_device(batch, model)).cpu().numpy() for batch in batches])
    return losses.astype(np.float64) / math.log(2)


def _train(model: Transformer, rows: Ids, budget: Budget, seed: int) -> Iterator[float]:
    """Train step by step, and yield each step's loss."""
    wanted = budget.steps * budget.batch_size
    passes = [permutation(len(rows), seed, f"probe pass {n}") for n in range(-(-wanted // len(rows)))]
    batches = np.concatenate(passes)[:wanted].reshape(budget.steps, budget.batch_size)
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.99), weight_decay=0, fused=True)
    for step, batch in enumerate(batches):
        rising, falling = (step + 1) / (_WARMUP_SHARE * budget.steps), 1 - step / budget.steps
        optimizer.param_groups[0]["lr"] = budget.learning_rate * min(rising, falling)
        loss = model(_on_device(rows[batch], model)).mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item()


def _rows(ids: Ids, context: int) -> Ids:
    """Cut ids into rows of `context + 1`, each starting with the last id of the row before."""
    return np.lib.stride_tricks.sliding_window_view(ids, context + 1)[::context]


def _on_device(rows: Ids, model: Transformer) -> torch.Tensor:
    return torch.from_numpy(rows.astype(np.int64)).to(model.positions.device)


@contextmanager
def _repeatable(device: str) -> Iterator[None]:
    """Make torch give the same sums in every run."""
    if device == "cuda":
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # cuBLAS is repeatable only with this.
        torch.use_deterministic_algorithms(True, warn_only=True)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
