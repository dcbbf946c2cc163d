"""The style and rendering of all plots. The colors are Okabe and Ito's, for color-blind readers."""

import io
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import batched
from textwrap import wrap
from typing import Any

import matplotlib as mpl
import noto_cjk_sans_jp_regular
from matplotlib import font_manager
from matplotlib.figure import Figure
from matplotlib.text import Text

from fairveil.runner.analysis.wording import count_columns

COLORS = ["#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#F0E442", "#000000"]
MARKERS = "os^DvPX<>"
PANEL_WIDTH = 3.55  # in inches: one panel fits a phone, two an A4 page, and three a laptop
PRINT_SIZE = 7.15, 9.4  # in inches: the page shrinks a larger figure to this, when it is printed
MIN_FONT_SIZE = 8  # in points, as printed

# A decorator, so that the caller's own Matplotlib settings are restored.
use_report_style = mpl.rc_context(
    {
        "text.parse_math": False,  # a name with $ in it is not parsed as a formula
        "text.usetex": False,
        "axes.spines.top": False,
        "axes.spines.right": False,
        "figure.constrained_layout.use": True,
        "legend.frameon": False,
        "font.size": 9,
    }
)


@dataclass(frozen=True)
class Plot:
    name: str
    caption: str
    png: bytes
    width: int  # in CSS pixels


def render_plot(name: str, caption: str, figure: Figure) -> Plot:
    buffer = io.BytesIO()
    if missing := _add_fallback_fonts(figure):
        caption += (
            f" No installed font has {min(missing)!r}: install one, then run fairveil report."
        )
    min_size = MIN_FONT_SIZE * max(1, *(figure.get_size_inches() / PRINT_SIZE))
    for text in figure.findobj(Text):
        text.set_fontsize(max(min_size, float(text.get_fontsize())))
    with ignore_missing_glyphs():
        figure.savefig(buffer, format="png", dpi=150)
    return Plot(name, caption, buffer.getvalue(), round(96 * figure.get_figwidth()))


@contextmanager
def ignore_missing_glyphs() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not")
        yield


def render_panels(name: str, caption: str, figures: Iterable[Figure]) -> list[Plot]:
    """Render `figures` as `name`, `name-2` and so on. The page shows them under one `caption`."""
    return [
        render_plot(f"{name}-{number}" if number > 1 else name, caption, figure)
        for number, figure in enumerate(figures, 1)
    ]


def wrap_label(text: str, max_width: int, max_line_count: int = 3) -> str:
    """Wrap `text` to at most `max_line_count` lines, each as wide as `max_width` Latin characters.

    A longer text loses its middle, since a value, or what tells two names apart, is at the end.
    """
    text = text.replace("\n", " ")
    width = max(4, max_width * len(text) // max(1, count_columns(text)))
    if len(lines := wrap(text, width, break_on_hyphens=False)) <= max_line_count:
        return "\n".join(lines)
    if len(text) > (limit := width * max_line_count):
        text = f"{text[: limit - 1 - limit // 3]}…{text[-(limit // 3) :]}"
    return "\n".join(map("".join, batched(text, width, strict=False)))


def add_legend(figure: Figure, handles: Mapping[str, Any]) -> None:
    """Add a legend below the axes of a panel, and make `figure` taller by the legend's height."""
    labels = [wrap_label(label, 44) for label in handles]
    column_count = 2 if all(count_columns(label) <= 18 for label in labels) else 1
    line_count = sum(1 + label.count("\n") for label in labels)
    figure.set_figheight(figure.get_figheight() + 0.17 * -(-line_count // column_count))
    figure.legend(
        handles.values(), labels, loc="outside lower center", ncols=column_count, fontsize=8
    )


def get_series_style(index: int) -> dict[str, Any]:
    """Return the color and marker of series `index`. Neighboring series differ in both."""
    return {"color": COLORS[index % len(COLORS)], "marker": MARKERS[index % len(MARKERS)]}


def _add_fallback_fonts(figure: Figure) -> set[str]:
    """Add fonts to `figure` for the characters that the default font lacks.

    Noto Sans CJK has Chinese, Japanese and Korean. Other scripts come from the system's fonts.

    Returns:
        The characters that no font has.
    """
    texts = figure.findobj(Text)
    missing = {
        character
        for text in texts
        for character in text.get_text()
        if character.isprintable() and not character.isascii()
    }
    missing -= _find_glyphs(font_manager.findfont(font_manager.FontProperties()), missing)
    if not missing:
        return missing
    fonts, bundled = font_manager.fontManager.ttflist, str(noto_cjk_sans_jp_regular.FONT_PATH)
    if all(font.fname != bundled for font in fonts):
        font_manager.fontManager.addfont(bundled)
    families = list(mpl.rcParams["font.family"])
    for font in sorted(fonts, key=lambda font: (font.fname != bundled, font.name)):
        # Matplotlib's Last Resort font has a box for every character.
        is_usable = missing and font.style == "normal" and "Last Resort" not in font.name
        if is_usable and (glyphs := _find_glyphs(font.fname, missing)):
            families.append(font.name)
            missing -= glyphs
    for text in texts:
        text.set(fontfamily=families, fontweight="normal")  # a fallback may have no bold
    return missing


def _find_glyphs(font_path: str, characters: set[str]) -> set[str]:
    try:
        font = font_manager.get_font(font_path)
    except OSError, RuntimeError:  # Matplotlib's cache lists a font that was removed
        return set()
    return {character for character in characters if font.get_char_index(ord(character))}
