"""Figure 3: a learner that is carried from Earth to the Moon forgets Earth."""

from matplotlib.figure import Figure
from shared import arguments, learned, save


def draw(tasks, points):
    figure = Figure((6.4, 3.2))
    axis = figure.subplots()
    for number, task in enumerate(tasks):
        for current, alpha in ((True, 1), (False, 0.4)):
            own = [p for p in points if (p.current_task == task.name) == current]
            curve = [
                (p.step / 1e3, p.returns[task.name].mean) for p in own if task.name in p.returns
            ]
            if curve:
                label = f"{task.name}, {'being learned' if current else 'left behind'}"
                axis.plot(
                    *zip(*curve, strict=True), ".-", color=f"C{number}", alpha=alpha, label=label
                )
    axis.set(xlabel="environment steps (thousands)", ylabel="return")
    figure.legend(loc="outside upper center", ncols=3)
    return figure


def carried(stream):
    longer = {"steps": 1_000_000} if options.full else {}
    return stream | longer | {"learner": stream["learner"] | {"start": "carry"}}


options = arguments(__doc__)
with learned(options, "carried", "hopper.toml", carried).read() as catalog:
    points = [point for point in catalog.measurements if point.source == "live_learner"]
    save(options, "figure3", draw, catalog.tasks, points)
