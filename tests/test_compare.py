import csv
import json
import re
import shutil
import signal
from functools import partial

import numpy as np
import pytest
from stable_baselines3 import SAC
from support import (
    DEADLINE,
    TINY,
    cli,
    cli_json,
    expert_data,
    make_slider,
    running,
    wait_for,
    wait_until,
)

from blast_agent import BlastError, Memory, compare
from blast_agent.comparison import runner
from blast_agent.comparison.methods import parse_method
from blast_agent.comparison.metrics import forward_transfer, interval, matrix_measures
from blast_agent.comparison.sources import function_digest
from blast_agent.store.folder import RunFolder
from blast_agent.store.records import Archived

STREAM = """
env = "Pendulum-v1"
steps = 400
max_episode_steps = 40
checkpoint_seconds = 0.2
learner = { net_arch = [16], batch_size = 16, learning_starts = 100 }
memory = { cloning_updates = 10, updates = 5, episodes = 2, restarts = 0 }
tasks = [{ gravity = "earth", reference = 999 }, { gravity = "moon", reference = 999, steps = 800 }]
"""


def by_method(results):
    return {
        (m["method"], m["keep"]): {name: figure["mean"] for name, figure in m["measures"].items()}
        for m in results["methods"]
    }


def finished(out):
    return {file.parent.name: file.stat().st_mtime_ns for file in out.glob("jobs/*/done.json")}


def test_the_measures_are_those_worked_out_by_hand():
    matrix = {"a": {"a": 1.0}, "b": {"a": 0.5, "b": 0.8}, "c": {"a": 0.2, "b": 0.9, "c": 0.7}}
    assert matrix_measures(matrix) == pytest.approx(
        {
            "performance": 0.6,
            "chi_T": 0.4,
            "chi_j": -0.3,
            "forgetting": 0.7 / 3,
            "backward_transfer": -0.35,
            "chi_ij/a/b": -0.3,
            "chi_ij/a/c": -0.5,
            "chi_ij/b/c": 0.2,
        }
    )
    assert matrix_measures({"c": matrix["c"]})["forgetting"] is None
    assert forward_transfer({"b": 0.8, "c": 0.1}, {"b": 0.6, "c": 0.2}) == pytest.approx(0.1875)


def test_offline_seeds_do_not_hide_the_spread_between_online_ones():
    values = np.repeat([[0.2], [0.5], [0.8]], 20, axis=1)
    nested, flat = interval(values.tolist()), interval([values.ravel().tolist()])
    assert (nested["low"], nested["mean"], nested["high"]) == pytest.approx((0.2, 0.5, 0.8))
    assert (flat["low"], flat["high"]) == pytest.approx((0.438, 0.562), abs=0.01)
    assert interval([[0.3]]) == {"mean": 0.3, "low": None, "high": None}


@pytest.mark.workers
@pytest.mark.slow
def test_a_stream_is_learned_once_for_all_methods_and_survives_being_stopped(tmp_path):
    (tmp_path / "s.toml").write_text(STREAM)
    methods = "blast,uniform,reservoir,unpruned,dt,actors,fine-tune,ewc,ewc+blast"
    command = ["compare", "s.toml", "--out", "c", "--methods", methods, "--seeds", "0-1"]
    command += ["--trials", 2, "--keep", "30,60"]
    estimate = cli_json(*command, "--dry-run", cwd=tmp_path)["phases"]
    assert [phase["jobs"] for phase in estimate] == [1, 3, 7, 4, 28]
    assert all(phase["seconds"] > 0 for phase in estimate)
    assert not (tmp_path / "c").exists()

    with running(["-m", "blast_agent", *command], tmp_path) as process:
        runs = partial((tmp_path / "c/jobs").glob, "run-????????????????")
        wait_until(lambda: len([*runs()]) >= 2, process)
        fork = next(run for run in runs() if not (run / "done.json").exists())
        wait_for(RunFolder(fork), lambda c: c.checkpoint and c.checkpoint.visit == 2, process)
        process.send_signal(signal.SIGTERM)
        assert process.wait(DEADLINE) == 143
    before = finished(tmp_path / "c")
    results = cli_json(*command, cwd=tmp_path)
    assert before.items() < finished(tmp_path / "c").items()
    assert not any(
        phase["left"] for phase in cli_json(*command, "--dry-run", cwd=tmp_path)["phases"]
    )

    archives = []
    for run in {line["run_folder"] for line in results["seeds"]}:
        with RunFolder(tmp_path / "c" / run).read() as catalog:
            archives.append([entry.agent for entry in catalog.events(Archived)])
    assert [len(set(agents)) for agents in zip(*archives, strict=True)] == [1, 3]

    means = by_method(results)
    assert means["uniform", 60]["row_bytes"] > 1.9 * means["uniform", 30]["row_bytes"]
    assert means["reservoir", 30]["row_bytes"] == means["uniform", 30]["row_bytes"]
    assert means["actors", None]["bytes"] == 2 * means["fine-tune", None]["bytes"]
    first, last = (line["matrix"] for line in results["seeds"] if line["method"] == "fine-tune")
    forgotten = [(m["earth"]["earth"] - m["moon"]["earth"]) / 2 for m in (first, last)]
    assert means["fine-tune", None]["forgetting"] == pytest.approx(np.mean(forgotten))
    assert any(forgotten)
    areas = {}
    for line in results["seeds"]:
        with RunFolder(tmp_path / "c" / line["run_folder"]).read() as catalog:
            points = catalog.measurements_during("moon")
        areas[line["method"]] = [p.returns["moon"].mean for p in points]
        if line["method"] == "blast":  # its learner starts afresh, and sets the references
            moon = Memory(tmp_path / "c" / line["run_folder"]).tasks[1]
    carried, fresh = (np.mean([*map(moon.normalise, areas[m])]) for m in ("fine-tune", "blast"))
    assert carried != fresh
    transfer = (carried - fresh) / (1 - fresh)
    assert means["fine-tune", None]["forward_transfer"] == pytest.approx(transfer)
    assert means["blast", 30]["simulator_steps"] == means["ewc+blast", 30]["simulator_steps"] > 0
    assert means["ewc", None]["online_steps"] == 1200

    with (tmp_path / "c/seeds.csv").open() as file:
        lines = list(csv.DictReader(file))
    own = [float(r["performance"]) for r in lines if (r["method"], r["keep"]) == ("dt", "60")]
    assert (len(lines), np.mean(own)) == (28, pytest.approx(means["dt", 60]["performance"]))
    assert (tmp_path / "c/table.tex").read_text().count(r"\\") == 15
    assert all(file.read_bytes().startswith(b"%PDF") for file in tmp_path.glob("c/*.pdf"))
    assert len(list(tmp_path.glob("c/*.pdf"))) == 3


def test_each_online_seed_learns_anew_and_has_its_own_references(tmp_path):
    (tmp_path / "s.toml").write_text(STREAM.replace("reference = 999, steps = 800", "steps = 200"))
    options = {"seeds": [0, 1], "online_seeds": [4, 5], "final_only": True}
    results = compare(tmp_path / "s.toml", tmp_path / "c", ["actors"], **options)
    lines = {(line["online_seed"], line["seed"]): line for line in results["seeds"]}
    assert list(lines) == [(4, 0), (4, 1), (5, 0), (5, 1)]
    assert len({line["measures"]["return/earth"] for line in lines.values()}) == 4
    for (online_seed, _), line in lines.items():
        memory = Memory(tmp_path / "c" / line["run_folder"])
        assert memory.status()["stream"]["memory"]["seed"] == online_seed
        own = memory.tasks[0].normalise(line["measures"]["return/earth"])
        assert line["matrix"]["moon"]["earth"] == pytest.approx(own)
    mean = np.mean([line["measures"]["return/earth"] for line in lines.values()])
    assert by_method(results)["actors", None]["return/earth"] == pytest.approx(mean)


def test_a_users_heuristic_is_rescored_from_the_archive_and_again_when_it_changes(tmp_path):
    agent = SAC("MlpPolicy", make_slider(), policy_kwargs={"net_arch": [8]}, seed=0)
    with Memory(tmp_path / "run") as memory:
        options = {"task_params": {}, "reference": 50, "archive": True, "prune": 0.9, **TINY}
        memory.add(expert_data(steps=400), name="=a_&", agent=agent, env=make_slider, **options)
    mine, out, kept = tmp_path / "mine.py", tmp_path / "c", []
    for sign in "+-":
        mine.write_text(f"def score(rows, agent, rng):\n    return {sign}rows.rewards\n")
        before = finished(out)
        methods = ["uniform", f"{mine}:score@pruner=top-k"]
        results = compare(memory.path, out, methods, seeds=[0], trials=1, env_factory=make_slider)
        kept.append(Memory(out / results["seeds"][1]["tuning_folder"]).transitions().rewards)
    assert kept[0].min() > kept[1].max()
    new = finished(out).items() - before.items()
    assert sorted(name.partition("-")[0] for name, _ in new) == ["cell", "pools", "tuning"]
    assert r"return on =a\_\&" in (out / "table.tex").read_text()


def test_more_rows_retain_more_and_the_folder_is_only_read(trained_folder, tmp_path):
    catalog = (trained_folder / "catalog.sqlite").read_bytes()
    options = {"seeds": [0, 1], "keep": [2, 400], "final_only": True, "env_factory": make_slider}
    means = by_method(compare(trained_folder, tmp_path / "c", ["bc"], **options))
    assert means["bc", 400]["performance"] > max(0.85, means["bc", 2]["performance"] + 0.2)
    assert (trained_folder / "catalog.sqlite").read_bytes() == catalog

    page = Memory(trained_folder).report(tmp_path / "page.html", tmp_path / "c").read_text()
    assert "<td>bc, keep 400</td>" in page


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"methods": ["unifrom"]}, "did you mean 'uniform'"),
        ({"methods": ["blast", "BLAST"]}, "given twice"),
        ({"methods": ["blast@seed=3"]}, "unknown setting 'seed'"),
        ({"methods": ["blast@updates=many"]}, "updates: 'many' is not a count"),
        ({"methods": ["missing.py:score"]}, "cannot run missing.py"),
        ({"methods": ["mine.py"]}, "should also name its function"),
        ({"methods": ["fine-tune"]}, "give a stream file"),
        ({"methods": ["unpruned"]}, "needs 2,000 rows.*--archive"),
        ({"methods": ["actors"]}, "--archive"),
        ({"methods": ["dt"]}, "needs windows"),
        ({"keep": [5000]}, "needs 2,000 rows"),
        ({"online_seeds": [1]}, "need a stream file"),
        ({"seeds": range(10_001)}, "limited to 10,000"),
        ({"seed": 3}, "unknown setting 'seed'"),
        ({"env_factory": None}, "--env-factory"),
    ],
)
def test_what_cannot_run_is_refused_before_anything_does(
    trained_folder, tmp_path, changes, message
):
    with pytest.raises(BlastError, match=message):
        compare(trained_folder, tmp_path / "c", **{"env_factory": make_slider} | changes)
    assert not (tmp_path / "c").exists()


def test_other_files_are_not_overwritten_and_lists_are_not_guessed(trained_folder, tmp_path):
    (tmp_path / "results.json").write_text("mine")
    for flags, message in [
        ([], "something other than a comparison"),
        (["--keep", "1,000"], "reads two ways"),
        (["--seeds", "4-0"], "should look like 0-4"),
    ]:
        assert message in cli("compare", trained_folder, "--out", tmp_path, *flags, status=2).stderr
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]


def test_an_archive_cannot_have_other_code_imported(tmp_path):
    agent = SAC("MlpPolicy", make_slider(), policy_kwargs={"net_arch": [8]}, seed=0)
    with Memory(tmp_path / "run") as memory:
        options = {"task_params": {}, "reference": 50, "archive": True, **TINY}
        memory.add(expert_data(steps=100), name="a", agent=agent, env=make_slider, **options)
    with RunFolder(memory.path).write() as catalog:
        text = re.sub(r"stable_baselines3[\w.]*", "this", json.dumps(catalog.get("archive")))
        catalog.set("archive", json.loads(text))
    moved = shutil.move(memory.path, tmp_path / "moved")
    with pytest.raises(BlastError, match=r"this\.SACPolicy, which is not allowed"):
        compare(moved, tmp_path / "c", ["actors"], seeds=[0], env_factory=make_slider)


def test_the_cache_follows_the_factory_and_what_a_heuristic_imports(tmp_path):
    def factory_with(gain):
        return lambda params: make_slider({"gain": gain})

    assert function_digest(factory_with(1)) == function_digest(factory_with(1))
    assert function_digest(factory_with(1)) != function_digest(factory_with(2))
    (tmp_path / "helpers").mkdir()
    (tmp_path / "mine.py").write_text("import numpy\ndef score():\n    from helpers import first\n")
    (tmp_path / "helpers/first.py").write_text("from .second import WEIGHT\n")
    digests = set()
    for weight in (1, 2, 1):
        (tmp_path / "helpers/second.py").write_text(f"WEIGHT = {weight}\n")
        digests |= {*parse_method(f"{tmp_path}/mine.py:score").sources.values()}
    assert len(digests) == 2


def test_another_factory_plays_again(memory, tmp_path):
    def left(factory):
        options = {"seeds": [0], "final_only": True, "env_factory": factory, **TINY}
        phases = compare(memory.path, tmp_path / "out", ["uniform"], dry_run=True, **options)
        compare(memory.path, tmp_path / "out", ["uniform"], **options)
        return phases["phases"][-1]["left"]

    assert [left(make_slider), left(make_slider), left(lambda params: make_slider())] == [1, 0, 1]


def test_a_tuned_method_is_judged_on_the_rows_that_its_search_tested(memory, tmp_path, monkeypatch):
    log, play_memory = tmp_path / "rewards", runner.play_memory  # jobs are given copies of lists

    def watched(stages, weights, blending):
        task = stages[-1].tasks[0]
        with log.open("a") as file:
            print(task.pool.rewards[task.selected(weights)].tolist(), file=file)
        return play_memory(stages, weights, blending)

    monkeypatch.setattr(runner, "play_memory", watched)
    options = {"seeds": [0, 1], "keep": [20], "final_only": True, "env_factory": make_slider}
    results = compare(memory.path, tmp_path / "c", ["blast"], trials=2, **options, **TINY)
    tested = Memory(tmp_path / "c" / results["seeds"][0]["tuning_folder"]).transitions("ahead")
    compare(memory.path, tmp_path / "c", ["untuned"], **options, **TINY)
    rewards = log.read_text().splitlines()
    assert rewards[:2] == [str(tested.rewards.tolist())] * 2
    assert rewards[2] != rewards[3]
