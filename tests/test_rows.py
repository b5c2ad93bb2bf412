"""Rows are deleted only when that was asked for."""

import pytest
from support import TINY, cli, expert_data, steered

from blast_agent import BlastCallback, BlastError, Memory
from blast_agent.settings import Settings
from blast_agent.store.folder import RunFolder

PLAIN = {"agent": steered(), "heuristics": "coverage", **TINY}


def pool_of(memory):
    with RunFolder(memory.path).read() as catalog:
        return set(catalog.pool(catalog.tasks[0]).rewards.tolist())


@pytest.mark.parametrize("compacted", [False, True])
def test_extending_prunes_only_the_new_rows(tmp_path, compacted):
    memory = Memory(tmp_path)
    memory.add(expert_data(steps=400), name="a", prune=0.5, **PLAIN)
    if compacted:
        memory.compact()
    pool, kept = pool_of(memory), set(memory.transitions().rewards.tolist())
    task = memory.add(expert_data(steps=100, seed=1), name="a", prune=0.9, **PLAIN)
    assert (task.rows_seen, task.rows_kept) == (500, 210)
    assert pool < pool_of(memory)
    assert kept < set(memory.transitions().rewards.tolist())


def test_a_task_in_pieces_keeps_as_many_rows_as_in_one(tmp_path):
    model = steered()
    for steps in (106, 1, 107, 86):
        callback = BlastCallback(tmp_path, "a", prune=0.9, retrain="never", **TINY)
        model.learn(steps, callback, reset_num_timesteps=False)
    with callback.memory as memory:
        assert (memory.tasks[0].rows_seen, len(memory.transitions())) == (300, 30)


def test_keep_caps_the_selection_and_leaves_the_pool(tmp_path):
    memory = Memory(tmp_path)
    memory.add(expert_data(steps=400), name="a", prune=0, **PLAIN)
    pool = pool_of(memory)
    assert memory.add(expert_data(steps=100, seed=1), name="a", keep=30, **PLAIN).rows_kept == 30
    assert pool < pool_of(memory)


def test_the_same_data_twice_changes_nothing(tmp_path):
    memory = Memory(tmp_path)
    for seed in (0, 1):
        memory.add(expert_data(steps=200, seed=seed), name="a", **PLAIN)
    memory.retrain()
    before = memory.status()
    memory.add(expert_data(steps=200), name="a", **PLAIN)
    assert memory.status() == before


@pytest.mark.parametrize("window", [1, 5])
@pytest.mark.parametrize("column", ["rewards", "terminals"])
def test_rare_rows_survive_the_pruner_a_new_lambda_and_a_budget(tmp_path, column, window):
    data, memory = expert_data(), Memory(tmp_path)
    data["rewards"][:], data["terminals"][:] = -1, False
    data[column][[119, 1259]] = True
    memory.add(data, name="a", prune=0.9, pool=2, window=window, **PLAIN)

    def rare_rows():
        return int((getattr(memory.transitions("a"), column) == 1).sum())

    assert rare_rows() == 2
    memory.retrain(tilt=0)
    assert rare_rows() == 2
    memory.add(expert_data(seed=1), name="b", budget=200, **PLAIN)
    assert memory.tasks[0].pool_rows < 200 and rare_rows() == 2


@pytest.mark.parametrize(
    ("budget", "message"), [(50, "at least 300 rows"), ("50M", "50MB"), ("2 m", "reads two ways")]
)
def test_a_budget_that_may_lack_its_unit_is_refused(memory, budget, message):
    before = memory.tasks
    with pytest.raises(BlastError, match=message):
        memory.add(expert_data(steps=50), name="new", budget=budget, **PLAIN)
    with pytest.raises(BlastError, match=message):
        steered().learn(10, BlastCallback(memory.path, "new", budget=budget))
    assert memory.tasks == before


def test_a_budget_says_what_it_deletes_and_can_be_lifted(tmp_path, caplog):
    memory = Memory(tmp_path)
    memory.add(expert_data(steps=300), name="a", prune=0, budget=200, **PLAIN)
    assert "the budget of 200 rows deleted 100 rows" in caplog.text
    memory.add(expert_data(steps=300, seed=1), name="b", prune=0, budget="none", **PLAIN)
    memory.add(expert_data(steps=300, seed=2), name="c", prune=0, **PLAIN)
    assert [task.pool_rows for task in memory.tasks] == [200, 300, 300]
    assert memory.status()["budget"] is None


def test_a_budget_that_is_too_small_for_one_more_task_refuses_it(tmp_path):
    memory = Memory(tmp_path)
    for name in "ab":
        memory.add(expert_data(steps=300), name=name, budget=250, **PLAIN)
    before, model = memory.tasks, steered()
    with pytest.raises(BlastError, match="could not retain 3 tasks"):
        memory.add(expert_data(steps=300), name="c", **PLAIN)
    with pytest.raises(BlastError, match="could not retain 3 tasks"):
        model.learn(10, BlastCallback(tmp_path, "c"))
    assert (memory.tasks, model.num_timesteps) == (before, 0)


def test_tasks_that_arrive_in_training_keep_enough_rows_whatever_the_budget(tmp_path):
    blast = BlastCallback(tmp_path, boundary_every=150, budget=250, retrain="never", **TINY)
    steered().learn(450, blast)
    assert [task.pool_rows for task in blast.memory.tasks] == [100] * 3
    assert "the budget is exceeded" in blast.memory.problems[0]


def test_compact_says_how_many_rows_it_deletes(memory):
    unselected = sum(task.pool_rows - task.rows_kept for task in memory.tasks)
    assert f"Deleted {unselected:,} rows" in cli("compact", memory.path).stdout
    assert (unselected, memory.compact()) == (2400, 0)


@pytest.mark.parametrize(
    ("options", "seen", "kept"),
    [
        ({}, 1000, 1000),
        ({}, 10_000, 2500),
        ({}, 100_000, 10_000),
        ({"prune": 0.9}, 10_000, 1000),
        ({"keep": 7}, 10_000, 7),
        ({"recipe": "paper"}, 10_000, 1000),
    ],
)
def test_only_the_default_has_a_floor(options, seen, kept):
    assert Settings().updated(**options).rows_to_keep(seen) == kept


@pytest.mark.parametrize(
    ("motors", "probes", "updates"), [(1, 12, 5000), (3, 12, 5000), (6, 64, 25_000)]
)
def test_a_larger_body_gets_more_probes_and_cloning(motors, probes, updates):
    settings = Settings()
    assert settings.probes_for(2500, motors) == probes
    assert settings.training.cloning_for(2, motors) == updates


def test_later_rows_still_get_their_share_above_the_floor(tmp_path):
    memory = Memory(tmp_path)
    kept = [memory.add(expert_data(seed=seed), name="a", **PLAIN).rows_kept for seed in range(3)]
    assert kept == [2000, 2500, 2700]


def test_boundary_every_counts_this_callbacks_steps(tmp_path):
    model = steered()
    model.learn(30, BlastCallback(tmp_path, "before", retrain="never"))
    blast = BlastCallback(tmp_path, "t", boundary_every=40, retrain="never")
    model.learn(60, blast)
    model.learn(40, blast, reset_num_timesteps=False)
    seen = [(task.name, task.rows_seen) for task in blast.memory.tasks[1:]]
    assert seen == [("t-0", 40), ("t-1", 40), ("t-2", 20)]
