"""Figures. They are made without pyplot, so they need no display and leave no global state."""

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from .summary import arm_rows

# Siblings' curves nearly coincide, so a small solid marker sits inside a large hollow one.
_STYLES = {"bfloat16": ("-", "o", 11, "none"), "float16": ("--", "s", 4.5, None), "float32": (":", "^", 7, None)}


def plot_acceptance(trials: pd.DataFrame) -> Figure:
    """Survival by draft position, a curve for each arm that drafts."""
    figure = Figure(figsize=(6.8, 4.2), layout="constrained")
    axes = figure.subplots()
    arms = [arm for arm in arm_rows(trials) if arm["survival"]]
    sizes = sorted({arm["block_size"] for arm in arms})
    for arm in arms:
        line, marker, size, face = _STYLES[arm["dtype"]]
        axes.plot(
            range(arm["block_size"]),
            [1, *arm["survival"]],
            color=f"C{sizes.index(arm['block_size']) % 10}",
            linestyle=line,
            marker=marker,
            markersize=size,
            markerfacecolor=face,
            markevery=slice(1, None),
            label=f"{arm['dtype']}, block {arm['block_size']}: {arm['acceptance_length']:.2f} tokens a round",
        )
    if arms:
        figure.legend(frameon=False, fontsize="small", loc="outside lower center", ncols=2)
    else:
        axes.text(0.5, 0.5, "No arm drafted.", ha="center", transform=axes.transAxes)
    names = [name.rstrip("/").rpartition("/")[2] for name in trials.model.unique()]
    title = "the demo (a small teaching model)" if names == ["demo"] else " and ".join(names)
    title += " (synthetic)" * bool(trials.synthetic.any())
    axes.set_title(f"Draft survival: {title}, {trials.prompt_index.nunique()} prompts", parse_math=False, wrap=True)
    axes.set(xlabel="Draft position i", ylabel="Rounds that accept drafts 1 to i", ylim=(0, 1.02))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    return figure
