"""Measures selection and tuning against uniform sampling, for docs/benchmarks.md.

    python scripts/selection_study.py DATA --out runs/study [--env Hopper-v5] [SECTION ...]

DATA holds GRAVITY.hdf5 and GRAVITY.zip for each task, as scripts/learn_pair.py writes them. Results
are saved in --out as they arrive, so an interrupted study goes on where it stopped.
"""

import argparse
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from scipy import stats
from selection_jobs import CANDIDATES, Data, outcomes

from blast_agent import Memory
from blast_agent.runtime.executors import ProcessExecutor, default_workers
from blast_agent.seeds import generator
from blast_agent.selection.weights import Weights
from blast_agent.settings import HEURISTIC_NAMES, Recipe
from blast_agent.store.records import TrialRecord
from blast_agent.tuning import search

UNIFORM = Weights(tilt=0)
NAMES = sorted(HEURISTIC_NAMES)
FIRST_UNSEEN_SEED = 101  # tuning uses seed 0, and choices of defaults used those below 100


def interval(values):
    """Mean and 95% t interval."""
    half = stats.t.ppf(0.975, len(values) - 1) * stats.sem(values)
    return f"{np.mean(values):.3f} ± {half:.3f}"


class Study:
    def __init__(self, options):
        self.options, self.out = options, options.out
        self.out.mkdir(parents=True, exist_ok=True)
        self.data = Data(options.data.resolve(), options.env, options.kind, self.out.resolve())
        self.executor = ProcessExecutor()
        self.workers = self.executor.workers(default_workers())
        self.log = self.out / f"{options.kind}.jsonl"
        self.log.touch()
        self.known = dict(map(json.loads, self.log.read_text().splitlines()))
        self.seeds = range(FIRST_UNSEEN_SEED, FIRST_UNSEEN_SEED + options.seeds)
        for name in self.data.tasks:
            self.data.file(name)  # made once, before workers need it

    def measure(self, selections, seeds, screening=False, **options):
        """(selections, seeds) retention, and the bytes kept for a task."""

        def one(seed):
            keys = [repr((seed, options, weights, screening)) for weights in selections]
            new = {k: w for k, w in zip(keys, selections, strict=True) if k not in self.known}
            call = partial(outcomes, self.data, seed, options, list(new.values()), screening)
            done = self.workers.run(call) if new else []
            for key, result in zip(new, done, strict=True):
                self.known[key] = result
                with self.log.open("a") as file:
                    file.write(json.dumps([key, result]) + "\n")
            return [self.known[key] for key in keys]

        with ThreadPoolExecutor(self.workers.count) as threads:
            results = list(threads.map(one, seeds))
        return np.array([[r["retention"] for r in row] for row in results]).T, results[0][0][
            "bytes"
        ]

    def tuned(self):
        """The λ that `tune --minutes` leaves in force, starting from the defaults."""
        saved = self.out / f"{self.data.kind}-tuned.json"
        if not saved.exists():
            with Memory(self.out / f"{self.data.kind}-tuning") as memory:
                for name in self.data.tasks:
                    source = {"env": self.data.description(name), "agent": self.data.agent(name)}
                    memory.add(self.data.file(name), name=name, keep=self.options.keep, **source)
                tuned = memory.tune(minutes=self.options.minutes)
            print(f"{len(tuned.trials)} trials, {tuned.steps:,} steps; {tuned.reason}")
            saved.write_text(tuned.weights.model_dump_json())
        return Weights.model_validate_json(saved.read_text())

    def compare(self, label, seeds, **options):
        (uniform, tuned), size = self.measure([UNIFORM, self.tuned()], seeds, **options)
        print(
            f"{label}, {size / 1e3:,.0f} kB, {len(seeds)} seeds: uniform {interval(uniform)}, "
            f"tuned {interval(tuned)}, difference {interval(tuned - uniform)}"
        )


def tune(study):
    print(study.tuned())


def versus(study):
    study.compare(f"{study.options.keep} rows", study.seeds, keep=study.options.keep)


def curve(study):
    for keep in study.options.rows:
        study.compare(f"{keep} rows", study.seeds, keep=keep)
    for prune in study.options.prune:
        study.compare(f"prune {prune}", study.seeds[:3], prune=prune)


def plain(study):
    """Uniform sampling of bare rows."""
    for keep in study.options.rows:
        (retention,), size = study.measure([UNIFORM], study.seeds, keep=keep, probes=0)
        print(f"{keep} rows without probes, {size / 1e3:,.0f} kB: {interval(retention)}")


def heuristics(study):
    """Each heuristic alone, and each beside closeness, with the screening learner."""
    names = [*HEURISTIC_NAMES, *(candidate.__name__ for candidate in CANDIDATES)]

    def pulling(**pulls):
        return Weights(shares=dict.fromkeys(names, 0) | pulls, tilt=sum(pulls.values()))

    selections = {"uniform": UNIFORM, "closeness 30": pulling(closeness=30)}
    for name in names:
        selections[f"{name} 4"] = pulling(**{name: 4})
        if name not in HEURISTIC_NAMES:
            selections[f"closeness 30, {name} 4"] = pulling(closeness=30, **{name: 4})
    options = {"keep": study.options.keep, "candidates": True}
    results, _ = study.measure([*selections.values()], range(study.options.seeds), True, **options)
    for label, retention in zip(selections, results, strict=True):
        print(f"{label}: {interval(retention)}")


def fidelity(study):
    """Whether screening ranks selections as the real learner does."""
    draws = search.prior_points(6, len(NAMES), generator(0, "fidelity"))
    selections = [search.to_weights(point, NAMES) for point in draws] + [UNIFORM, Weights()]
    cheap, real = (
        study.measure(selections, range(2), screening, keep=study.options.keep)[0].mean(1)
        for screening in (True, False)
    )
    correlation = stats.spearmanr(cheap, real)
    print(f"screening {cheap.round(2)}\nreal {real.round(2)}")
    print(f"Spearman {correlation.statistic:.2f}, p {correlation.pvalue:.3f}")


def searches(study, trials=24, repeats=4):
    """From uniform sampling, after the same opening. Random search takes its best trial."""

    def tried(selections, seed):
        retention, _ = study.measure(selections, [seed], True, keep=study.options.keep)
        common = {"covers": {}, "recipe": Recipe(), "seed": seed, "screening": True}
        pairs = zip(selections, retention[:, 0], strict=True)
        return [TrialRecord(weights=weights, loss=1 - r, **common) for weights, r in pairs]

    winners, means = [], []
    for seed in range(repeats):
        history = search.TrialHistory(NAMES, [])
        while len(history.current) < trials:
            proposals = search.propose(history, UNIFORM, 2, seed)
            history = replace(history, current=history.current + tried(proposals, seed))
        shared = history.current[: len(search.opening(NAMES, UNIFORM))]
        draws = search.prior_points(trials - len(shared), len(NAMES), generator(seed, "random"))
        at_random = shared + tried([search.to_weights(point, NAMES) for point in draws], seed)
        winners += [search.ranked(history)[0], min(at_random, key=lambda t: t.loss).weights]
        means.append([1 - np.mean([t.loss for t in run]) for run in (history.current, at_random)])
    results, _ = study.measure(winners, study.seeds, True, keep=study.options.keep)
    for label, table in [
        ("all trials", np.array(means)),
        ("winners", results.mean(1).reshape(-1, 2)),
    ]:
        gp, random = table.T
        print(
            f"{label}: GP-UCB {interval(gp)}, random {interval(random)}, "
            f"difference {interval(gp - random)}"
        )
    print("pull of closeness", [round(w.tilt * w.shares["closeness"], 1) for w in winners])


SECTIONS = {f.__name__: f for f in (heuristics, fidelity, searches, tune, versus, curve, plain)}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("sections", nargs="*", help=f"of {', '.join(SECTIONS)}; all by default")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--env", default="Hopper-v5")
    parser.add_argument("--kind", choices=("replay", "medium"), default="replay")
    parser.add_argument("--keep", type=int, default=300, help="rows for each task")
    parser.add_argument("--rows", type=int, nargs="*", default=[50, 100, 1000], help="of curves")
    parser.add_argument("--prune", type=float, nargs="*", default=[0.9, 0.5], help="of curves")
    parser.add_argument("--minutes", type=float, default=4, help="of tuning")
    parser.add_argument("--seeds", type=int, default=8)
    options = parser.parse_intermixed_args()
    sys.stdout.reconfigure(line_buffering=True)
    study = Study(options)
    for name, section in [(name, SECTIONS[name]) for name in options.sections or SECTIONS]:
        print(f"\n== {name}")
        section(study)
    study.executor.stop()


if __name__ == "__main__":
    main()
