"""What the scripts for the paper's figures share."""

import argparse
from pathlib import Path

import torch

from blast_agent import Memory
from blast_agent.comparison.runner import archived_agent
from blast_agent.reporting.drawing import drawn
from blast_agent.sb3.rollouts import roll_out
from blast_agent.seeds import global_seed
from blast_agent.store.folder import RunFolder
from blast_agent.store.records import Archived
from blast_agent.stream.definition import Stream, read_stream
from blast_agent.stream.runner import run_stream

ENVS = Path(__file__).parents[2] / "envs"
HEURISTICS = "fatality+quantization+coverage"


def arguments(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--full", action="store_true", help="at the paper's scale")
    parser.add_argument("--out", type=Path, default=Path("runs/paper"))
    parser.add_argument("--folder", type=Path, help="a finished run, to save learning one")
    options = parser.parse_args()
    options.out /= "full" if options.full else "small"
    options.out.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    return options


def learned(options, name, file, change=lambda stream: stream):
    """The folder of a stream's run, which is made or finished if need be."""
    if options.folder:
        return RunFolder(options.folder)
    sac = {"learner": {"algorithm": "fast-sac", "gamma": 0.995}}  # unless the file has its own
    stream = sac | read_stream(ENVS / file) | {"memory": {"retrain": "never", "archive": True}}
    run_stream(Stream.parse(change(stream)), options.out / name, resume=True)
    return RunFolder(options.out / name)


def medium(options):
    """Steps sampled from Earth's and the Moon's agents, added as datasets. Also their number."""
    memory, rows = Memory(options.out / "medium"), 100_000 if options.full else 30_000
    with learned(options, "hopper", "hopper.toml").read() as catalog, memory:
        known = [task.name for task in memory.tasks] if RunFolder(memory.path).exists() else []
        for task, entry in zip(catalog.tasks, catalog.events(Archived), strict=True):
            if task.name not in known:
                agent = archived_agent(catalog, entry)(catalog.spaces, "cpu")
                with global_seed(0):
                    data = roll_out(agent, task.env.make, rows, 0).in_memory().columns()
                memory.add(data, name=task.name, env=task.env, archive=True)
    return memory.path, rows


def plain_cql(options):
    """The paper's learner, choosing among all rows."""
    small = "plain-cql@context=none@updates=2000"
    return ("paper@episodes=100" if options.full else small) + "@pool=100"


def save(options, name, draw, *data):
    for kind in ("pdf", "png"):
        (options.out / f"{name}.{kind}").write_bytes(drawn(kind, draw, *data))
    print(options.out / f"{name}.pdf")
