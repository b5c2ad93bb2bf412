from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import expert_data, make_slider

from blast_agent import BlastError
from blast_agent.data.columns import to_transitions
from blast_agent.data.episodes import sample, windows
from blast_agent.data.spaces import Part, Spaces
from blast_agent.data.transitions import Transitions
from blast_agent.selection import heuristics, probes, pruners
from blast_agent.selection.agent import Agent, Critic
from blast_agent.selection.methods import resolve
from blast_agent.selection.weights import Weights, min_max, ranks
from blast_agent.settings import PAPER_HEURISTICS


def rng(seed=0):
    return np.random.default_rng(seed)


def rows_at(states):
    states = np.float32(states).reshape(len(states), -1)
    zeros = np.zeros(len(states), np.float32)
    return Transitions.from_steps(
        observations=states,
        next_observations=states,
        actions=zeros[:, None],
        rewards=zeros,
        terminals=zeros > 0,
        timeouts=zeros > 0,
    )


def linear_agent(weights, **actions):
    layer = torch.nn.Linear(len(weights[0]), len(weights), bias=False)
    layer.weight.data = torch.tensor(weights)
    spaces = Spaces(parts=(Part(shape=(1,)),), **actions or {"action_count": len(weights)})
    return Agent(spaces, None, Critic(layer, torch.as_tensor))


def test_fatality_is_best_minus_mean_over_all_discrete_actions():
    # Q = (1, 2, 6) × state: at 1 that is 6 − 3, at −2 it is −2 − (−6).
    agent = linear_agent([[1.0], [2.0], [6.0]])
    assert heuristics.fatality(rows_at([1, -2, 0]), agent, rng()) == pytest.approx([3, 4, 0])


def test_fatality_samples_continuous_actions_beside_the_local_one():
    # Q = 7 × state + 3 × (action scaled from [0, 4]), so the state cancels and action 4 is best.
    agent = linear_agent([[7.0, 3.0]], action_shape=(1,), action_low=(0,), action_high=(4,))
    rows = replace(rows_at([1, 5]), local_actions=np.float32([[4], [4]]))
    scaled = [1, *(rng().uniform(0, 4, heuristics.FATALITY_SAMPLES) / 2 - 1)]
    expected = 3 * (1 - np.mean(scaled))
    assert heuristics.fatality(rows, agent, rng()) == pytest.approx([expected] * 2, abs=1e-5)


def test_quantization_is_the_distance_that_fp16_moves_q():
    # FP16 steps by 2 above 2048 and by 4 above 4096: the errors are 0.75 and 1, so 1.25 in all.
    agent = linear_agent([[2048.75], [4097.0], [0.5]])
    assert heuristics.quantization(rows_at([1, -2]), agent, rng()) == pytest.approx([1.25, 2.5])
    assert agent.critic.network.weight[0, 0] == 2048.75


def test_weight_pruning_is_the_distance_that_losing_small_weights_moves_q():
    # The smallest 30% are 3 and −4.
    agent = linear_agent([[3.0], [-4.0], [10.0], [11.0], [12.0], [-13.0]])
    assert heuristics.weight_pruning(rows_at([1, 2]), agent, rng()) == pytest.approx([5, 10])


def test_neighbours_are_counted_within_the_radius():
    points = np.array([[0.0], [0.4], [0.8], [5.0]])
    assert heuristics.neighbour_counts(points, points, 0.5).tolist() == [2, 3, 2, 1]


def test_coverage_is_minus_the_neighbour_count():
    # Third-nearest distances, each point included, are 2, 1, 2, 8, 98: the radius is 2.
    scores = heuristics.coverage(rows_at([-1, 0, 1, 8, 99]), linear_agent([[1.0]]), rng())
    assert scores.tolist() == [-3, -3, -3, -1, -1]


def test_coverage_finds_outliers_in_many_dimensions_and_rows():
    states = rng().normal(size=(20_000, 30))
    states[:5] += 10
    agent = Agent(Spaces(parts=(Part(shape=(30,)),), action_count=2), None)
    scores = heuristics.coverage(rows_at(states), agent, rng())
    assert scores[:5].min() > np.median(scores)


def test_closeness_votes_by_rank_so_that_far_states_have_a_say(monkeypatch):
    monkeypatch.setattr(heuristics, "CLOSENESS_NEIGHBOURS", 2)
    agent = replace(linear_agent([[1.0]]), visited=np.float32([[0], [0], [0], [100]]))
    scores = heuristics.closeness(rows_at([0.1, 1, 2, 3, 30, 40]), agent, rng())
    assert scores[[0, 1, 4, 5]] == pytest.approx([3, 3 * 2**-1.5, 2**-1.5, 1])
    assert 0 > scores[2] > scores[3]  # without votes, by distance


def test_probes_are_the_agents_actions_in_states_that_can_be_rebuilt():
    parts = (Part(key="a", shape=(), dtype="int64", categories=(3,)), Part(key="x", shape=(2,)))
    spaces = Spaces(parts=parts, action_shape=(1,), action_low=(0,), action_high=(4,))
    seen = {"a": rng().integers(3, size=50), "x": np.float32(rng().normal(size=(50, 2)))}
    agent = Agent(spaces, lambda o, _: 2 + 2 * np.tanh(o["x"][:, :1] + o["a"][:, None]))
    rows = replace(rows_at(range(50)), observations=seen, local_actions=agent.act(seen))
    spread = probes.spread_of(rows, spaces)
    rows = replace(rows, probe_actions=probes.probe(agent, seen, spread, 8))[10:30]
    states, actions = probes.labelled_states(rows, spaces, spread)
    assert len(np.unique(states, axis=0)) == 20 * 9
    assert set(states[:, :3].ravel()) == {0, 1}
    assert actions[:, 0] == pytest.approx(
        np.tanh(states[:, 3] + states[:, :3].argmax(1)), abs=0.005
    )


def test_a_task_follows_only_the_pulls_of_its_own_heuristics():
    tuned = Weights(shares={"closeness": 0.9, "coverage": 0.1}, tilt=40)
    assert tuned.tilt_over(["coverage"]) == pytest.approx(4)
    assert tuned.tilt_over(["coverage", "new"]) == pytest.approx(4.5)
    assert Weights().tilt_over(PAPER_HEURISTICS) == 2


def test_normalisation_and_weighting():
    assert ranks(np.array([10, 30, 10, 20, 99])).tolist() == [0.125, 0.75, 0.125, 0.5, 1]
    assert min_max(np.array([2, 4, 10])).tolist() == [0, 0.25, 1]
    scores = {"a": np.array([0, 1, 2]), "b": np.array([900, 500, 100])}
    assert Weights(shares={"a": 3, "b": 1}).combine(scores, ranks).tolist() == [0.25, 0.5, 0.75]


def test_gradient_pruner_drops_plateaus_and_top_k_keeps_the_highest():
    scores = np.array([5.0, 0.0, 0.01, 9.0, 0.02, 9.01, 0.03, 9.02])
    assert sorted(pruners.gradient(scores, 3, rng())) == [0, 3, 6]
    assert sorted(pruners.top_k(scores, 3, rng())) == [3, 5, 7]


def test_tilted_pruner_draws_in_proportion_to_exp_score():
    generator = rng()
    draws = [pruners.tilted(np.log([1.0, 3.0]), 1, generator)[0] for _ in range(4000)]
    assert np.mean(draws) == pytest.approx(0.75, abs=0.025)


def test_no_tilt_is_uniform_sampling():
    scores = {"a": rng().normal(size=100)}
    flat = pruners.select(scores, Weights(tilt=0), pruners.tilted, 10, rng())
    assert (flat == pruners.select(scores, Weights(), pruners.uniform, 10, rng())).all()


@given(
    st.lists(st.floats(-1e6, 1e6) | st.just(0.0), min_size=1, max_size=60),
    st.sampled_from(sorted(pruners.PRUNERS)),
    st.floats(0, 1),
    st.integers(0, 99),
)
def test_pruners_keep_exactly_so_many_distinct_rows_repeatably(scores, name, share, seed):
    keep = max(1, int(share * len(scores)))
    first, second = (
        pruners.select({"a": np.array(scores)}, Weights(), pruners.PRUNERS[name], keep, rng(seed))
        for _ in range(2)
    )
    assert len(set(first)) == len(first) == keep
    assert set(first) <= set(range(len(scores)))
    assert (first == second).all()


@pytest.mark.parametrize("returned", [[0, 0], [0], [0, 9], [-1, 0], [0.0, 1.0]])
def test_a_faulty_custom_pruner_is_refused(returned):
    with pytest.raises(BlastError, match="2 distinct indices below 3"):
        pruners.select({"a": np.arange(3)}, Weights(), lambda *_: returned, 2, rng())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prune": 1.0}, "below 1"),
        ({"prune": -0.1}, "at least 0"),
        ({"prune": float("nan")}, "prune"),
        ({"prune": 0.5, "keep": 3}, "not both"),
        ({"keep": 0}, "keep"),
        ({"prun": 0.5}, "did you mean 'prune'"),
        ({"pruner": "topk"}, "did you mean 'top-k'"),
        ({"heuristics": ["fatal"]}, "did you mean 'fatality'"),
        ({"heuristics": []}, "at least one"),
        ({"probes": 65}, "probes"),
        ({"budget": "lots"}, "neither rows"),
        ({"budget": "0MB"}, "budget"),
        ({"budget": -5}, "budget"),
    ],
)
def test_bad_settings_are_named(options, message):
    with pytest.raises(BlastError, match=message):
        resolve(options)


def test_the_paper_recipe_is_the_papers():
    settings, methods = resolve({"recipe": "paper"})
    recipe = settings.training
    assert methods.pruner is pruners.gradient
    assert (settings.heuristics, settings.probes_for(10)) == (PAPER_HEURISTICS, 0)
    assert (recipe.anchor, recipe.batch_size, recipe.updates) == (0, 512, 40_000)
    assert (recipe.candidate_every, recipe.episodes) == (2_000, 100)


def test_no_anchor_is_plain_cql():
    assert resolve({"anchor": 0})[0].training == resolve({"algo": "plain-cql"})[0].training


@given(st.integers(1, 300), st.sampled_from(list(pruners.PRUNERS)), st.integers(0, 99))
def test_windows_are_kept_whole_but_for_the_last(keep, pruner, seed):
    rows = to_transitions(expert_data(steps=300), Spaces.of(make_slider()))
    groups, rng = windows(rows, 8), np.random.default_rng(seed)
    kept = pruners.select(
        {"a": rows.rewards}, Weights(), pruners.PRUNERS[pruner], keep, rng, groups
    )
    for chosen in (groups[kept], groups[np.isin(rows.rewards, sample(rows, keep, rng, 8).rewards)]):
        some, counts = np.unique(chosen, return_counts=True)
        assert len(chosen) == keep
        assert (counts < np.bincount(groups)[some]).sum() <= 1


def test_closeness_puts_repeated_states_last():
    spaces = Spaces.of(make_slider())
    rows = to_transitions(expert_data(steps=40), spaces)
    agent = Agent(spaces, None, visited=rows.observations[:5])
    scores = heuristics.closeness(rows[np.r_[0:40, 0:5]], agent, None)
    assert scores[40:].max() < scores[5:40].min() <= scores[5:40].max() < scores[:5].min()
