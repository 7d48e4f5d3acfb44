"""Loss curves as a small SVG: a panel for each domain, and a line for each seed."""

from collections.abc import Iterator, Mapping

import numpy as np
from numpy.typing import NDArray

# By run, the baseline first: the tokens at each scoring, and a row of scores for each seed.
Curves = dict[str, tuple[NDArray[np.float64], NDArray[np.float64]]]

_COLORS = ("#6b7280", "#0b6bcb")
_COLUMNS, _WIDTH, _HEIGHT, _LEGEND = 3, 270, 180, 34
_LEFT, _RIGHT, _TOP, _BOTTOM = 42, 256, 24, 152


def draw_curves(panels: Mapping[str, Curves]) -> str:
    width, height = _COLUMNS * _WIDTH, _LEGEND + -(-len(panels) // _COLUMNS) * _HEIGHT
    runs = zip(next(iter(panels.values())), _COLORS, strict=True)
    legend = " and on ".join(
        f'<tspan fill="{color}" font-weight="bold">{name}</tspan>' for name, color in runs
    )
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" '
        'font-family="sans-serif" font-size="11">',
        '<rect width="100%" height="100%" fill="white"/>',
        f'<text x="10" y="20" font-size="13">Bits per byte on unseen text, '
        f"by millions of tokens trained on {legend}</text>",
    ]
    for place, (title, curves) in enumerate(panels.items()):
        row, column = divmod(place, _COLUMNS)
        lines += [
            f'<g transform="translate({column * _WIDTH} {_LEGEND + row * _HEIGHT})">',
            *_panel(title, curves),
            "</g>",
        ]
    return "\n".join([*lines, "</svg>", ""])


def _panel(title: str, curves: Curves) -> Iterator[str]:
    most = max(tokens[-1] for tokens, _ in curves.values())
    every = np.concatenate([scores.ravel() for _, scores in curves.values()])
    low, high = np.floor(every.min() * 5), np.ceil(every.max() * 5)

    def x(tokens: float) -> float:
        return round(float(np.interp(tokens, [0, most], [_LEFT, _RIGHT])), 1)

    def y(score: float) -> float:
        return round(float(np.interp(score, [low / 5, high / 5], [_BOTTOM, _TOP])), 1)

    yield f'<text x="{_LEFT}" y="14" font-weight="bold">{title}</text>'
    for score in np.arange(low, high + 1) / 5:
        yield f'<path d="M{_LEFT} {y(score)}H{_RIGHT}" stroke="#e5e7eb"/>'
        yield f'<text x="{_LEFT - 6}" y="{y(score)}" dy="4" text-anchor="end">{score:.1f}</text>'
    for millions in range(round(most / 1e6) + 1):
        yield f'<text x="{x(millions * 1e6)}" y="{_BOTTOM + 15}" text-anchor="middle">{millions}</text>'
    goal = next(iter(curves.values()))[1][:, -1].mean()
    yield f'<path d="M{_LEFT} {y(goal)}H{_RIGHT}" stroke="{_COLORS[0]}" stroke-dasharray="3 3"/>'
    for (tokens, seeds), color in zip(curves.values(), _COLORS, strict=True):
        for scores in seeds:
            points = " ".join(f"{x(count)},{y(score)}" for count, score in zip(tokens, scores, strict=True))
            yield f'<polyline points="{points}" fill="none" stroke="{color}" stroke-width="1.3"/>'
