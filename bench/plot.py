"""The speed-up plot: a bar for each headline case, and a dot for each other case."""

from matplotlib.figure import Figure

from bench.report import ratio

_INK, _FAINT, _BLUE = "#222222", "#666666", "#2f6fad"
_TICKS = (0.2, 0.5, 1, 2, 5, 10, 20, 50, 100, 200, 500)


def plot(rows, path):
    """Where there are headline cases, it shows their subjects only."""
    rows = [row for row in rows if row["speed_up"]]
    leading = [row for row in rows if row["headline"]] or rows
    figure = Figure(layout="constrained")
    axes = figure.subplots()
    labels, titles = [], []
    for subject in dict.fromkeys(row["subject"] for row in leading):
        titles.append(len(labels))
        labels.append(subject)
        own = [row for row in rows if row["subject"] == subject]
        for row in own:
            if row["headline"]:
                _bar(axes, len(labels), row)
                labels.append(row["case"])
        if others := [row["speed_up"] for row in own if not row["headline"]]:
            axes.scatter(others, [len(labels)] * len(others), s=22, color=_BLUE, alpha=0.45, lw=0)
            labels.append(f"{len(others)} other cases")
    ratios = [1, *(row["speed_up"] for row in rows)]
    axes.axvline(1, color=_INK, lw=0.8)
    axes.set_xscale("log")
    axes.set_xticks(_TICKS, [f"{tick:g}x" for tick in _TICKS], color=_FAINT)
    axes.set_xlim(min(ratios) / 1.2, max(ratios) * 4)
    axes.set_xlabel("speed-up over the fastest peer", color=_INK)
    axes.set_yticks(range(len(labels)), labels, color=_FAINT)
    for line in titles:
        axes.get_yticklabels()[line].set(color=_INK, fontweight="bold")
    axes.set_ylim(len(labels) - 0.4, -0.6)
    axes.minorticks_off()
    axes.tick_params(length=0, labelsize=9)
    axes.grid(axis="x", color="#e8e8e8")
    axes.set_axisbelow(True)
    axes.spines[:].set_visible(False)
    figure.set_size_inches(8.5, 0.7 + 0.235 * len(labels))
    figure.savefig(path, dpi=150)


def _bar(axes, line, row):
    speed_up = row["speed_up"]
    axes.barh(line, speed_up - 1, left=1, height=0.7, color=_BLUE)
    place = {"xytext": (4, 0), "textcoords": "offset points", "va": "center", "fontsize": 9}
    figure = axes.annotate(ratio(speed_up), (max(speed_up, 1), line), weight="bold", **place)
    axes.annotate(f"vs {row['fastest_peer']}", (1, 0.5), xycoords=figure, color=_FAINT, **place)
