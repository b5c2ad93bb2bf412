"""Figure 5: the search over λ, at ρ = 0.9 with the gradient pruner."""

from statistics import fmean, stdev

from shared import HEURISTICS, arguments, medium, plain_cql, save

from blast_agent import Memory, compare
from blast_agent.reporting.run_figures import simplex
from blast_agent.store.folder import RunFolder

options = arguments(__doc__)
trials, out = 300 if options.full else 16, options.out / "search"
method = f"{plain_cql(options)}@pruner=gradient@heuristics={HEURISTICS}@trials={trials}"
results = compare(medium(options)[0], out, [method], seeds=[0], final_only=True)
folder = out / results["seeds"][0]["tuning_folder"]
posterior = Memory(folder).posterior()
with RunFolder(folder).read() as catalog:
    for kind, screening in (("screening", True), ("final", False)):
        losses = [trial.loss for trial in catalog.trials if trial.screening == screening]
        print(f"{len(losses)} {kind} trials: χ_T {fmean(losses):.2f} ± {stdev(losses):.2f}")
    print(f"winner: {catalog.weights.shares}\nposterior: {posterior.summary()['shares']}")
    save(options, "figure5", simplex, posterior.names, catalog.weights, catalog.trials, posterior)
