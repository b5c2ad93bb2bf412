"""What every figure shares."""

import io
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import matplotlib
from matplotlib.figure import Figure

_STYLE: Any = {
    "text.parse_math": False,  # a $ in a task's name is only a $
    "svg.fonttype": "none",  # browsers know more scripts than our one font
    "pdf.fonttype": 42,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "figure.constrained_layout.use": True,
    "font.size": 9,
    "legend.frameon": False,
}
_LONGEST_LABEL = 44
_DPI = 110


def drawn(file_format: str, draw: Callable[..., Figure], *data: Any) -> bytes:
    """The file of the figure `draw(*data)`, drawn in our style."""
    file = io.BytesIO()
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        draw(*data).savefig(file, format=file_format, dpi=_DPI)
    return file.getvalue()


def short(text: str) -> str:
    """`text`, cut to a length that fits a label."""
    return text if len(text) <= _LONGEST_LABEL else f"{text[: _LONGEST_LABEL - 1]}…"


def panels(
    titles: Sequence[str], size: tuple[float, float], per_row: int = 3, **sharing: Any
) -> tuple[Figure, list[Any]]:
    """A figure with a panel of `size` inches for each title. `sharing` goes to `subplots`."""
    columns = min(len(titles), per_row)
    rows = math.ceil(len(titles) / columns)
    figure = Figure((size[0] * columns, size[1] * rows))
    axes = list(figure.subplots(rows, columns, squeeze=False, **sharing).flat)
    for unused in axes[len(titles) :]:
        unused.remove()
    for axis, title in zip(axes, titles, strict=False):
        axis.set_title(short(title), fontsize=10)
        axis.tick_params(labelbottom=True)
    return figure, axes[: len(titles)]
