"""Draws each job's time as a share of that of `cp -r && sync`."""

from collections.abc import Sequence
from html import escape

_LABELS_WIDTH, _PLOT_WIDTH, _ROW_HEIGHT, _TOP, _MARGIN = 300, 400, 22, 48, 16
_INK, _FAINT, _BAR = "#24292f", "#57606a", "#2f6fb3"


def _text(x: float, y: float, text: str, anchor: str = "start", color: str = _INK) -> str:
    return (
        f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}" fill="{color}">{escape(text)}</text>'
    )


def svg(ratios: Sequence[tuple[str, float]]) -> str:
    unit = _PLOT_WIDTH / max(1.0, *(ratio for _, ratio in ratios))
    width = _LABELS_WIDTH + _PLOT_WIDTH + 4 * _MARGIN
    bottom, at_cp = _TOP + _ROW_HEIGHT * len(ratios), _LABELS_WIDTH + unit
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{bottom + _MARGIN}" '
        'font-family="sans-serif" font-size="13">',
        '<rect width="100%" height="100%" fill="white"/>',
        _text(_MARGIN, 24, "Time over that of cp -r && sync, with checksums on; shorter is faster"),
        f'<path d="M{at_cp:.0f} {_TOP - 4}V{bottom}" stroke="{_FAINT}" stroke-dasharray="3"/>',
        _text(at_cp, _TOP - 8, "cp -r && sync", "middle", _FAINT),
    ]
    for row, (title, ratio) in enumerate(ratios):
        y = _TOP + row * _ROW_HEIGHT
        parts += [
            _text(_LABELS_WIDTH - 8, y + 15, title.replace("`", ""), "end"),
            f'<rect x="{_LABELS_WIDTH}" y="{y + 3}" width="{ratio * unit:.0f}" height="16" '
            f'fill="{_BAR}"/>',
            _text(width - _MARGIN, y + 15, f"{ratio:.2f}", "end"),
        ]
    return "\n".join([*parts, "</svg>\n"])
