"""Formats the measurements as tables, as ratios against their targets, and as a plot."""

import statistics

from benchmarks.compare import latency, placement, scale
from benchmarks.compare.subjects import ALONE

MAIN_MIX = next(iter(placement.MIXES))
# Two runs of one policy differ by about this much.
NOISE = 1.05


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines) + "\n"


def figure(value):
    return f"{value:,.0f}" if value >= 20 else f"{value:.2g}" if value < 1 else f"{value:.1f}"


def costs(figures):
    return {
        name: {
            "Added latency, ms": row["added_ms"],
            "CPU per request, ms": row["request_ms"],
            "CPU per token, µs": row["token_us"],
            "Memory, MB": row["memory_mb"],
        }
        for name, row in figures["cost"].items()
        if name != ALONE
    }


def latency_ratios(figures, method):
    runs = [run[method] for run in figures["latency"].values()]
    return [run["tokenroom"] / run["LiteLLM"] for run in runs]


def latency_table(figures):
    runs = figures["latency"].values()
    header = [f"Added latency, median of {len(runs)} runs"]
    cells = {"LiteLLM": ["LiteLLM, ms"], "tokenroom": ["tokenroom, ms"]}
    ratios = ["tokenroom / LiteLLM"]
    for method in (latency.IN_TURNS, latency.BY_REQUEST):
        header += [method.capitalize(), "Range"]
        for name, row in cells.items():
            row += spread([run[method][name] for run in runs], figure)
        ratios += spread(latency_ratios(figures, method), "{:.3f}".format)
    return table(header, [*cells.values(), ratios])


def spread(values, show):
    return [show(statistics.median(values)), f"{show(min(values))} to {show(max(values))}"]


def targets(figures):
    """Yield each target's name, its measured ratio and its upper limit."""
    if "latency" in figures:
        ratio = statistics.median(latency_ratios(figures, latency.IN_TURNS))
        yield "Added latency: tokenroom / LiteLLM", ratio, 1 / 5
    if "cost" in figures:
        rows = costs(figures)
        for name, what, most in [
            ("tokenroom", "CPU per request, ms", 1 / 8),
            ("tokenroom", "CPU per token, µs", 1 / 5),
            ("tokenroom up", "CPU per token, µs", 1 / 8),
            ("tokenroom up", "Memory, MB", 1 / 4),
        ]:
            ratio = rows[name][what] / rows["LiteLLM"][what]
            yield f"{what.partition(',')[0]}: {name} / LiteLLM", ratio, most
    for row in figures.get("kinds", {}).values():
        yield "Added latency: completion / chat", row["completion"] / row["chat"], 1
    for mix, row in figures.get("placement", {}).items():
        pairs = [("earliest-finish", "tokenroom", NOISE)]
        if mix == MAIN_MIX:
            pairs = [("earliest-finish", "sglang-router", 0.85), ("earliest-finish", "nginx", 0.65)]
            pairs.append(("tokenroom", "nginx", 0.9))
        for ours, theirs, most in pairs:
            yield f"{mix.capitalize()}: {ours} / {theirs}", row[ours] / row[theirs], most
    if "scale" in figures:
        small, large = (sum(figures["scale"][room].values()) for room in scale.ROOMS)
        yield "CPU of relay and bridge: crowded / small room", large / small, 2


def as_text(figures):
    parts = [latency_table(figures)] if "latency" in figures else []
    if "cost" in figures:
        rows = costs(figures)
        cells = [[name, *map(figure, row.values())] for name, row in rows.items()]
        parts.append(table(["", *rows["tokenroom"]], cells))
    if "kinds" in figures:
        cells = [
            [what, *(f"{ms:.2f}" for ms in row.values())] for what, row in figures["kinds"].items()
        ]
        parts.append(table(["", "chat", "completion"], cells))
    if "placement" in figures:
        cells = [[mix, *map(figure, row.values())] for mix, row in figures["placement"].items()]
        parts.append(table(["Mean answer time, ms", *placement.SUBJECTS], cells))
    if "scale" in figures:
        cells = [[room, *map(figure, row.values())] for room, row in figures["scale"].items()]
        parts.append(table(["% of a core", "relay", "bridge"], cells))
    cells = [
        [what, f"{ratio:.3f}", f"{most:.3g}", "met" if ratio <= most else "**missed**"]
        for what, ratio, most in targets(figures)
    ]
    return "\n".join([*parts, table(["Ratio", "Measured", "Target", ""], cells)])


def plot(figures, path):
    import matplotlib

    matplotlib.use("agg")
    from matplotlib import pyplot

    rows = costs(figures)
    panels = {what: {n: row[what] for n, row in rows.items()} for what in rows["tokenroom"]}
    for mix in (MAIN_MIX, "overload"):
        panels[f"Answer time, ms: {mix}"] = figures["placement"][mix]
    picture, grid = pyplot.subplots(3, 2, figsize=(10, 6.4), layout="constrained")
    for axes, (title, values) in zip(grid.flat, panels.items(), strict=True):
        theirs = ("nginx", "sglang-router", "LiteLLM")
        colours = ["#a3aab5" if name in theirs else "#2563eb" for name in values]
        bars = axes.barh(list(values), list(values.values()), color=colours, height=0.65)
        axes.bar_label(bars, list(map(figure, values.values())), padding=4)
        axes.set_title(title, loc="left", fontweight="bold", fontsize=11)
        axes.invert_yaxis()
        axes.margins(x=0.15)
        axes.set_xticks([])
        axes.tick_params(left=False)
        axes.spines[:].set_visible(False)
    picture.suptitle("Shorter is better", fontsize=10, color="#555555")
    picture.savefig(path, dpi=100)
