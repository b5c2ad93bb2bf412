import json
import shlex
import subprocess

import numpy as np
import pytest
from support import DEADLINE, QUICK, ROOT, TINY, cli, cli_json, expert_data, logged, python, steered

from blast_agent import Memory
from blast_agent.settings import Settings
from blast_agent.stream.definition import Stream

PENDULUM = """
env = "Pendulum-v1"
wait = 0
[learner]
net_arch = [64, 64]
learning_rate = 2e-3
gamma = 0.98
batch_size = 128
learning_starts = 300
[memory]
cloning_updates = 2000
updates = 100
trials = 1
prune = 0.8
[[tasks]]
gravity = "earth"
steps = 7000
[[tasks]]
gravity = "moon"
steps = 4000
"""
SHORT = """
steps = 300
[learner]
net_arch = [16]
learning_starts = 200
start = "carry"
n_envs = 2
[memory]
cloning_updates = 20
updates = 5
episodes = 2
trials = 0
[[tasks]]
gravity = "earth"
"""


def written(tmp_path, text):
    (tmp_path / "stream.toml").write_text(text)
    return tmp_path / "stream.toml"


@pytest.mark.workers
@pytest.mark.slow
def test_the_live_learner_forgets_and_the_memory_policy_does_not(tmp_path):
    printed = cli("run", written(tmp_path, PENDULUM), "--out", "my run", cwd=tmp_path).stdout
    out = tmp_path / "my run"
    status = cli_json("status", out)
    live, memory = (status[key]["returns"] for key in ("live_learner", "memory_policy"))
    assert live["moon"]["normalised"] > 0.9
    assert live["earth"]["normalised"] < 0.5
    assert min(memory["earth"]["normalised"], memory["moon"]["normalised"]) > 0.85
    assert status["live_learner"]["chi_j"] < -0.4
    assert [(t["rows_seen"], t["rows_kept"]) for t in status["tasks"]] == [
        (7000, 1400),
        (4000, 800),
    ]

    runs = {run.name: logged(run) for run in (out / "tensorboard").iterdir()}
    for run in ("live_learner", "memory_policy"):
        for tag in ("retention/earth", "retention/moon", "forgetting/chi_T", "forgetting/chi_j"):
            assert runs[run][tag] == sorted(set(runs[run][tag]))
            assert runs[run][tag][-1] in (11_000, 11_001)
    assert runs["live_learner"]["retention/earth"][0] == 700
    assert runs["consolidation"]["buffer/rows_kept"] == [7000, 11_000]
    assert runs["consolidation"]["scores/moon/fatality"] == [11_000]
    assert runs["learner"]["rollout/ep_rew_mean"][-1] > 10_000

    pasted = next(line for line in printed.splitlines() if " eval " in line)
    shown = subprocess.run(
        shlex.split(pasted),
        cwd=tmp_path,
        capture_output=True,
        text=True,
        check=True,
        timeout=DEADLINE,
    )
    assert "memory policy" in shown.stdout
    cli("eval", out, "--min-retention", 0.8)
    cli("retrain", out, "--force", "--anchor", 0, "--updates", 1, "--episodes", 2)
    assert "retention is" in cli("eval", out, "--min-retention", 0.8, status=1).stderr


def test_the_same_seed_gives_the_same_result_and_resuming_adds_tasks(tmp_path):
    stream = written(tmp_path, SHORT)
    runs = [(tmp_path / "a", 1), (tmp_path / "b", 1), (tmp_path / "c", 2)]
    first, second, other = (
        cli_json("run", stream, "--out", out, "--seed", seed) for out, seed in runs
    )
    assert first == second
    assert first["tasks"][0]["pool"] != other["tasks"][0]["pool"]
    np.testing.assert_equal(*(Memory(out).policy().arrays for out, _ in runs[:2]))

    again = ["run", stream, "--out", tmp_path / "a", "--seed", 1]
    assert "already holds a run" in cli(*again, status=2).stderr
    assert "memory.prune was None" in cli(*again, "--resume", "--prune", 0.5, status=2).stderr
    written(tmp_path, SHORT + "[[tasks]]\ngravity = 'mars'\n[[tasks]]\ngravity = 'earth'\n")
    tasks = cli_json(*again, "--resume")["tasks"]
    assert [(t["name"], t["rows_seen"]) for t in tasks] == [("earth", 600), ("mars", 300)]


def test_discrete_actions_get_dqn(tmp_path):
    status = cli_json(
        "run",
        written(tmp_path, SHORT),
        "--env",
        "CartPole-v1",
        "--gravity",
        "earth,moon",
        "--out",
        tmp_path / "run",
    )
    assert status["memory_policy"]["tasks"] == ["earth", "moon"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run --out x --env Hoper-v5", "Hopper"),
        ("run --out x --prune 1", "prune"),
        ("run --out x --gravity moom", "did you mean 'moon'"),
        ("run --out x --env Acrobot-v1 --gravity moon", "cannot change the gravity"),
        ("run --out x --budget 50kB", "could not retain 2 tasks"),
        ("run --out x --boundaries guess", "boundaries"),
        ("retrain x --weights closeness", "should look like"),
        ("run absent.toml --out x", "absent.toml"),
        ("run stream.toml --out x", "mismatched spaces"),
        ("add x absent.hdf5 --name a", "absent.hdf5"),
        ("add x stream.toml --name a", "not an HDF5"),
        *(
            (f"{name} x", "not a run folder")
            for name in (
                "status",
                "retrain",
                "tune",
                "posterior",
                "eval",
                "export",
                "compact",
                "consolidate",
            )
        ),
    ],
)
def test_bad_input_gets_one_message_and_leaves_nothing(tmp_path, arguments, message):
    written(tmp_path, "[[tasks]]\nenv = 'Hopper-v5'\n[[tasks]]\nenv = 'Pendulum-v1'")
    (line,) = cli(*arguments.split(), cwd=tmp_path, status=2).stderr.splitlines()
    assert message in line
    assert [path.name for path in tmp_path.iterdir()] == ["stream.toml"]


def test_add_retrain_tune_and_export_with_code_from_files(memory, tmp_path):
    np.savez(tmp_path / "data.npz", **expert_data(steps=200))
    (tmp_path / "mine.py").write_text("def late(rows, agent, rng):\n    return rows.steps\n")
    factory = ["--env-factory", ROOT / "tests/support.py:make_slider"]
    tuned = cli_json("tune", memory.path, "--trials", 1, *factory)
    assert len(tuned["trials"]) == 1
    assert tuned["simulator_steps"] == tuned["tuning_steps"] > 0
    drawn = cli_json("posterior", memory.path, "--samples", 3)["samples"]
    assert [sum(weights["shares"].values()) for weights in drawn] == pytest.approx([1] * 3)
    assert "no environment" in cli("tune", memory.path, status=2).stderr
    flags = ["--algo", "bc", "--weights", "coverage=3, closeness=1", "--tilt", 4, "--force"]
    status = cli_json("retrain", memory.path, *flags, *factory)
    assert status["candidate"]["retention"] > 0.7
    assert (status["weights"]["coverage"], status["weights"]["fatality"]) == (0.75, 0)
    name = "[bold]x[/i] :smile:"
    options = ["--heuristics", "coverage,mine.py:late", "--keep", 7, "--updates", 1]
    assert (
        name in cli("add", memory.path, "data.npz", "--name", name, *options, cwd=tmp_path).stdout
    )
    assert memory.tasks[-1].heuristics == ("coverage", "late")
    picky = "import support\nmake = lambda params: support.make_slider({'gain': params['gain']})"
    (tmp_path / "picky.py").write_text(picky)
    flags = ["--env-factory", tmp_path / "picky.py:make", "--min-retention", 0]
    assert "could not be measured" in cli("eval", memory.path, *flags, status=1).stderr
    cli("export", memory.path, "--format", "hdf5")
    assert json.loads((memory.path / "export/manifest.json").read_text()) == {
        "files": {"hdf5": "buffer.hdf5"}
    }


def test_a_task_that_was_never_learned_is_in_the_headline_and_fails_min_retention(memory):
    options = {"task_params": {}, "agent": steered(gain=2.0), "rollout_steps": 100, **QUICK}
    assert memory.add(name="hopeless", **options).learned is False
    memory.retrain(**TINY)
    assert cli("status", memory.path).stdout.startswith("The memory falls short on ")
    assert memory.status()["tasks"][2]["shortfall"]["cause"] == "it was never learned"
    flags = ["--env-factory", ROOT / "tests/support.py:make_slider", "--min-retention", 0]
    assert "'hopeless' was never learned" in cli("eval", memory.path, *flags, status=1).stderr


@pytest.mark.parametrize("command", ["run", "add", "retrain", "tune"])
def test_each_setting_is_a_flag_with_its_own_description(command, monkeypatch):
    monkeypatch.setattr("typer.rich_utils.MAX_WIDTH", 300)
    shown = cli(command, "--help").stdout
    for name in Settings.model_fields if command == "run" else ["episode_seconds", "algo"]:
        field = (Stream if name == "seed" else Settings).model_fields[name]
        (line,) = [line for line in shown.splitlines() if f" --{name.replace('_', '-')} " in line]
        assert field.description in line


def test_tensorboards_own_reader_finds_the_scalars(trained_folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(trained_folder / "tensorboard/consolidation")).Reload()
    assert [(e.step, e.value) for e in events.Scalars("buffer/rows_kept")] == [
        (2000, 400),
        (4000, 800),
    ]


@pytest.mark.parametrize("command", ["--help", "status"])
def test_quick_commands_import_nothing_heavy(trained_folder, command):
    imports = python("-X", "importtime", "-m", "blast_agent", command, trained_folder).stderr
    modules = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
    assert "typer" in modules
    assert not modules & {"torch", "gymnasium", "scipy", "tensorboard", "loky"}


def test_a_later_task_whose_physics_has_no_effect_is_refused_before_training(tmp_path):
    tasks = ["--env", "Swimmer-v5", "--gravity", "earth,moon", "--steps", 100]
    refused = cli("run", *tasks, "--out", tmp_path / "run", status=2)
    assert "gravity has no effect on Swimmer" in refused.stderr
    assert not (tmp_path / "run").exists()
