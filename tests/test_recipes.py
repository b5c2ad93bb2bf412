"""The scripts in callbacks/, run as users run them."""

import pytest
from support import ROOT, cli_json, python

pytestmark = pytest.mark.slow
RECIPES = ROOT / "callbacks"


@pytest.mark.parametrize("name", ["off_policy", "on_policy", "discrete", "action_vectors"])
def test_each_kind_of_loop_retains_both_tasks(tmp_path, name):
    assert "blast-agent:" not in python(RECIPES / f"{name}.py", cwd=tmp_path).stderr
    status = cli_json("status", tmp_path / "runs" / name)
    assert [task["learned"] for task in status["tasks"]] == [True, True]
    assert min(r["normalised"] for r in status["memory_policy"]["returns"].values()) > 0.8


def test_one_job_a_week_measures_every_earlier_task(tmp_path):
    script, folder = RECIPES / "weekly_job.py", tmp_path / "runs/weekly"
    for gravity in (9.81, 3.71, 15):
        python(script, gravity, cwd=tmp_path)
    status = cli_json("status", folder)
    names = ["gravity 9.81", "gravity 3.71", "gravity 15"]
    assert (
        list(status["live_learner"]["returns"]) == list(status["memory_policy"]["returns"]) == names
    )
    assert (
        cli_json("eval", folder, "--env-factory", f"{script}:make_env")["memory_policy"][
            "retention"
        ]
        > 0.8
    )


def test_a_changing_world(tmp_path):
    printed = python(RECIPES / "changing_world.py", cwd=tmp_path).stdout
    assert printed == "9.81: kept 2000 of 2000 rows\n1.62: kept 2000 of 2000 rows\n"


def test_logs_go_through_a_memory_and_back_into_stock_sb3(tmp_path):
    lines = python(RECIPES / "from_logs.py", cwd=tmp_path).stdout.splitlines()
    assert "estimate" in lines[0]
    assert min(float(line.split()[-1]) for line in lines[-2:]) > 190
    status = cli_json("status", tmp_path / "runs/from_logs/memory")
    assert [task["name"] for task in status["tasks"]] == ["earth", "mars"]
