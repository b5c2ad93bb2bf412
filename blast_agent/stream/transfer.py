"""How a stream's learner begins a new task: afresh, as it was, or as a blend of old ones."""

from copy import deepcopy
from typing import Any

from blast_agent.core.blends import CONFIRMING_EPISODES, find_blend
from blast_agent.core.evaluation import Policy, RandomPolicy, returns_of
from blast_agent.data.columns import to_transitions
from blast_agent.envs.description import EnvFactory
from blast_agent.envs.step_log import StepLog
from blast_agent.memory import Memory
from blast_agent.progress import waiting
from blast_agent.runtime.registry import once_there_is_room, scheduler_of
from blast_agent.sb3.ewc import add_importance
from blast_agent.sb3.inheritance import protect
from blast_agent.sb3.initialising import start_from
from blast_agent.sb3.learner_config import Learner
from blast_agent.sb3.learners import DeterministicModel, learned_state, set_learned_state
from blast_agent.seeds import generator
from blast_agent.store.records import Returns, Start

_RANDOM_EPISODES = 10
_SEARCH_EPISODES = 8


def _protect_last_task(model: Any, memory: Memory, seed: int) -> None:
    """EWC: make the parameters that matter to the last visit's task costly to change."""
    tasks = {task.name: task for task in once_there_is_room(lambda: memory.tasks)}
    with scheduler_of(memory.path).folder.read() as catalog:
        name = catalog.stream_position.task or [*tasks][-1]
        rows = catalog.pool(tasks[name]).in_memory()
    add_importance(model, rows, generator(seed, "ewc"))


def _start_from_experience(
    model: Any,
    mode: str,
    carried: dict[str, Any] | None,
    memory: Memory,
    make_env: EnvFactory,
    seed: int,
) -> None:
    policy, tasks = once_there_is_room(memory.policy), memory.tasks
    log = StepLog(make_env)
    found = find_blend(policy, tasks, log, seed, _SEARCH_EPISODES)
    steps = found.steps

    def play(player: Policy, episodes: int = CONFIRMING_EPISODES) -> Returns:
        nonlocal steps
        played = returns_of(player, make_env, episodes, seed)
        steps += played.steps
        return played

    returns, fresh = {"memory": found.mean_return}, deepcopy(learned_state(model))
    if mode == "auto":
        chance = play(RandomPolicy(policy.spaces, generator(seed)), _RANDOM_EPISODES)
        returns["reset"] = chance.mean + 2 * chance.standard_error
        if carried:
            set_learned_state(model, carried)
            returns["carry"] = play(DeterministicModel(model)).mean

    chosen = max(returns, key=lambda start: returns[start])
    if chosen != "carry":
        set_learned_state(model, fresh)
    if chosen == "memory":
        # The blend reaches other states here than in its own tasks, and short episodes show few.
        rows = to_transitions(log.columns(), policy.spaces)
        old_rows = memory.transitions(found.largest_task)
        start_from(model, policy.for_blend(found.shares), rows, seed, old_rows)
    if chosen != "reset":
        similar = next(task for task in tasks if task.name == found.largest_task)
        protect(model, similar.normalise(returns[chosen]))

    scheduler = scheduler_of(memory.path)
    start = Start.parse(
        {"step": scheduler.clock(), "chosen": chosen, "returns": returns, "steps": steps}
    )
    with scheduler.reserved():
        once_there_is_room(lambda: scheduler.writer.commit(lambda catalog: catalog.note(start)))


def begin(
    model: Any,
    config: Learner,
    carried: dict[str, Any] | None,
    memory: Memory,
    make_env: EnvFactory,
    seed: int,
) -> None:
    """Prepare a new `model` for a visit. `carried` is the last visit's learner, if there is one.

    `auto` plays each start briefly, and takes the best that beats chance. The memory's start is the
    best blend of its tasks that a short search finds.
    """
    if config.start == "carry" and carried:
        set_learned_state(model, carried)
        if config.ewc:
            _protect_last_task(model, memory, seed)
    elif config.start in ("memory", "auto"):
        with waiting("Starting the learner from the memory"):
            _start_from_experience(model, config.start, carried, memory, make_env, seed)
