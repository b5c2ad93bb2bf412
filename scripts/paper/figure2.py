"""Figure 2: quantization criticality over position on LunarLander, with DQN."""

import numpy as np
from matplotlib.figure import Figure
from scipy.stats import spearmanr
from shared import arguments, learned, save


def draw(rows):
    figure = Figure((6, 4))
    axis, (x, y) = figure.subplots(), rows.observations[:, :2].T
    scores = rows.scores["quantization"]
    cells = axis.hexbin(x, y, scores, gridsize=36, cmap="Reds", vmax=np.quantile(scores, 0.99))
    axis.set(xlabel="x (the pad is at 0)", ylabel="height")
    figure.colorbar(cells, label="mean distance between FP32 and FP16 Q-values")
    return figure


options = arguments(__doc__)
first_task = {"tasks": [{"name": "calm"}]} | ({"steps": 300_000} if options.full else {})
with learned(options, "lunar", "lunar-lander.toml", lambda s: s | first_task).read() as catalog:
    rows = catalog.pool(catalog.tasks[0]).in_memory()
states = rows.observations / rows.observations.std(0)
for name, other in {
    "fatality": rows.scores["fatality"],
    "height": states[:, 1],
    "distance from the middle": np.abs(states[:, 0]),
    "speed": np.hypot(*states[:, 2:4].T),
}.items():
    print(f"rank correlation with {name}: {spearmanr(rows.scores['quantization'], other)[0]:.2f}")
save(options, "figure2", draw, rows)
