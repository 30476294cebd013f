"""The speed-ups of sparse_large.py as bars from 1, on a logarithmic scale, so that a loss is as long as a like gain."""

import math
from pathlib import Path

import matplotlib
from large_records import REAL, SDDMM, SPMM, SPMV32, SPMV64, Run, Work
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.patches import Patch

_PANELS_A_ROW = 4
_GAINS, _LOSSES = ("#8fbbda", "#1f5f99"), ("#f19a8e", "#c0211a")  # by run, the last ones for the last
_TICKS = (0.125, 0.25, 0.5, 1, 2, 4, 8, 16)
_STYLE = {
    "svg.fonttype": "none",  # text as text keeps the file small
    "font.sans-serif": ["DejaVu Sans"],  # the list is repeated for each label
    "svg.hashsalt": "plait",  # the same figures give the same file
    "font.size": 8,
    "axes.titlesize": 8,
}


def save_chart(path: Path, runs: list[Run]) -> None:
    works = [work for work in (SPMV64, SPMV32, REAL, *SPMM, *SDDMM) if any(run.of(work) for run in runs)]
    speedups = [record.speedup() or 1 for run in runs for record in run.of(*works)]
    span = min([0.6, *speedups]) / 1.6, max([2, *speedups]) * 1.7  # with room for the figures
    rows = max(math.ceil(len(works) / _PANELS_A_ROW), 1)
    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(11, 0.6 + 3.3 * rows), layout="constrained")
        for number, work in enumerate(works, 1):
            _draw(figure.add_subplot(rows, min(len(works), _PANELS_A_ROW), number), runs, work, span)
        keys = [
            Patch(color=colours[slot - len(runs)], label=f"{word} than cuSPARSE {run.cusparse}")
            for slot, run in enumerate(runs)
            for word, colours in (("faster", _GAINS), ("slower", _LOSSES))
        ]
        figure.legend(handles=keys, loc="outside lower center", ncols=len(keys), frameon=False)
        figure.suptitle(f"Speed-up of a plan over cuSPARSE's best CSR algorithm, on {runs[0].hardware}")
        figure.savefig(path, format="svg", metadata={"Date": None})


def _draw(axes: Axes, runs: list[Run], work: Work, span: tuple[float, float]) -> None:
    names = [*dict.fromkeys(record.matrix for run in runs for record in run.of(work))]
    height, bars, colours = 0.84 / len(runs), [], []
    for slot, run in enumerate(runs):
        for record in run.of(work):
            top, speedup = names.index(record.matrix) - 0.42 + slot * height, record.speedup()
            end, is_loss = speedup or 1, not speedup or speedup < 1
            bars.append([(1, top), (end, top), (end, top + height), (1, top + height)])
            colours.append((_LOSSES if is_loss else _GAINS)[slot - len(runs)])
            axes.text(
                end / 1.03 if is_loss else end * 1.03,
                top + height / 2,
                f"{speedup:.2f}" if speedup else "no result",
                color=_LOSSES[-1] if is_loss else "black",
                fontsize=6.5,
                ha="right" if is_loss else "left",
                va="center_baseline",
            )
    axes.add_collection(PolyCollection(bars, facecolors=colours, linewidths=0))
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log")
    axes.minorticks_off()
    axes.set_xticks(_TICKS, [f"{tick:g}" for tick in _TICKS])
    axes.set_yticks(range(len(names)), names, parse_math=False)
    axes.tick_params(left=False)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.set(xlim=span, ylim=(len(names) - 0.5, -0.5), title=work.title)
