import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import TINY, assert_witnessed, expert_data, log_of, make_slider

from blast_agent import Memory
from blast_agent.core.budget import shares
from blast_agent.settings import Settings


@pytest.mark.parametrize(
    ("text", "budget"),
    [
        ("50MB", {"bytes": 50_000_000}),
        (" 1.5 gb", {"bytes": 1_500_000_000}),
        ("2MiB", {"bytes": 2**21}),
        ("100k", {"rows": 100_000}),
        ("None", {}),
        ("100,000", {"rows": 100_000}),
        (300, {"rows": 300}),
    ],
)
def test_budgets_as_people_write_them(text, budget):
    assert Settings().updated(budget=text).budget.model_dump(exclude_none=True) == budget


@given(st.lists(st.tuples(st.integers(0, 99), st.floats(1, 5)), min_size=1), st.integers(0, 500))
def test_shares_use_the_total_and_follow_need(tasks, total):
    sizes, needs = np.array(tasks).T
    given = shares(sizes, needs, total)
    assert given.sum() == pytest.approx(min(total, sizes.sum()))
    assert (given <= sizes).all()
    squeezed = (given / needs)[given < sizes - 1e-9]
    assert squeezed == pytest.approx([(given / needs).max()] * len(squeezed))


def test_a_budget_of_bytes_holds_for_every_later_task_and_policy(tmp_path):
    memory = Memory(tmp_path)
    for number in range(6):
        options = {} if number else {"budget": "850kB"}
        memory.add(expert_data(seed=number), name=str(number), prune=0.5, **options, **TINY)
        memory.retrain(force=True, seed=number)
        size = sum(file.stat().st_size for file in (tmp_path / "arrays").iterdir())
        assert size <= 850_000
        assert size > 750_000 or number < 3  # until then, everything fits beside a smaller actor
    assert memory.policy().id == 6
    assert len(memory.policy().tasks) == 6
    assert_witnessed(memory.transitions("0"), log_of(expert_data(seed=0)))


def test_rows_shift_to_the_task_that_is_retained_worst(memory):
    options = {"prune": 0.8, **TINY}
    memory.add(expert_data(2.0), name="hard", task_params={"gain": 2.0}, reference=500, **options)
    memory.retrain()
    before = memory.transitions("hard")
    memory.add(expert_data(), name="new", env=make_slider, budget=1200, **options)
    ahead, _, hard, _ = tasks = memory.tasks
    assert 1195 < sum(task.pool_rows for task in tasks) <= 1200
    assert hard.pool_rows > max(400, 2 * ahead.pool_rows)
    assert ahead.rows_kept == ahead.pool_rows == len(memory.transitions("ahead"))
    np.testing.assert_equal(memory.transitions("hard").columns(), before.columns())
