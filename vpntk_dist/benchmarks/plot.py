"""A benchmark's rates as one picture."""

from pathlib import Path

from matplotlib.figure import Figure

from vpntk_dist.common.storage import Json


def save_plot(result: Json, path: Path) -> None:
    """One panel for each piece of work, with our own bar in colour."""
    panels = {
        "{op}, {dtype}, n {n}, d {d}, {classes} classes: samples/s".format(**row): row["samples_per_s"]
        for row in result.get("kernel", [])
    }
    if "private_pass" in result:
        panels["private pass: images/s"] = result["private_pass"]["images_per_s"]
    if "fit" in result:
        panels["fit: steps/s"] = result["fit"]["steps_per_s"]
    for key, title in ("embed_images_per_s", "embed: images/s"), ("samples_per_s", "sample: samples/s"):
        if "presets" in result:
            panels[title] = {row["preset"]: row[key] for row in result["presets"]}
    rows = -(-len(panels) // 2)
    figure = Figure((11, 0.5 + 2 * rows), layout="constrained")
    figure.suptitle(result["device"])
    for place, (title, rates) in enumerate(panels.items(), 1):
        known = {name: rate for name, rate in rates.items() if rate is not None}
        axes = figure.add_subplot(rows, 2, place)
        colours = ["#1f5fa8" if name in ("triton", "twin", "vpntk") else "#b5b5b5" for name in known]
        axes.bar_label(axes.barh(list(known), list(known.values()), color=colours), fmt="{:,.0f}", padding=3)
        axes.set_title(title, fontsize=10, loc="left")
        axes.set(xticks=[], xmargin=0.2)
        axes.invert_yaxis()
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=130)
