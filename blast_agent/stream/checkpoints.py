"""The stream's checkpoint: the learner, its local buffer and its generators, in mid-task."""

import io
import json
import signal
import time
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from blast_agent.callbacks.blast import BlastCallback
from blast_agent.callbacks.delay import Step
from blast_agent.callbacks.signals import StopSignals
from blast_agent.data.spaces import laid_out
from blast_agent.data.transitions import Array, each, flat_columns, nested_columns
from blast_agent.errors import StorageError
from blast_agent.pipeline.visit import Visit
from blast_agent.sb3.agents import AgentSnapshot
from blast_agent.store.catalog import Catalog
from blast_agent.store.records import Checkpoint
from blast_agent.stream.learners import learned_state, set_learned_state

_COUNTERS = ("num_timesteps", "_n_updates", "_episode_num", "_n_calls", "inherited")
_PLACES = ("best", "second", "third")  # among the visit's finalists


def _packed(state: Any) -> Array:
    file = io.BytesIO()
    torch.save(state, file)
    return np.frombuffer(file.getvalue(), np.uint8)


def read_checkpoint(catalog: Catalog, checkpoint: Checkpoint) -> dict[str, Any]:
    saved = nested_columns(catalog.load(checkpoint.file, "the checkpoint"))
    # `weights_only` admits tensors and plain values, and no code.
    state = torch.load(io.BytesIO(saved.pop("state")), map_location="cpu", weights_only=True)
    return saved | dict(state)


def _generators(model: Any) -> list[Any]:
    sources = [model.action_space, *(env.unwrapped for env in model.env.envs)]
    return [source.np_random.bit_generator for source in sources]


def _refill(model: Any, visit: Visit) -> None:
    """The recorder's rings are the replay buffer's, but for the units of actions."""
    buffer, columns = model.replay_buffer, nested_columns(visit.recorder.rings())
    columns["dones"] = columns["terminals"] | columns["timeouts"]
    if not visit.experience.spaces.discrete:
        columns["actions"] = visit.experience.spaces.encode_actions(columns["actions"])
    filled = len(columns["dones"])

    def copy(target: Array, source: Array) -> None:
        target[:filled] = laid_out(source, target.shape[2:]).reshape(filled, *target.shape[1:])

    for name in ("observations", "next_observations", "actions", "rewards", "dones", "timeouts"):
        each(copy, getattr(buffer, name), columns[name])
    laps, buffer.pos = divmod(visit.recorder.count, buffer.buffer_size)
    buffer.full = laps > 0


class CheckpointingCallback(BlastCallback):
    """Checkpoints every `seconds`, at the boundary, and on Ctrl-C or SIGTERM, which end the run.

    A detected change ends `learn()`, and leaves the steps since it in `held` for the next visit.
    """

    def __init__(
        self,
        *args: Any,
        number: int,
        seconds: float,
        saved: dict[str, Any] | None,
        held: Sequence[Step] = (),
        **kwargs: Any,
    ):
        super().__init__(*args, **kwargs)
        self._number, self._seconds, self._saved = number, seconds, saved
        self._signals = StopSignals([signal.SIGINT, signal.SIGTERM])
        self._refusal: StorageError | None = None
        self.held, self._over = list(held), False
        self._cut = False

    def prepare(self, model: Any) -> None:
        """Put the saved learner back, before `learn()` resets its environments."""
        if self._saved is None:
            return
        set_learned_state(model, self._saved["learned"])
        vars(model).update(self._saved["counters"])
        model.env.unwrapped._reset_seeds()
        numpy_state, *states = json.loads(self._saved["generators"])
        np.random.set_state(numpy_state)
        torch.set_rng_state(self._saved["torch_generator"])
        for generator, state in zip(_generators(model), states, strict=True):
            generator.state = state

    def _on_training_start(self) -> None:
        super()._on_training_start()
        visit = self._visit = self._visits[None] = self._open(None)
        self._due = time.monotonic() + self._seconds
        if saved := self._saved:
            visit.steps = self.model.num_timesteps
            visit.recorder.restore(saved["rings"], visit.steps // self.training_env.num_envs)
            live = AgentSnapshot.of(self.model)
            visit.finalists = [
                (float(saved[f"{place}_return"][0]), replace(live, weights=saved[place]))
                for place in _PLACES
                if place in saved
            ]
            _refill(self.model, visit)
            self._owner.clock += visit.steps
            if self._watch and visit.steps:
                self._watch.detector.catch_up(visit.recorder.transitions().columns())
        held, self.held = self.held, []
        for number, step in enumerate(held):
            self._take(step if number else step | {"resets": False})
        self._cut = bool(held)

    def _name_first_task(self) -> None:
        """The runner has named the task."""

    def _take(self, step: Step) -> None:
        # A new learner has new environments, so its first step does not follow the held ones.
        super()._take(step | {"resets": True} if self._cut else step)
        self._cut = False

    def _changed(self) -> None:
        assert self._watch is not None
        self.held, self._over = self._watch.hand_over(), True

    def _on_step(self) -> bool:
        return super()._on_step() and not self._over

    def _checkpoint(self) -> None:
        model, visit, owner, steps = self.model, self._visit, self._owner, self._visit.steps
        generators = [np.random.get_state(legacy=False), *(g.state for g in _generators(model))]
        state = {
            "learned": learned_state(model),
            # Steps that detection still holds back are not in the recorder, and are taken again.
            "counters": {name: vars(model)[name] for name in _COUNTERS if name in vars(model)}
            | {"num_timesteps": steps},
            "generators": json.dumps(generators, default=np.ndarray.tolist),
            "torch_generator": torch.get_rng_state(),
        }
        arrays = {"state": _packed(state), "rings": deepcopy(visit.recorder.rings())}

        def write() -> None:
            for place, (mean, agent) in zip(_PLACES, visit.finalists, strict=False):
                assert isinstance(agent, AgentSnapshot)
                arrays.update({place: agent.weights, f"{place}_return": np.array([mean])})
            try:
                owner.save_in_order()  # the last checkpoint is the only copy of any unsaved task
                with owner.folder.write() as catalog:
                    file = catalog.save(flat_columns(arrays))
                    catalog.set(
                        "checkpoint", Checkpoint(visit=self._number, steps=steps, file=file)
                    )
                owner.folder.sweep()
            except StorageError as error:
                self._refusal = error

        # In the recording lane, so that it lands after the measurements and tasks before it.
        owner.recording.submit("checkpointing", write)
        self._due = time.monotonic() + self._seconds

    def _on_rollout_start(self) -> None:
        """Here every step so far has been stored and trained on."""
        if self._refusal:
            raise self._refusal
        if self._signals.received:
            self._visit.stopping = True
            self._checkpoint()
            self._owner.close()
            raise self._refusal or SystemExit(128 + self._signals.received)
        if time.monotonic() >= self._due:
            self._checkpoint()

    def _stop(self, signal_number: int) -> None:
        if self._reader is None:  # otherwise at the start of the next rollout
            raise SystemExit(128 + signal_number)

    def _finish(self) -> None:
        """A visit that was cut off is not consolidated: its checkpoint will resume it."""
        self._visits.clear()
        self._watch = None
        super()._finish()

    def _on_training_end(self) -> None:
        self._flush()
        self._checkpoint()
        self._end_visits()
        super()._on_training_end()
