"""Figure 4: forgetting loss against pruning, the gradient pruner beside uniform sampling."""

from matplotlib.figure import Figure
from shared import HEURISTICS, arguments, medium, plain_cql, save

from blast_agent import compare
from blast_agent.reporting.comparison_figures import with_errors

PRUNED = (0.5, 0.75, 0.9, 0.99)


def draw(results):
    figure = Figure((5.6, 3.4))
    axis = figure.subplots()
    for shift, (name, method) in zip((-0.04, 0.04), methods.items(), strict=True):
        own = [summary for summary in results["methods"] if summary["method"] == method]
        mean, errors = with_errors(sorted(own, key=lambda summary: -summary["keep"]), "chi_T")
        axis.errorbar([i + shift for i in range(len(own))], mean, errors, marker="o", label=name)
    axis.set_xticks(range(len(PRUNED)), [f"{share:.0%}" for share in PRUNED])
    axis.set(xlabel="rows pruned", ylabel="χ_T, with 95% interval", ylim=(0, 1))
    axis.legend()
    return figure


options = arguments(__doc__)
(folder, rows), learner = medium(options), plain_cql(options)
trials = 300 if options.full else 0
methods = {
    "gradient pruner": f"{learner}@pruner=gradient@heuristics={HEURISTICS}@trials={trials}",
    "uniform": f"{learner}@pruner=uniform",
}
results = compare(
    folder,
    options.out / "pruning",
    [*methods.values()],
    seeds=range(10 if options.full else 3),
    keep=[round(rows * (1 - share)) for share in PRUNED],
    final_only=True,
)
print(options.out / "pruning/table.tex")
save(options, "figure4", draw, results)
