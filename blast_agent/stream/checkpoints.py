"""A stream's checkpoint: the learner, its local buffer and its generators, in mid-visit."""

import io
import json
import signal
import time
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from blast_agent.callbacks.blast import BlastCallback
from blast_agent.callbacks.recording import StreamVisit
from blast_agent.callbacks.signals import StopSignals
from blast_agent.core.local_policy import Snapshot
from blast_agent.data.spaces import Spaces, laid_out
from blast_agent.data.transitions import Array, each, flat_columns, nested_columns
from blast_agent.errors import StorageError
from blast_agent.runtime.scheduler import Scheduler
from blast_agent.sb3.agents import AgentSnapshot
from blast_agent.sb3.learners import learned_state, set_learned_state
from blast_agent.store.catalog import Catalog
from blast_agent.store.migrations import upgraded_learner
from blast_agent.store.records import Checkpoint

_COUNTERS = ("num_timesteps", "_n_updates", "_episode_num", "_n_calls", "inherited")


def read_checkpoint(catalog: Catalog, checkpoint: Checkpoint) -> dict[str, Any]:
    saved = catalog.load_checkpoint(checkpoint)
    # `weights_only` allows tensors and plain values, and no code.
    state = torch.load(io.BytesIO(saved.pop("state")), map_location="cpu", weights_only=True)
    return saved | dict(state) | {"learned": upgraded_learner(state["learned"])}


def _generators(model: Any) -> list[Any]:
    sources = [model.action_space, *(env.unwrapped for env in model.env.envs)]
    return [source.np_random.bit_generator for source in sources]


def _learner_bytes(model: Any, steps: int) -> Array:
    counters = {name: vars(model)[name] for name in _COUNTERS if name in vars(model)}
    generators = [np.random.get_state(legacy=False), *(g.state for g in _generators(model))]
    state = {
        "learned": learned_state(model),
        # Steps that detection still holds back are not in the recorder, and are taken again.
        "counters": counters | {"num_timesteps": steps},
        "generators": json.dumps(generators, default=np.ndarray.tolist),
        "torch_generator": torch.get_rng_state(),
    }
    if model.device.type == "cuda":
        state["cuda_generator"] = torch.cuda.get_rng_state(model.device)
    file = io.BytesIO()
    torch.save(state, file)
    return np.frombuffer(file.getvalue(), np.uint8)


def _refill_replay_buffer(model: Any, rings: dict[str, Array], steps: int) -> None:
    """The recorder's rings are the replay buffer's, but for the units of actions."""
    buffer, columns, spaces = model.replay_buffer, nested_columns(rings), Spaces.of(model)
    if isinstance(buffer, HerReplayBuffer) or buffer.optimize_memory_usage:  # laid out otherwise
        model.learning_starts += steps
        return
    columns["dones"] = columns["terminals"] | columns["timeouts"]
    if not spaces.discrete:
        columns["actions"] = spaces.encode_actions(columns["actions"])
    filled = len(columns["dones"])

    def copy(target: Array, source: Array) -> None:
        target[:filled] = laid_out(source, target.shape[2:]).reshape(filled, *target.shape[1:])

    for name in ("observations", "next_observations", "actions", "rewards", "dones", "timeouts"):
        each(copy, getattr(buffer, name), columns[name])
    laps, buffer.pos = divmod(steps // model.n_envs, buffer.buffer_size)
    buffer.full = laps > 0


def restore(model: Any, visit: StreamVisit, saved: dict[str, Any]) -> StreamVisit:
    """Put a checkpoint back into a new `model`, and return `visit` with what it had recorded."""
    set_learned_state(model, saved["learned"])
    vars(model).update(saved["counters"])
    model.env.unwrapped._reset_seeds()  # or the first reset would seed the generators again
    numpy_state, *states = json.loads(saved["generators"])
    np.random.set_state(numpy_state)
    torch.set_rng_state(saved["torch_generator"])
    if model.device.type == "cuda" and "cuda_generator" in saved:
        torch.cuda.set_rng_state(saved["cuda_generator"], model.device)
    for generator, state in zip(_generators(model), states, strict=True):
        generator.state = state
    if isinstance(model, OffPolicyAlgorithm):
        _refill_replay_buffer(model, saved["rings"], model.num_timesteps)

    live = AgentSnapshot.of(model)
    snapshots: list[Snapshot] = []
    while (name := f"snapshot{len(snapshots)}") in saved:
        score = float(saved[f"{name}_score"][0])
        step, agent = int(saved[f"{name}_step"][0]), replace(live, weights=saved[name])
        snapshots.append(Snapshot(step, agent, None if np.isnan(score) else score))
    return replace(visit, steps=model.num_timesteps, rings=saved["rings"], snapshots=snapshots)


class CheckpointCallback(BaseCallback):
    """Checkpoints every `seconds`, at the boundary, and on Ctrl-C or SIGTERM, which end the run.

    It goes before `blast` in the list of callbacks, so that the learner is on disk before its
    visit counts as finished.
    """

    def __init__(self, blast: BlastCallback, scheduler: Scheduler, number: int, seconds: float):
        super().__init__()
        self._blast = blast
        self._scheduler = scheduler
        self._number = number
        self._seconds = seconds
        self._due = time.monotonic() + seconds
        self.signals = StopSignals([signal.SIGINT, signal.SIGTERM], scheduler.interrupt)

    def _write(self, wait_for_readers: bool) -> None:
        assert self._blast.recording is not None
        opened, scheduler = self._blast.recording.stream_visit, self._scheduler
        arrays = {
            "state": _learner_bytes(self.model, opened.steps),
            "rings": opened.recorder.rings(),
        }
        for number, snapshot in enumerate(scheduler.snapshots(opened.visit)):
            assert isinstance(snapshot.agent, AgentSnapshot)
            arrays[f"snapshot{number}"] = snapshot.agent.weights
            arrays[f"snapshot{number}_step"] = np.array([snapshot.step])
            arrays[f"snapshot{number}_score"] = np.array([snapshot.score], float)  # None is NaN
        try:
            scheduler.backlog.write()  # the last checkpoint is the only copy of an unsaved visit
            file = scheduler.folder.arrays.save(flat_columns(arrays))
            record = Checkpoint(visit=self._number, steps=opened.steps, file=file)
            commit = (
                scheduler.writer.commit if wait_for_readers else scheduler.writer.commit_if_free
            )
            commit(lambda catalog: catalog.set("checkpoint", record))
        except StorageError as error:  # training goes on, and the next checkpoint may fare better
            scheduler.report(opened.visit.task.name, "a checkpoint was not written", error)
        self._due = time.monotonic() + self._seconds

    def _on_step(self) -> bool:
        return True

    def _on_rollout_start(self) -> None:
        """Here every step so far has been stored and trained on."""
        if self.signals.received:
            self.signals.take_time()
            self._write(wait_for_readers=False)
            self.signals.exit()
        if time.monotonic() >= self._due:
            self._write(wait_for_readers=True)

    def _on_training_end(self) -> None:
        assert self._blast.recording is not None
        self._blast.recording.flush()
        self._write(wait_for_readers=True)
