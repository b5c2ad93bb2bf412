"""What a memory says of itself: estimates, causes, confusions and novelty."""

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
from support import QUICK, TINY, cli, expert_data, logged, make_slider, steered
from test_housekeeping import recorded  # noqa: F401

from blast_agent import BlastError, Memory


def shortfalls(status):
    return {task["name"]: task["shortfall"] for task in status["tasks"] if task["shortfall"]}


def test_a_task_without_an_environment_has_a_labelled_estimate(tmp_path):
    memory = Memory(tmp_path)
    memory.add(expert_data(), name="lost", prune=0.5, **QUICK)
    untrained = TINY | {"cloning_updates": 1, "updates": 1}
    memory.retrain(**untrained)
    poor = memory.status()
    assert poor["verdict"] == "By an estimate, the memory falls short on 1 of 1 tasks: lost."
    assert "too few rows" in shortfalls(poor)["lost"]["cause"]
    flags = ["eval", tmp_path, "--min-retention", 0.8]
    assert "estimated retention is" in cli(*flags, "--allow-estimates", status=1).stderr

    outcome = memory.retrain()
    good = memory.status()["memory_policy"]
    assert outcome.promoted and "estimate from rows for lost" in outcome.reason
    assert good["estimates"]["lost"]["held_out"] and not good["estimates"]["lost"]["low"]
    assert (good["retention"], good["returns"]) == (None, {})
    assert not memory.retrain(**untrained).promoted
    shown = cli("status", tmp_path).stdout
    assert shown.startswith("The memory is probably all right") and "est. " in shown
    assert "--allow-estimates" in cli(*flags, status=1).stderr
    cli(*flags, "--allow-estimates")

    memory.compact()
    assert not memory.evaluate()["memory_policy"]["estimates"]["lost"]["held_out"]


class Drawn(gym.Wrapper):
    """The slider's physics, with a reward for being near `goal`."""

    def __init__(self, goal):
        super().__init__(make_slider())
        self.goal = goal

    def step(self, action):
        observation, _, *rest = self.env.step(action)
        return observation, 2.5 - abs(observation[0] - self.goal), *rest


@pytest.mark.parametrize("context", ["belief", "none"])
def test_tasks_that_differ_only_in_their_reward_are_confused(tmp_path, context):
    memory = Memory(tmp_path / "run")
    for name, goal in (("left", 3.5), ("right", 6.5)):
        agent = steered(action_noise=None)
        agent.actor.mu[0].bias.data[:] = 2 * goal
        options = {"rollout_steps": 2000, "prune": 0.5, "context": context, **QUICK}
        memory.add(name=name, agent=agent, env=lambda goal=goal: Drawn(goal), **options)
    memory.policy()
    status = memory.status()
    assert status["confusions"] == [["left", "right"]]
    assert shortfalls(status)
    assert all("for_task" in one["next_step"] for one in shortfalls(status).values())
    assert cli("status", memory.path).stdout.startswith("The memory falls short")
    # Without the environments, the rows of each task still look like its own.
    estimates = cli("eval", memory.path, "--min-retention", 0.8, "--allow-estimates", status=1)
    assert "estimated retention" in estimates.stderr


def test_a_sound_memory_says_so_first_and_explains_its_symbols(memory):
    assert (memory.status()["confusions"], shortfalls(memory.status())) == ([], {})
    shown = cli("status", memory.path).stdout
    assert shown.startswith("The memory is all right")
    places = [shown.index(text) for text in ("ahead", "χ_T, which", "λ, the share", "Tilt, how")]
    assert places == sorted(places)
    assert "<strong>The memory is all right" in memory.report().read_text()
    memory.add(expert_data(2.0), name="new", **TINY)
    assert "rows that its policy has not learned" in memory.status()["verdict"]


def test_an_environment_that_disagrees_is_the_cause(tmp_path):
    memory = Memory(tmp_path)
    memory.add(expert_data(), name="a", env=lambda: make_slider({"gain": -1}), **TINY)
    memory.policy()
    assert "disagrees" in shortfalls(memory.status())["a"]["cause"]


def novelty_after(policy, params, steps=19):
    env, state = make_slider(params), None
    seen, _ = env.reset(seed=0)
    for _ in range(steps):
        action, state = policy.predict(seen, state)
        seen = env.step(action)[0]
    return policy.novelty(state).item(), seen, state


def test_novelty_tells_an_unknown_world_in_exports_too(memory, tmp_path):
    policy = memory.policy()
    assert max(novelty_after(policy, {"gain": gain}, 20)[0] for gain in (1, -1)) < 0.5
    novelty, seen, state = novelty_after(policy, {"wind": -0.3})
    assert novelty > 0.5

    column = memory.export(tmp_path / "out", ["onnx"])["novelty_column"]
    session = onnxruntime.InferenceSession(tmp_path / "out/policy.onnx")
    _, exported = session.run(None, {"observation": np.float32([seen]), "state": state[0]})
    assert exported[:, column] == pytest.approx(
        policy.novelty(policy.predict(seen, state)[1]), 1e-3
    )
    with pytest.raises(BlastError, match="without for_task"):
        policy.for_task("ahead").novelty(state)

    memory.remove("reversed")
    single = memory.policy()
    assert novelty_after(single, {}, 20)[0] < 0.5 < novelty_after(single, {"wind": -0.3})[0]


def test_tensorboard_sorts_retention_first_with_boundaries(recorded):  # noqa: F811
    runs = {run.name: logged(run) for run in (recorded.path / "tensorboard").iterdir()}
    first = min(tag for tags in runs.values() for tag in tags)
    assert first == "Retention/mean_over_tasks"
    assert runs["boundaries"][first] == [*range(299, 315), *range(599, 615)]
    assert runs["memory_policy"][first] and runs["live_learner"][first]
