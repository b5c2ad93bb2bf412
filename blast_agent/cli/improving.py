"""The commands that train a memory policy and search for λ."""

import json
import sys
from contextlib import redirect_stdout
from typing import Annotated, Any

from typer import Option

from blast_agent.cli import options as o
from blast_agent.cli.opening import opened
from blast_agent.cli.output import out, show
from blast_agent.errors import BlastError


def _shares(text: str) -> dict[str, float]:
    try:
        pairs = [item.split("=") for item in o.listed(text) or []]
        shares = {name.strip(): float(share) for name, share in pairs}
    except ValueError:
        raise BlastError(f"--weights {text!r} should look like closeness=3,coverage=1") from None
    if len(shares) < len(pairs):
        raise BlastError(f"--weights {text!r} names a heuristic twice")
    return shares


def retrain(
    folder: o.Folder,
    force: Annotated[
        bool, Option("--force", help="Promote the policy even if it is no better.")
    ] = False,
    anchor: Annotated[float | None, Option(help="Weight of cloning; 0 is plain CQL (10).")] = None,
    weights: Annotated[
        str | None, Option(metavar="LIST", help="λ to select with: closeness=3,coverage=1.")
    ] = None,
    tilt: Annotated[float | None, Option(help="How strongly to follow λ; 0 is uniform.")] = None,
    algo: o.Algo = None,
    recipe: o.Recipe = None,
    pruner: o.Pruner = None,
    context: o.Context = None,
    updates: o.Updates = None,
    episodes: o.Episodes = None,
    workers: o.Workers = None,
    device: o.Device = None,
    precision: o.Precision = None,
    env_factory: o.EnvFactory = None,
    seed: o.Seed = None,
    as_json: o.Json = False,
) -> None:
    """Train a memory policy from scratch on the global buffer."""
    from blast_agent.reporting.summary import performance

    with opened(folder, env_factory) as memory:
        outcome = memory.retrain(
            force=force,
            anchor=anchor,
            weights=None if weights is None else _shares(weights),
            tilt=tilt,
            algo=algo,
            recipe=recipe,
            pruner=pruner,
            context=context,
            updates=updates,
            episodes=episodes,
            workers=workers,
            device=device,
            precision=precision,
            seed=seed,
        )
    candidate: dict[str, Any] = performance(outcome.returns, memory.tasks, outcome.policy.tasks[-1])
    candidate |= {
        "promoted": outcome.promoted,
        "reason": outcome.reason,
        "regressions": outcome.regressions,
    }
    lines = [f"The new policy was {'' if outcome.promoted else 'not '}promoted: {outcome.reason}."]
    if not outcome.promoted:
        returns = ", ".join(f"{name} {r.mean:.0f}" for name, r in outcome.returns.items())
        lines.append(f"Its returns: {returns or 'unmeasured'}. --force promotes it regardless.")
    show(memory.status() | {"candidate": candidate}, as_json, *lines)


def tune(
    folder: o.Folder,
    trials: Annotated[int | None, Option(help="How many more trials to run (24).")] = None,
    minutes: Annotated[float | None, Option(help="End by then, and use the time.")] = None,
    ray: Annotated[
        str | None, Option(metavar="ADDRESS", help="Run the trials on this Ray cluster.")
    ] = None,
    updates: o.Updates = None,
    workers: o.Workers = None,
    device: o.Device = None,
    env_factory: o.EnvFactory = None,
    seed: o.Seed = None,
    as_json: o.Json = False,
) -> None:
    """Search for a better λ; one that wins reselects the rows and gives a new policy."""
    from blast_agent.settings import Settings

    if trials is None and minutes is None:
        trials = Settings().trials  # even if the run that made the folder turned tuning off
    options: dict[str, Any] = {"updates": updates, "workers": workers, "device": device}
    # Ray prints a cluster's news on standard output, which is for results.
    with opened(folder, env_factory) as memory, redirect_stdout(sys.stderr):
        tuned = memory.tune(trials, minutes=minutes, ray=ray, seed=seed, **options)
    show(
        memory.status()
        | {"adopted": tuned.adopted, "reason": tuned.reason, "simulator_steps": tuned.steps},
        as_json,
        f"{len(tuned.trials)} trials took {tuned.steps:,} simulator steps.",
        f"A new λ was {'' if tuned.adopted else 'not '}adopted: {tuned.reason}.",
    )


def posterior(
    folder: o.Folder,
    beta: Annotated[float | None, Option(help="β in exp(β(retention − 1)) (50).")] = None,
    samples: Annotated[int, Option(min=0, max=100_000, help="Values of λ to draw.")] = 0,
    seed: o.Seed = None,
    as_json: o.Json = False,
) -> None:
    """Show what the trials so far say about λ, and draw from that posterior."""
    from blast_agent.reporting.tables import render_posterior
    from blast_agent.schema import given

    with opened(folder) as memory:
        belief = memory.posterior(**given({"beta": beta}))
    drawn = [weights.model_dump() for weights in belief.sample(samples, seed or 0)]
    if as_json:
        print(json.dumps(belief.summary() | {"samples": drawn}, indent=2))
    else:
        out.print(render_posterior(belief.summary(), drawn))
