"""The methods that can be compared, as users name them."""

import hashlib
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from blast_agent.errors import BlastError, unknown
from blast_agent.selection.methods import Methods, resolve
from blast_agent.selection.pruners import uniform
from blast_agent.settings import HEURISTIC_NAMES, Settings
from blast_agent.stream.definition import Learner

EWC_STRENGTH = 10_000.0
_EWC = {"start": "carry", "ewc": EWC_STRENGTH}
# Either the comparison sets these, or they mean nothing in one.
_RESERVED = {"seed", "workers", "archive", "budget", "retrain", "local_policy", "eval_every"}
SETTINGS = [key for key in Settings.model_fields if key not in _RESERVED]


@dataclass(frozen=True)
class Method:
    label: str = ""
    plays: Literal["memory", "learner", "actors"] = "memory"
    learner: dict[str, Any] = field(default_factory=dict)  # changes to the stream's
    options: dict[str, Any] = field(default_factory=dict)  # changes to the settings
    reservoir: bool = False  # the tasks share one uniform sample of the whole stream
    blended: bool = False  # its one score is the mean of the heuristics' ranks

    @property
    def takes_keep(self) -> bool:
        return self.plays == "memory" and not self.options.keys() & {"prune", "keep"}

    @property
    def sources(self) -> dict[str, str]:
        """A digest of each file that the method names."""
        named = [*self.options.get("heuristics", ()), self.options.get("pruner", "")]
        files = {name: Path(name.rpartition(":")[0]) for name in named if ":" in name}
        return {name: hashlib.sha256(file.read_bytes()).hexdigest() for name, file in files.items()}

    def resolved(self, shared: dict[str, Any]) -> tuple[Settings, Methods]:
        """Its settings, on top of those that every method has."""
        sized = self.options.keys() & {"prune", "keep"}
        shared = {k: v for k, v in shared.items() if not (sized and k in ("prune", "keep"))}
        settings, functions = resolve(shared | self.options)
        if functions.pruner is uniform or self.plays != "memory":
            settings = settings.updated(trials=0)
        return settings, functions


_UNTUNED = {"trials": 0}
METHODS = {
    "blast": Method(),
    "untuned": Method(options=_UNTUNED),
    "equal": Method(blended=True),
    **{name: Method(options={"heuristics": [name]}) for name in HEURISTIC_NAMES},
    "uniform": Method(options={"pruner": "uniform"}),
    "reservoir": Method(options={"pruner": "uniform"}, reservoir=True),
    "unpruned": Method(options={"pruner": "uniform", "prune": 0}),
    "paper": Method(options={"recipe": "paper"}),
    **{
        algo: Method(options={"algo": algo, **_UNTUNED})
        for algo in ("bc", "plain-cql", "iql", "td3+bc", "dt")
    },
    "actors": Method(plays="actors"),
    "fine-tune": Method(plays="learner", learner={"start": "carry", "ewc": 0}),
    "reset": Method(plays="learner", learner={"start": "reset", "ewc": 0}),
    "ewc": Method(plays="learner", learner=_EWC),
    "ewc+blast": Method(learner=_EWC),
}


def parse_method(text: str) -> Method:
    """`NAME` or `file.py:score`, then any number of `@setting=value`."""
    name, *changes = (part.strip() for part in re.split(r"@(?=\s*\w+\s*=)", text))
    if ":" in name:
        method = Method(options={"heuristics": [name]})
    elif name.lower() in METHODS:
        method = METHODS[name := name.lower()]
    elif name.endswith(".py"):
        raise BlastError(f"method {name!r} should also name its function: {name}:score")
    else:
        raise BlastError(unknown("method", name, METHODS))
    learner, options = dict(method.learner), dict(method.options)
    allowed = [*Learner.model_fields]
    if method.plays == "memory":
        allowed += SETTINGS
    for change in changes:
        key, _, value = (part.strip() for part in change.partition("="))
        if key not in allowed:
            raise BlastError(f"method {text!r}: {unknown('setting', key, allowed)}")
        listed = key in ("heuristics", "net_arch")
        (learner if key in Learner.model_fields else options)[key] = (
            value.split("+") if listed else value
        )
    return replace(method, label="@".join([name, *changes]), learner=learner, options=options)
