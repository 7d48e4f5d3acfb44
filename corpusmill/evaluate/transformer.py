"""A tiny decoder-only transformer.

A plain softmax over GPT-2's 50,257 ids would cost many times what the layers do. The adaptive softmax
(Grave et al., 2017) is still an exact distribution over the whole vocabulary, but rare ids cost little.
It needs ids numbered from the most frequent.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

HEAD_WIDTH = 16
_FREQUENCY_BANDS = (512, 2048, 8192, 20000)


class Layer(nn.Module):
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
    def __init__(self, vocab_size: int, *, width: int, layers: int, context: int, seed: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocab_size, width)
        self.positions = nn.Parameter(torch.empty(context, width))
        self.layers = nn.Sequential(*(Layer(width) for _ in range(layers)), nn.LayerNorm(width))
        cutoffs = [band for band in _FREQUENCY_BANDS if band < vocab_size] or [vocab_size - 1]
        self.softmax = nn.AdaptiveLogSoftmaxWithLoss(width, vocab_size, cutoffs, div_value=1, head_bias=True)
        # Not torch's global generator, which the threads of other seeds share.
        generator = torch.Generator().manual_seed(seed)
        nn.init.zeros_(self.softmax.head.bias)
        for weights in self.parameters():
            if weights.ndim == 2:
                # Large embeddings stand out from what the layers add, which speeds up so short a run.
                deviation = 0.3 if weights is self.embedding.weight else 0.02
                nn.init.normal_(weights, std=deviation, generator=generator)

    def forward(self, rows: Tensor) -> Tensor:
        """The loss, in nats, of each id but a row's first, given those before it."""
        inputs, targets = rows[:, :-1], rows[:, 1:]
        states = self.layers(self.embedding(inputs) + self.positions[: inputs.shape[1]])
        log_probabilities: Tensor = self.softmax(states.flatten(0, 1), targets.flatten()).output
        return -log_probabilities.view(targets.shape)
