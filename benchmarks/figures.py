"""Time each figure of the 3,951 squamates, from the call to a finished PNG and PDF.

uv run python benchmarks/figures.py

With R on the PATH, the same figures are timed in ape and phytools.
"""

import io
import shutil
import tempfile
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from harness import measure, run_r

import phylo_ppl as pp

NUM_MAPS, DOTS_AN_INCH = 1000, 200

PEERS = """
suppressMessages(library(phytools))
map <- read.simmap(path, format = "phylip")
shares <- matrix(shares, ncol = 2, byrow = TRUE)
draw <- function(call) {
    spent <- system.time({
        png(tempfile(), 9.7, 9.9, units = "in", res = dots); call(); dev.off()
    })
    sum(spent[1:2])
}
report("plot_pies", draw(function() {
    plot.phylo(as.phylo(map), type = "fan", show.tip.label = FALSE)
    nodelabels(pie = shares, cex = 0.1)
}))
report("plot_map", draw(function() {
    plotSimmap(map, setNames(c("blue", "red"), colnames(map$mapped.edge)), type = "fan",
               ftype = "off", lwd = 1)
}))
"""


def draw(plot, layout, format):
    figure = plot(layout=layout).figure
    figure.savefig(io.BytesIO(), format=format, dpi=DOTS_AN_INCH)
    plt.close(figure)


def time_peers(maps, states):
    with tempfile.TemporaryDirectory() as folder:
        pp.write_simmap(maps, path := Path(folder, "map.tre"), num_maps=1)
        return run_r(
            PEERS, path=path, shares=states.values[maps.tree.num_tips :], dots=DOTS_AN_INCH
        )


def main():
    tree, trait = pp.datasets.squamates()
    model, rates = pp.models.mk(), {"rate": np.array([0.0012, 0.006])}
    states = pp.ancestral_states(model, rates, tree, trait, progress_bar=False)
    maps = pp.stochastic_maps(model, rates, tree, trait, num_maps=NUM_MAPS, progress_bar=False)
    plots = {
        "plot_maps": lambda **options: pp.plot_maps(maps, **options),
        "plot_map": lambda **options: pp.plot_map(maps, **options),
        "plot_pies": lambda **options: pp.plot_pies(tree, states, **options),
        "plot_states": lambda **options: pp.plot_states(tree, states, **options),
        "plot_tree": lambda **options: pp.plot_tree(tree, tree.ages, interpolate=True, **options),
    }
    first = measure(draw, plots["plot_maps"], "fan", "png")
    print(f"First figure of the process: {first.wall:.2f} s wall, {first.cpu:.2f} s CPU")
    peers = time_peers(maps, states) if shutil.which("Rscript") else {}
    kinds = [("fan", "png"), ("fan", "pdf"), ("rectangular", "png"), ("rectangular", "pdf")]
    print(f"{'CPU seconds':12}", *(f"{' '.join(kind):>16}" for kind in kinds), "  R, fan png")
    for name, plot in plots.items():
        times = [measure(draw, plot, *kind).cpu for kind in kinds]
        peer = f"  {peers[name]:.2f} ({peers[name] / times[0]:.1f}x)" if name in peers else ""
        print(f"{name:12}", *(f"{seconds:16.2f}" for seconds in times), peer)


if __name__ == "__main__":
    main()
