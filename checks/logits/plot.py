"""The error of each layer, on a logarithmic scale, as an SVG picture."""

import math
from collections.abc import Sequence
from html import escape

from ..report import LayerError

SERIES = {
    "error": ("output against source", "#0969da"),
    "rounding": ("effect of the cast", "#bc4c00"),
    "native": ("in its own framework", "#1a7f37"),
}
DECADES = 9  # from 1 down to 1e-9, where exact agreement is drawn
WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 760, 320, 64, 730, 44, 270


def as_svg(layers: Sequence[LayerError]) -> str:
    def x_of(position: int) -> float:
        return round(LEFT + 10 + (RIGHT - LEFT - 20) * position / max(1, len(layers) - 1), 1)

    def y_of(error: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * _height(error), 1)

    parts = [f'<rect width="{WIDTH}" height="{HEIGHT}" fill="#fff"/>']
    for decade in range(DECADES + 1):
        y, label = y_of(10.0**-decade), {0: "1", DECADES: "0"}.get(decade, f"1e-{decade}")
        parts.append(f'<path d="M{LEFT} {y}H{RIGHT}" stroke="#e1e4e8"/>{_text(LEFT - 8, y + 4, label, "end")}')
    last, step = len(layers) - 1, math.ceil(len(layers) / 16)
    for position in [*range(0, last - step + 1, step), last]:
        label = layers[position].name.rpartition(".")[2][:18]
        parts.append(_text(x_of(position), BOTTOM + 20, label, "middle"))
    parts.append(_text((LEFT + RIGHT) / 2, HEIGHT - 10, "relative error after each layer", "middle"))
    for number, (field, errors) in enumerate(_series(layers).items()):
        title, colour = SERIES[field]
        line = " ".join(f"{x_of(position)},{y_of(error)}" for position, error in errors.items())
        parts.append(f'<polyline points="{line}" fill="none" stroke="{colour}" stroke-width="1.5"/>')
        parts += [
            f'<circle cx="{x_of(position)}" cy="{y_of(error)}" r="3" fill="{colour}">'
            f"<title>{escape(layers[position].name)}: {error:.1e}</title></circle>"
            for position, error in errors.items()
        ]
        x = LEFT + 200 * number
        parts.append(f'<circle cx="{x}" cy="18" r="4" fill="{colour}"/>{_text(x + 10, 22, title, "start")}')
    size = f'viewBox="0 0 {WIDTH} {HEIGHT}" width="{WIDTH}" height="{HEIGHT}"'
    look = 'role="img" aria-label="Error per layer" font-family="sans-serif" font-size="12" fill="#24292f"'
    return f'<svg xmlns="http://www.w3.org/2000/svg" {size} {look}>{"".join(parts)}</svg>'


def caption(layers: Sequence[LayerError]) -> str:
    peaks = {SERIES[field][0]: max(errors.values()) for field, errors in _series(layers).items()}
    found = "; ".join(f"{title}, {f'at most {peak:.1e}' if peak else 'none'}" for title, peak in peaks.items())
    return f"The relative error after each layer, on a logarithmic scale: {found}."


def _series(layers: Sequence[LayerError]) -> dict[str, dict[int, float]]:
    every = {
        field: {at: error for at, layer in enumerate(layers) if (error := getattr(layer, field)) is not None}
        for field in SERIES
    }
    return {field: errors for field, errors in every.items() if errors}


def _height(error: float) -> float:
    return min(1.0, max(0.0, 1 + math.log10(error) / DECADES)) if error else 0.0


def _text(x: float, y: float, text: str, anchor: str) -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{escape(text)}</text>'
