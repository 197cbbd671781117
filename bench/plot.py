"""The speed-up plot: a row for each subject, and a dot for each case."""

from matplotlib import rc_context
from matplotlib.figure import Figure

_INK, _CASE, _HEADLINE = "#333333", "#7fa8cc", "#c4461f"


def plot(rows, path):
    rows = [row for row in rows if row["speed_up"]]
    subjects = list(dict.fromkeys(row["subject"] for row in rows))
    figure = Figure(figsize=(7, 0.9 + 0.27 * len(subjects)), layout="constrained")
    axes = figure.subplots()
    for headline, label, style in [
        (False, "a case of the sweep", {"s": 18, "color": _CASE, "alpha": 0.75}),
        (True, "a headline case", {"s": 30, "color": _HEADLINE, "marker": "D"}),
    ]:
        chosen = [row for row in rows if row["headline"] == headline]
        heights = [subjects.index(row["subject"]) for row in chosen]
        axes.scatter([row["speed_up"] for row in chosen], heights, lw=0, label=label, **style)
    axes.axvline(1, color=_INK, lw=0.8)
    axes.set_xscale("log")
    ticks = [0.2, 0.5, 1, 2, 5, 10, 20, 50, 100, 200, 500]
    ratios = [1, *(row["speed_up"] for row in rows)]
    axes.set_xticks(ticks, [f"{tick:g}x" for tick in ticks])
    axes.set_xlim(min(ratios) / 1.25, max(ratios) * 1.25)
    axes.set_yticks(range(len(subjects)), subjects)
    axes.set_ylim(len(subjects) - 0.4, -0.6)
    axes.set_xlabel("speed-up over the fastest peer")
    axes.minorticks_off()
    axes.tick_params(length=0)
    axes.grid(color="#e8e8e8")
    axes.set_axisbelow(True)
    axes.spines[:].set_visible(False)
    axes.legend(loc="lower right", edgecolor="none", handletextpad=0.1)
    with rc_context({"svg.hashsalt": "hopgt"}):  # Equal results give an equal file.
        figure.savefig(path, metadata={"Date": None})
