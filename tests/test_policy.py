"""Calling the memory policy, with and without its state."""

import numpy as np
import onnxruntime
import pytest
from support import make_slider

from blast_agent import BlastError


def actions_in_episodes(act, gains, before_each=lambda: None):
    actions = []
    for seed, gain in enumerate(gains):
        env, done, first = make_slider({"gain": gain}), False, True
        seen = env.reset(seed=seed)[0]
        before_each()
        while not done:
            actions.append(act(seen, first))
            seen, _, terminated, truncated, _ = env.step(actions[-1])
            done, first = terminated or truncated, False
    return np.array(actions)


def test_a_caller_without_a_state_gets_the_actions_of_one_with_it(memory):
    policy, state, gains = memory.policy(), None, [-1, 1, -1]

    def passing_it_back(seen, first):
        nonlocal state
        action, state = policy.predict(seen, None if first else state)
        return action

    def from_zeros(seen, first):
        nonlocal state
        zeros = np.zeros((1, policy.state_size), np.float32)
        action, state = policy.step(seen[None], zeros if first else state)
        return action[0]

    expected = actions_in_episodes(from_zeros, gains)
    flagged = actions_in_episodes(lambda s, first: policy.predict(s, None, [first])[0], gains)
    reset = actions_in_episodes(lambda seen, _: policy.predict(seen)[0], gains, policy.reset)
    policy.reset()
    for actions in (flagged, reset, actions_in_episodes(passing_it_back, gains)):
        np.testing.assert_array_equal(actions, expected)


def test_another_batch_size_or_a_copy_starts_afresh(memory):
    policy, seen = memory.policy(), np.array([[4.0, 20.0], [6.0, 20.0]])
    fresh = policy.predict(seen)[1][0]
    assert (policy.predict(seen)[1][0] != fresh).any()
    assert (policy.as_deployed_in("ahead").predict(seen)[1][0] == fresh).all()
    policy.predict(seen[0])
    assert (policy.predict(seen)[1][0] == fresh).all()


def test_for_task_fixes_the_belief_whatever_the_world_does(memory, tmp_path):
    policy, env = memory.policy().for_task("ahead"), make_slider({"gain": -1.0})
    manifest = memory.export(tmp_path / "out", ["onnx"], task="ahead")
    session = onnxruntime.InferenceSession(tmp_path / "out/policy.onnx")
    seen, exported_state = env.reset(seed=0)[0], np.float32([manifest["initial_state"]])
    start = abs(seen[0] - 5)
    for _ in range(5):
        action, state = policy.predict(seen)
        inputs = {"observation": np.float32([seen]), "state": exported_state}
        exported_action, exported_state = session.run(None, inputs)
        assert exported_action[0] == pytest.approx(action, abs=1e-4)
        seen = env.step(action)[0]
    assert policy.believed(state)["ahead"] == 1
    assert abs(seen[0] - 5) > start  # it pushes as it would in the other world
    with pytest.raises(BlastError, match="did you mean 'ahead'"):
        policy.for_task("ahaed")
