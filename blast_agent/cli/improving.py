"""The commands that train a memory policy and search for blends and λ."""

import json
import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from typing import Annotated, Any

from typer import Option

from blast_agent.cli.opening import opened
from blast_agent.cli.options import EnvFactory, Folder, Json, listed, parsed_settings
from blast_agent.cli.output import out, show
from blast_agent.errors import BlastError


def _shares(text: str) -> dict[str, float]:
    try:
        pairs = [item.split("=") for item in listed(text) or []]
        shares = {name.strip(): float(share) for name, share in pairs}
    except ValueError:
        raise BlastError(f"--weights {text!r} should look like closeness=3,coverage=1") from None
    if len(shares) < len(pairs):
        raise BlastError(f"--weights {text!r} names a heuristic twice")
    return shares


def retrain(
    folder: Folder,
    force: Annotated[
        bool, Option("--force", help="Promote the policy even if it is no better.")
    ] = False,
    weights: Annotated[
        str | None, Option(metavar="LIST", help="λ to select with: closeness=3,coverage=1.")
    ] = None,
    tilt: Annotated[float | None, Option(help="How strongly to follow λ; 0 is uniform.")] = None,
    env_factory: EnvFactory = None,
    as_json: Json = False,
    **flags: Any,
) -> None:
    """Train a memory policy from scratch on the global buffer."""
    from blast_agent.reporting.summary import performance

    shares = None if weights is None else _shares(weights)
    with opened(folder, env_factory) as memory:
        outcome = memory.retrain(force=force, weights=shares, tilt=tilt, **parsed_settings(flags))
    candidate = performance(outcome.returns, memory.tasks, outcome.policy.tasks[-1]) | {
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
    folder: Folder,
    minutes: Annotated[float | None, Option(help="End by then, and use the time.")] = None,
    ray: Annotated[
        str | None, Option(metavar="ADDRESS", help="Run the trials on this Ray cluster.")
    ] = None,
    env_factory: EnvFactory = None,
    as_json: Json = False,
    **flags: Any,
) -> None:
    """Search for blends that improve old tasks, then for a better λ. A win gives a new policy."""
    from blast_agent.settings import DEFAULT_TRIALS

    settings = parsed_settings(flags)
    if minutes is None:  # even if the run that made the folder turned tuning off
        settings.setdefault("trials", DEFAULT_TRIALS)
    # Ray prints a cluster's news on standard output, which is for results.
    with opened(folder, env_factory) as memory, redirect_stdout(sys.stderr):
        tuned = memory.tune(minutes=minutes, ray=ray, **settings)
    outcome = {"adopted": tuned.adopted, "reason": tuned.reason, "simulator_steps": tuned.steps}
    assert tuned.blends is not None
    improved = ", ".join(tuned.blends.adopted) or "no task"
    show(
        memory.status() | outcome | {"blends": asdict(tuned.blends)},
        as_json,
        f"Blends and {len(tuned.trials)} trials of λ took {tuned.steps:,} simulator steps.",
        f"Blends improved {improved}: {tuned.blends.reason}.",
        f"A new λ was {'' if tuned.adopted else 'not '}adopted: {tuned.reason}.",
    )


def posterior(
    folder: Folder,
    beta: Annotated[float | None, Option(help="β in exp(β(retention − 1)) (50).")] = None,
    samples: Annotated[int, Option(min=0, max=100_000, help="Values of λ to draw.")] = 0,
    as_json: Json = False,
    **flags: Any,
) -> None:
    """Show what the trials so far say about λ, and draw from that posterior."""
    from blast_agent.reporting.tables import render_posterior
    from blast_agent.schema import given

    with opened(folder) as memory:
        found = memory.posterior(**given({"beta": beta}))
    drawn = [weights.model_dump() for weights in found.sample(samples, **parsed_settings(flags))]
    if as_json:
        print(json.dumps(found.summary() | {"samples": drawn}, indent=2))
    else:
        out.print(render_posterior(found.summary(), drawn))
