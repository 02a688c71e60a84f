"""Draws docs/restart.svg from the recovery suite's figures."""

from __future__ import annotations

from measure import ROOT, Rows


def draw(rows: Rows) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "nodelaunch"})
    timed = {title.removesuffix(" (s)"): row for title, row in rows.items() if "step (s)" in title}
    figure = Figure(figsize=(7, 1.3 * len(timed)), layout="constrained")
    for axes, (title, row) in zip(
        figure.subplots(len(timed), sharex=True), timed.items(), strict=True
    ):
        colours = ["#1f6fb2" if name == "nodelaunch" else "#999999" for name in row]
        axes.bar_label(axes.barh(list(row), list(row.values()), color=colours), fmt=" %.2f s")
        axes.set_title(f"GPT-2 with Trainer, {title}", loc="left", fontsize=10)
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(ROOT / "docs/restart.svg", metadata={"Date": None})
