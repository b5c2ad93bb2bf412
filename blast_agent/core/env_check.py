"""Whether a task's environment is the world of its rows, and that of its earlier environment."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from blast_agent.data.transitions import Array, Observations, Transitions, stacked
from blast_agent.detection.worlds import can_compare, starts_elsewhere, worlds_differ
from blast_agent.envs.guard import TaskEnv
from blast_agent.envs.vectorised import has_masks, masks_of
from blast_agent.sb3.rollouts import roll_out
from blast_agent.seeds import derive, generator, global_seed
from blast_agent.selection.agent import Agent
from blast_agent.store.records import Signature

_EPISODES = 40
_EPISODE_STEPS = 10

_SIGNATURE_SEEDS = (0, 1, 2)
_SIGNATURE_FEATURES = 32  # the first ones
_CLEAR_SHARE = 0.1  # of an outcome's usual change
_ROUNDING = 1e-4


def disagreement(rows: Transitions, env: TaskEnv, seed: int) -> str | None:
    """What is clearly different when `env` is given the actions that open the rows' episodes."""
    spaces = env.spaces
    if not can_compare(spaces):
        return None
    opening_actions = rows.actions[np.argsort(rows.steps, kind="stable")]
    opening_actions = opening_actions[: max((rows.steps < _EPISODE_STEPS).sum(), _EPISODES)]
    rng, seed = generator(seed, "check"), derive(seed, "check") % 2**30

    def act(
        observations: Observations, deterministic: bool, action_masks: Array | None = None
    ) -> Array:
        return spaces.allowed_instead_of(rng.choice(opening_actions, 1), action_masks)

    short = replace(env, episode_steps=_EPISODE_STEPS)
    with global_seed(seed):
        agent = Agent(spaces, act, takes_masks=rows.masks is not None)
        played = roll_out(agent, short, _EPISODES * _EPISODE_STEPS, seed)
    hint = "is a wrapper or a setting missing?"
    if worlds_differ(spaces, rows, played):
        return f"the same states and actions lead to other states or rewards there: {hint}"
    if starts_elsewhere(spaces, rows, played):
        return f"its episodes start from observations that no row comes near: {hint}"
    return None


def _outcomes(env: TaskEnv, seeds: Sequence[int]) -> Array:
    """(episodes, 2, features + 1): each one's start, and its change over a few fixed actions."""
    spaces, found = env.spaces, {}

    def features(observation: Observations, earned: float) -> Array:
        first = spaces.features(stacked([observation]))[0, :_SIGNATURE_FEATURES]
        return np.concatenate([first, [earned]], dtype=float)

    with global_seed(seeds[0]), env() as built:
        for seed in seeds:
            start, earned = features(built.reset(seed=seed)[0], 0), 0.0
            for action in spaces.random_actions(_EPISODE_STEPS, generator(seed, "signature")):
                masks = masks_of([built]) if has_masks(built) else None
                (allowed,) = spaces.allowed_instead_of(action[None], masks)
                observation, reward, terminated, truncated, _ = built.step(allowed)
                earned += float(reward)
                if terminated or truncated:
                    break
            found[seed] = start, features(observation, earned) - start
    return np.array([found[seed] for seed in sorted(seeds)])


def signature_of(env: TaskEnv | None) -> Signature:
    """What fixed seeds and actions lead to. Empty if anything else has a say in that."""
    if env is None or env.spaces.has_images:
        return ()
    env = replace(env, episode_steps=_EPISODE_STEPS)
    outcomes = _outcomes(env, _SIGNATURE_SEEDS)
    if not np.array_equal(outcomes, _outcomes(env, _SIGNATURE_SEEDS[::-1])):
        return ()
    return tuple(float(f"{value:.5g}") for value in outcomes.ravel())


def signatures_differ(first: Signature, second: Signature) -> bool:
    """Whether episodes that start alike all end clearly apart, in one and the same outcome."""
    if not first or len(first) != len(second):
        return False
    both = np.reshape([first, second], (2, len(_SIGNATURE_SEEDS), 2, -1))
    starts, changes = both[:, :, 0], both[:, :, 1]
    if not np.allclose(starts[0], starts[1], rtol=1e-3):
        return False
    clear = _CLEAR_SHARE * abs(changes).mean((0, 1)) + _ROUNDING * abs(starts).max((0, 1)) + 1e-6
    return bool((abs(changes[0] - changes[1]) > clear).all(0).any())
