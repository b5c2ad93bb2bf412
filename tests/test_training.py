"""Choosing among policies: the learner's snapshots, and the candidates of offline training."""

from dataclasses import replace

import numpy as np
import pytest
from support import TINY, another_process, at_steps, make_slider, steer, steered

from blast_agent import BlastCallback, Memory
from blast_agent.core import training
from blast_agent.core.evaluation import play_tasks
from blast_agent.core.local_policy import Snapshot, best_without_playing, still_needed
from blast_agent.core.training import CHOOSING_EPISODES, TrainingJob, train
from blast_agent.offline.training import ActorTraining
from blast_agent.runtime.registry import scheduler_of
from blast_agent.seeds import derive

GAINS = {0: 1.0, 25: -2.0, 45: -0.1, 65: 0.5}  # by step; only the second one does the task well


def gain_of(rows):
    """That of the steered policy that labelled these rows."""
    pushes = np.arctanh((rows.local_actions[:, 0] - 1) / 2.000001)
    near = abs(rows.observations[:, 0] - 5) < 1
    return np.polyfit(rows.observations[near, 0], pushes[near], 1)[0]


def learn_erratically(folder, look=(), **options):
    model = steered(gain=GAINS[0])
    blast = BlastCallback(folder, eval_env=make_slider, eval_every=20, prune=0, **TINY | options)
    changes = {step: lambda gain=gain: steer(model, gain) for step, gain in GAINS.items()}
    model.learn(80, [blast, at_steps(model, changes | dict.fromkeys(look, blast.memory.wait))])
    return blast.memory


@pytest.mark.parametrize(
    ("options", "gain"),
    [({}, -2.0), ({"look": [50, 70]}, -2.0), ({"local_policy": "last"}, 0.5)],
    ids=["curve behind", "curve up to date", "last"],
)
def test_the_best_snapshot_of_a_visit_is_its_local_policy(tmp_path, options, gain):
    memory = learn_erratically(tmp_path, retrain="never", **options)
    assert gain_of(memory.transitions()) == pytest.approx(gain, abs=0.01)
    assert (memory.tasks[0].reference > 45) == (gain == -2.0)


def test_a_later_process_without_the_environment_goes_by_the_curve(tmp_path):
    with another_process():
        learn_erratically(tmp_path, look=[70], retrain="never")
    assert gain_of(Memory(tmp_path).transitions()) == pytest.approx(-2.0, abs=0.01)


@pytest.mark.parametrize(
    ("scores", "chosen"),
    [([1, 9, 3, None], 1), ([1, 3, 9, None], 3), ([9, 1, None, None, None], 4), ([None], 0)],
    ids=["past its peak", "still improving", "curve far behind", "unmeasured"],
)
def test_without_an_environment_an_earlier_snapshot_needs_evidence(scores, chosen):
    snapshots = [Snapshot(step, None, score) for step, score in enumerate(scores)]
    assert best_without_playing(snapshots).step == chosen


def test_only_the_best_few_snapshots_are_held():
    snapshots = [Snapshot(step, None, score) for step, score in enumerate([5, 1, 7, 6, 2, 0, None])]
    assert [snapshot.step for snapshot in still_needed(snapshots)] == [0, 2, 3, 5, 6]


@pytest.fixture
def trained(memory, monkeypatch):
    """Trains with changes to the recipe, and gives the chosen policy's place and every loss.

    With `sound`, every candidate but the one in that place is made to do the opposite.
    """
    made, candidates = [], ActorTraining.candidates

    def run(settings, sound=None, **changes):
        def noting(*arguments, **options):
            for policy in candidates(*arguments, **options):
                if sound not in (None, len(made)):
                    policy.arrays["weight3"] *= -1
                made.append(policy)
                yield policy

        monkeypatch.setattr(ActorTraining, "candidates", noting)
        scheduler = scheduler_of(memory.path)
        scheduler.supplies.copy_factory()
        with scheduler.folder.read() as catalog:
            settings = catalog.settings.updated(**settings)
            job = TrainingJob.read(catalog, settings, scheduler.jobs().environments(settings), {})
        made.clear()
        chosen = train(replace(job, recipe=job.recipe.updated(**changes)), None).policy
        seed = derive(job.seed, "checkpoint")
        returns = [play_tasks(p, job.environments, CHOOSING_EPISODES, seed) for p in made]
        return made.index(chosen), [job.loss(played) for played in returns]

    return run


def test_the_best_candidate_along_the_way_is_kept(trained):
    chosen, losses = trained({"cloning_updates": 400, "updates": 8}, sound=1, candidate_every=2)
    assert (chosen, len(losses)) == (1, 4)
    assert losses[1] < 0.2 < min(losses[0], *losses[2:])


@pytest.mark.parametrize(("sound", "trainings"), [(0, 1), (2, 3), (3, 4)])
def test_warm_restarts_go_on_until_a_policy_is_good_enough(trained, monkeypatch, sound, trainings):
    monkeypatch.setattr(training, "GOOD_ENOUGH_LOSS", 0.2)
    chosen, losses = trained({"cloning_updates": 400, "updates": 1, "restarts": 3}, sound)
    assert (chosen, len(losses)) == (sound, trainings)


def test_the_best_of_the_restarts_is_kept_if_none_is_good_enough(trained, monkeypatch):
    monkeypatch.setattr(training, "GOOD_ENOUGH_LOSS", -1)
    chosen, losses = trained({"cloning_updates": 400, "updates": 1, "restarts": 2}, sound=1)
    assert (chosen, len(losses)) == (1, 3)
