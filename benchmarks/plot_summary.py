"""Draws docs/performance.png from the summary table of docs/performance.md."""

import re
from pathlib import Path

from matplotlib.figure import Figure

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
ROW = re.compile(r"^\| ([^|]+) \| ([^|]+) \| \*\*([\d.]+)x\*\* \|$", re.MULTILINE)

if __name__ == "__main__":
    rows = ROW.findall(PAGE.read_text("utf-8"))
    labels = [f"{work}\nagainst {peer}".replace("`", "") for work, peer, _ in rows]
    ratios = [float(ratio) for *_, ratio in rows]
    figure = Figure((8, 1 + 0.45 * len(rows)), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(labels, ratios, color=["C0" if ratio >= 1 else "C1" for ratio in ratios])
    axes.bar_label(bars, fmt="%.2fx", label_type="center", color="white")
    axes.axvline(1, color="black", linewidth=0.8, zorder=0)
    axes.set(xlabel="Our speed over theirs, on 2 cores of an AVX2 EPYC")
    axes.invert_yaxis()
    figure.savefig(PAGE.with_suffix(".png"))
