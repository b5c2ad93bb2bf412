"""The methods that can be compared, as users name them."""

import re
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from blast_agent.comparison.sources import source_digest
from blast_agent.errors import BlastError, unknown
from blast_agent.sb3.learner_config import Learner
from blast_agent.selection.methods import Methods, resolve
from blast_agent.selection.pruners import uniform
from blast_agent.settings import HEURISTIC_NAMES, Settings

EWC_STRENGTH = 10_000.0
_EWC = {"start": "carry", "ewc": EWC_STRENGTH}
# Either the comparison sets these, or they mean nothing in one.
_RESERVED = {"seed", "workers", "archive", "budget", "retrain", "local_policy", "eval_every"}
SETTINGS = [key for key in Settings.model_fields if key not in _RESERVED]
_SIZE_SETTINGS = {"prune", "keep"}
_LIST_SETTINGS = {"heuristics", "net_arch"}  # their items are joined by +
# An @ begins a change only before `setting=`, so a file's path may contain one.
_CHANGE_SEPARATOR = re.compile(r"@(?=\s*\w+\s*=)")


@dataclass(frozen=True)
class Method:
    """One way of meeting a stream, as changes to the default learner and settings.

    `plays` says what is measured: the memory policy, the live learner, each task's own actor,
    or one of the other rivals.
    """

    label: str = ""
    plays: Literal["memory", "learner", "actors", "rival"] = "memory"
    rival: str = ""  # its name in `Rivals.play`
    blends: Literal["", "gp-ucb", "random"] = ""  # the search that improves the memory's tasks
    learner: dict[str, Any] = field(default_factory=dict)  # changes to the stream's
    options: dict[str, Any] = field(default_factory=dict)  # changes to the settings
    reservoir: bool = False  # the tasks share one uniform sample of the whole stream
    equal_shares: bool = False  # its one score is the mean of the heuristics' ranks

    @property
    def _sets_own_size(self) -> bool:
        return any(key in self.options for key in _SIZE_SETTINGS)

    @property
    def tunes_weights(self) -> bool:
        """Blends and their rivals leave λ as it is, and `trials` sets their budget."""
        return self.plays == "memory" and not self.blends

    @property
    def takes_keep(self) -> bool:
        """Whether it runs once for each of the comparison's numbers of rows to keep."""
        return self.plays == "memory" and not self._sets_own_size

    @cached_property
    def sources(self) -> dict[str, str]:
        """For each `file.py:function` that the method names, a digest of its source."""
        digests = {}
        for name in [*self.options.get("heuristics", ()), self.options.get("pruner", "")]:
            if ":" in name:
                digests[name] = source_digest(Path(name.rpartition(":")[0]))
        return digests

    def resolved(self, shared: dict[str, Any]) -> tuple[Settings, Methods]:
        """Its settings and functions, on top of the options that every method has."""
        if self._sets_own_size:
            shared = {key: value for key, value in shared.items() if key not in _SIZE_SETTINGS}
        options = shared | self.options
        # What is set for all methods applies to those that have a use for it.
        plain = {
            key: value for key, value in options.items() if key not in ("heuristics", "pruner")
        }
        for name in Settings().updated(**plain).idle(plain).keys() - self.options.keys():
            del options[name]
        settings, functions = resolve(options)
        has_budget = bool(self.blends or self.rival)
        if (functions.pruner is uniform or self.plays != "memory") and not has_budget:
            settings = settings.updated(trials=0)  # λ has no effect, so there is nothing to tune
        return settings, functions


LEARNING_RIVALS = ("trained-on", "joint", "packnet")
_UNTUNED = {"trials": 0}
METHODS = {
    "blast": Method(),
    "untuned": Method(options=_UNTUNED),
    "equal": Method(equal_shares=True),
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
    "blends": Method(blends="gp-ucb"),
    "random-blends": Method(blends="random"),
    **{
        name: Method(plays="rival", rival=name)
        for name in ("recognised-actors", "blended-actors", *LEARNING_RIVALS)
    },
    "fine-tune": Method(plays="learner", learner={"start": "carry", "ewc": 0}),
    "reset": Method(plays="learner", learner={"start": "reset", "ewc": 0}),
    "ewc": Method(plays="learner", learner=_EWC),
    "ewc+blast": Method(learner=_EWC),
}


def parse_method(text: str) -> Method:
    """Parse `NAME` or `file.py:score`, followed by any number of `@setting=value`."""
    name, *changes = [part.strip() for part in _CHANGE_SEPARATOR.split(text)]
    if ":" in name:
        method = Method(options={"heuristics": [name]})
    elif name.lower() in METHODS:
        name = name.lower()
        method = METHODS[name]
    elif name.endswith(".py"):
        raise BlastError(f"method {name!r} should also name its function: {name}:score")
    else:
        raise BlastError(unknown("method", name, METHODS))

    allowed = list(Learner.model_fields)
    if method.plays in ("memory", "rival"):
        allowed += SETTINGS
    learner = dict(method.learner)
    options = dict(method.options)
    for change in changes:
        key, written = [part.strip() for part in change.split("=", maxsplit=1)]
        if key not in allowed:
            raise BlastError(f"method {text!r}: {unknown('setting', key, allowed)}")
        value = written.split("+") if key in _LIST_SETTINGS else written
        if key in Learner.model_fields:
            learner[key] = value
        else:
            options[key] = value
    return replace(method, label="@".join([name, *changes]), learner=learner, options=options)
