"""Meta-World's and HomeGrid's tests run in their own environments: `make metaworld homegrid`."""

from copy import deepcopy

import numpy as np
import pytest
from support import ROOT, cli_json, skip_without_its_extra

from blast_agent import BlastError, EnvDescription
from blast_agent.core.evaluation import returns_of
from blast_agent.data.spaces import Spaces
from blast_agent.stream.definition import Stream, read_stream


@pytest.mark.parametrize(
    "name",
    [
        "walker2d",
        "halfcheetah",
        "lunar-lander",
        "csp-forgetting",
        "csp-transfer",
        "cw3",
        "cw10",
        "homegrid",
    ],
)
def test_a_streams_tasks_share_their_spaces_differ_and_repeat_by_seed(name):
    visits = Stream.parse(read_stream(ROOT / f"envs/{name}.toml")).visits()
    skip_without_its_extra(visits[0].env)
    spaces, traces = set(), []
    for visit, seed in [(visits[0], 1), *((visit, 0) for visit in [visits[0], *visits])]:
        with visit.description.make() as env:
            spaces.add(str(Spaces.of(env)))
            env.action_space.seed(seed)
            seen = [env.reset(seed=seed)[0]]
            for _ in range(2000 if name == "homegrid" else 60):
                observation, _, *ends, _ = env.step(env.action_space.sample())
                seen.append(env.reset()[0] if any(ends) else observation)
            traces.append(np.array(seen).tobytes())
    assert len(spaces) == 1
    assert traces[1] == traces[2]
    assert len(set(traces)) == len({visit.name for visit in visits}) + 1


def test_success_is_meta_worlds_own():
    policies = pytest.importorskip("metaworld.policies")

    class Scripted:
        def __init__(self, strength):
            self.expert, self.strength = policies.SawyerWindowCloseV3Policy(), strength

        def predict(self, observations, state):
            actions = np.array([self.expert.get_action(row) for row in observations])
            return self.strength * actions.clip(-1, 1), None

    env = EnvDescription(id="blast/MetaWorld-v0", kwargs={"task": "window-close"})
    assert [returns_of(Scripted(s), env.make, 3, 0).success for s in (1, 0)] == [1, 0]
    with pytest.raises(BlastError, match="did you mean 'window-close'"):
        env.updated(kwargs={"task": "window_close"}).make()


def test_homegrid_runs_from_the_command_line(tmp_path):
    pytest.importorskip("homegrid")
    flags = ["--steps", 200, "--keep", 20, "--episodes", 2, "--retrain", "never"]
    status = cli_json("run", ROOT / "envs/homegrid.toml", "--out", tmp_path, *flags)
    assert [task["rows_kept"] for task in status["tasks"]] == [20, 20, 20]
    assert all(0 <= r["success"] <= 1 for r in status["live_learner"]["returns"].values())


def test_the_cheetah_changes_as_its_arguments_say():
    def settled(action=0.0, **kwargs):
        env = deepcopy(EnvDescription(id="blast/Cheetah-v0", kwargs=kwargs).make())
        env.reset(seed=0)
        return env.unwrapped.model, [env.step(np.full(6, action))[0] for _ in range(40)][-1]

    usual, seen = settled()
    big, higher = settled(feet=1.5, torso=4)
    masses = [big.body(name).mass / usual.body(name).mass for name in ("torso", "bfoot", "fshin")]
    assert np.ravel(masses) == pytest.approx([4, 1.5, 1])
    assert settled(feet=2)[1][0] > seen[0] + 0.02  # thicker feet stand higher
    assert np.isfinite(higher).all()
    assert (settled(defective=True)[1] == np.where(np.arange(17) % 2, 0, seen)).all()
    assert (settled(0.3, inverted=True)[1] == settled(-0.3)[1]).all()
