import numpy as np
import pytest
from support import QUICK, expert_data, logged, make_slider

from blast_agent import BlastError, Memory
from blast_agent.recipe import Recipe
from blast_agent.selection.weights import Weights
from blast_agent.store.folder import RunFolder
from blast_agent.store.records import TrialRecord
from blast_agent.tuning import search
from blast_agent.tuning.posterior import Posterior

NAMES = ["a", "b", "c"]
GOAL = np.array([0.8, 0.2, 0.0])


def distance(weights):
    return float(np.linalg.norm(search.to_point(weights, NAMES) - GOAL))


def record(weights, loss):
    return TrialRecord(
        weights=weights, loss=loss, covers={}, recipe=Recipe(), seed=0, screening=True
    )


def noisy_trials(count, noise=0.03):
    rng = np.random.default_rng(0)
    drawn = [search.to_weights(point, NAMES) for point in search.prior_points(count, 3, rng)]
    return [record(w, 0.1 + distance(w) ** 2 / 2 + rng.normal(0, noise)) for w in drawn]


def test_gp_ucb_opens_with_the_incumbent_and_uniform_then_closes_in():
    evidence, rng = search.TrialHistory(NAMES, []), np.random.default_rng(0)
    for _ in range(10):
        pair = search.propose(evidence, Weights(), 2, seed=0)
        assert pair[0] != pair[1]
        evidence.current.extend(record(w, distance(w) ** 2 + rng.normal(0, 0.02)) for w in pair)
    assert [trial.weights.tilt for trial in evidence.current[:2]] == [1.5, 0]
    opening, later = (
        [distance(t.weights) for t in part]
        for part in (evidence.current[:5], evidence.current[12:])
    )
    assert distance(search.ranked(evidence)[0]) < min(opening)
    assert np.median(later) < np.median(opening) / 2


def test_a_lucky_trial_does_not_win():
    trials = noisy_trials(80, noise=0.1)
    lucky = min(trials, key=lambda trial: abs(distance(trial.weights) - 0.8)).weights
    trials.append(record(lucky, min(trial.loss for trial in trials) - 0.01))
    assert distance(search.ranked(search.TrialHistory(NAMES, trials))[0]) < 0.35


def test_the_incumbent_stays_unless_the_evidence_is_clear():
    trials, rng = noisy_trials(40), np.random.default_rng(0)
    best, *others, worst = sorted((trial.weights for trial in trials), key=distance)
    assert search.winner(search.TrialHistory(NAMES, trials), [others[20], best], worst) == best
    luck = search.TrialHistory(NAMES, [record(t.weights, rng.uniform()) for t in trials])
    luckiest = min(luck.current, key=lambda trial: trial.loss).weights
    assert search.winner(luck, [luckiest], best) == best != luckiest


def test_trials_on_earlier_rows_guide_the_first_proposals():
    def first_guesses(earlier):
        evidence = search.TrialHistory(NAMES, [], earlier)
        return np.mean([*map(distance, search.propose(evidence, Weights(), 6, seed=0)[2:])])

    assert first_guesses(noisy_trials(40)) < 0.75 * first_guesses([])


def test_the_posterior_is_the_prior_times_the_papers_likelihood():
    evidence = search.TrialHistory(NAMES, noisy_trials(60))
    prior, posterior = Posterior.of(evidence, 0), Posterior.of(evidence, 50)
    assert prior.summary()["shares"]["a"]["mean"] == pytest.approx(1 / 3, abs=0.02)
    ratio = posterior.probabilities / np.exp(50 * (posterior.retention - 1))
    assert ratio == pytest.approx(ratio[0])
    shares = posterior.summary()["shares"]["a"]
    assert 0.6 < shares["low"] < shares["mean"] < shares["high"]
    assert np.mean([*map(distance, posterior.sample(200))]) < 0.3
    assert posterior.sample(3, seed=1) == posterior.sample(3, seed=1) != posterior.sample(3, seed=2)


def test_tuning_adopts_weights_that_avoid_misleading_rows(tmp_path):
    def honest(rows, agent, rng):
        return rows.rewards

    def misleading(rows, agent, rng):
        return rows.rewards

    memory = Memory(tmp_path, make_slider)
    options = {"heuristics": [honest, misleading], "keep": 200, "probes": 0}
    memory.add(expert_data(), name="a", task_params={}, reference=49, **options, **QUICK)
    with RunFolder(tmp_path).write() as catalog:
        (task,) = catalog.tasks
        pool = catalog.pool(task)
        wrong = np.arange(len(pool)) % 3 > 0
        pool.local_actions[wrong] = 2 - pool.local_actions[wrong]
        pool.scores.update(honest=np.float32(~wrong), misleading=np.float32(wrong))
        catalog.put_task(
            task.model_copy(update={"pool": catalog.arrays.save_rows(pool)}),
            np.flatnonzero(wrong)[:200],
        )
        catalog.set("weights", Weights(shares={"honest": 0, "misleading": 1}, tilt=6))
    with pytest.raises(BlastError, match="no trials"):
        memory.posterior()

    tuned = memory.tune(16, workers=2)
    status = memory.status()
    assert tuned.adopted
    assert memory.transitions().scores["honest"].mean() > 0.6
    assert status["memory_policy"]["id"] == 2
    assert status["memory_policy"]["retention"] > 0.8
    assert memory.posterior().summary()["shares"]["honest"]["mean"] > 0.6
    assert logged(tmp_path / "tensorboard/tuning")["tuning/loss"] == list(range(1, 17))

    screened, finals = tuned.trials[:13], tuned.trials[13:]
    assert {(t.screening, t.seed) for t in screened} == {(True, 0)}
    ((screening, fresh_seed),) = {(t.screening, t.seed) for t in finals}
    assert not screening and fresh_seed != 0
    assert finals[0].weights == screened[0].weights  # the incumbent
    assert tuned.weights in [t.weights for t in finals[1:] if t.loss < finals[0].loss]
    assert all(0 < t.steps <= 5 * 20 for t in screened)
    assert status["tuning_steps"] == tuned.steps > sum(t.steps for t in tuned.trials)


def test_minutes_end_a_search_and_the_next_one_goes_on_from_it(memory):
    first = memory.tune(10**6, minutes=0.15)
    (following,) = memory.tune(1, workers=1).trials
    assert following.weights not in [trial.weights for trial in first.trials]
    assert len(memory.status()["trials"]) == len(first.trials) + 1 > 1


def test_a_diverged_trial_is_a_bad_score(memory):
    (trial,) = memory.tune(1, anchor=1e39, cloning_updates=0).trials
    assert trial.loss == 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda memory: memory.tune(minutes=0), "above 0"),
        (lambda memory: memory.tune(minutes=float("nan")), "above 0"),
        (lambda memory: memory.tune(ray="nowhere"), "HOST:PORT"),
        (lambda memory: memory.posterior(beta=-1), "beta"),
        (lambda memory: memory.retrain(weights={"closenes": 1}), "did you mean 'closeness'"),
        (lambda memory: memory.retrain(weights={"coverage": 0}), "a share"),
        (lambda memory: memory.retrain(weights={"coverage": -1}), "coverage"),
        (lambda memory: memory.retrain(tilt=-1), "tilt"),
    ],
)
def test_bad_requests_are_named(memory, call, message):
    with pytest.raises(BlastError, match=message):
        call(memory)
