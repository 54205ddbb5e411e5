"""Renders plots as data URIs. Run and class names are left to the HTML template."""

import io
from collections.abc import Sequence
from typing import NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from fastda.analysis.thumbnails import format_data_uri

MAX_CURVE_POINTS = 400
DOMAIN_COLOURS = ("#d55e00", "#0072b2")
TEXT_COLOUR, GRID_COLOUR = "#444444", "#e4e4e4"


class Curve(NamedTuple):
    x: Sequence[float]
    y: Sequence[float]
    colour: str
    dashed: bool = False


def get_colours(count: int) -> list[str]:
    if count <= 20:
        return [to_hex(matplotlib.colormaps["tab10" if count <= 10 else "tab20"](i)) for i in range(count)]
    return list(map(to_hex, matplotlib.colormaps["turbo"](np.arange(count) * 0.618034 % 1)))  # golden ratio


def plot_lines(curves: Sequence[Curve], axis: str = "step", ticks: Sequence[int] = ()) -> str:
    """Plot `curves` as an SVG. If `ticks` is given, the x axis is logarithmic with those ticks."""
    figure = Figure((3.6, 2.3))
    axes = figure.add_axes((0.16, 0.19, 0.8, 0.73))
    for curve in curves:
        bin_count = min(len(curve.x), MAX_CURVE_POINTS)  # downsample by averaging equal bins
        x, y = ([part.mean() for part in np.array_split(np.array(values, float), bin_count)] for values in curve[:2])
        style = {"linestyle": "--", "linewidth": 1} if curve.dashed else {"linewidth": 1.5}
        axes.plot(x, y, color=curve.colour, marker="o" if bin_count <= 8 else "", markersize=3, **style)
    if ticks:
        axes.set_xscale("log")
        axes.set_xticks(ticks, list(map(str, ticks)))
        axes.minorticks_off()
    else:
        axes.set_xlim(left=0)
        axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10], integer=True))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    axes.ticklabel_format(axis="y", useOffset=False, scilimits=(-2, 4))
    axes.yaxis.offsetText.set(fontsize=9, color=TEXT_COLOUR)
    axes.set_xlabel(axis, fontsize=9, color=TEXT_COLOUR)
    axes.grid(color=GRID_COLOUR)
    axes.tick_params(labelsize=9, colors=TEXT_COLOUR, length=0)
    axes.set_frame_on(False)
    return _encode_figure(figure, "svg")


def plot_scatter(points: np.ndarray, colours: Sequence[str], background: np.ndarray) -> str:
    """Plot `points` [n, 2] over `background` [m, 2] in grey, so that plots of one embedding share their axes."""
    figure, axes = _create_square_figure()
    order = np.random.default_rng(0).permutation(len(points))  # shuffled to avoid overplotting by one colour
    size = min(max(9000 / len(background), 7), 40)
    axes.scatter(background[:, 0], background[:, 1], s=size, c=GRID_COLOUR, linewidths=0)
    x, y = points[order].T
    axes.scatter(x, y, s=size, c=np.array(colours)[order].tolist(), linewidths=0, alpha=0.85)
    return _encode_figure(figure, "png")


def plot_heat_map(fractions: np.ndarray) -> str:
    figure, axes = _create_square_figure()
    axes.imshow(fractions, cmap="Blues", vmin=0, vmax=1)
    return _encode_figure(figure, "png")


def _create_square_figure() -> tuple[Figure, Axes]:
    figure = Figure((3.6, 3.6), dpi=150)
    axes = figure.add_axes((0, 0, 1, 1))
    axes.set_axis_off()
    return figure, axes


def _encode_figure(figure: Figure, image_format: str) -> str:
    buffer = io.BytesIO()
    with matplotlib.rc_context({"svg.hashsalt": "fastda"}):  # deterministic SVG ids
        figure.savefig(buffer, format=image_format, metadata={"Date": None} if image_format == "svg" else None)
    return format_data_uri(buffer, "svg+xml" if image_format == "svg" else image_format)
