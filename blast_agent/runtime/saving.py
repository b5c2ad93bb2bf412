"""A visit's steps and snapshots as an entry of the inbox, and back."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np

from blast_agent.core.curves import Visit
from blast_agent.core.local_policy import Snapshot, best_without_playing
from blast_agent.data.spaces import Spaces
from blast_agent.data.transitions import Array, Transitions
from blast_agent.envs.snapshot import EnvSnapshot
from blast_agent.errors import BlastError
from blast_agent.sb3.agents import AgentSnapshot
from blast_agent.sb3.stored_agents import restored, stored
from blast_agent.seeds import global_seed
from blast_agent.selection.agent import AgentSource
from blast_agent.selection.methods import Methods
from blast_agent.store.inbox import EntryArrays
from blast_agent.store.records import Boundary, InboxEntry, StoredSnapshot, StreamPosition


@dataclass(frozen=True)
class Recorded:
    """The steps of a visit since it began or was last saved."""

    visit: Visit
    rows: Transitions
    last: Snapshot  # the learner at the last of these steps
    methods: Methods
    ends_visit: bool
    rollout_steps: int = 0
    dynamics: Mapping[str, Array] = field(default_factory=dict)  # the detector's model, if any
    change: Boundary | None = None
    stream: StreamPosition | None = None


@dataclass(frozen=True)
class Attachment:
    """What an entry needs of the user's code, which only the process that saved it has."""

    methods: Methods
    env: EnvSnapshot | None = None
    snapshots: Sequence[Snapshot] = ()  # of a policy whose classes cannot be stored


def snapshots_of(entry: InboxEntry, content: EntryArrays) -> list[Snapshot]:
    return [
        Snapshot(saved.step, restored(saved.description, dict(arrays), entry.spaces), saved.score)
        for saved, arrays in zip(entry.snapshots, content.snapshots, strict=True)
    ]


def _with_local_actions(rows: Transitions, source: AgentSource, spaces: Spaces) -> Transitions:
    """Opening a folder imports nothing, so a custom policy is kept as its actions."""
    with global_seed(0):  # building a network draws from the learner's generator
        actions = source(spaces, "cpu").act_on(rows)
    return replace(rows, local_actions=actions) if np.isfinite(actions).all() else rows


def prepare_entry(
    recorded: Recorded, snapshots: Sequence[Snapshot], owner: str, saved_at: int
) -> tuple[InboxEntry, EntryArrays, Attachment]:
    """`snapshots` are those of the learner that may become the local policy, oldest first."""
    visit, rows = recorded.visit, recorded.rows
    attachment, described, weights = Attachment(recorded.methods, visit.env), [], []
    try:
        for snapshot in snapshots:
            assert isinstance(snapshot.agent, AgentSnapshot)
            description, arrays = stored(snapshot.agent)
            described.append(
                StoredSnapshot(step=snapshot.step, score=snapshot.score, description=description)
            )
            weights.append(arrays)
    except BlastError:
        attachment = replace(attachment, snapshots=snapshots)
        with suppress(Exception):  # the rows are saved regardless, and consolidation reports it
            rows = _with_local_actions(rows, best_without_playing(snapshots).agent, visit.spaces)
    entry = InboxEntry(
        task=visit.task,
        spaces=visit.spaces,
        settings=visit.settings,
        visit=visit.id,
        owner=owner,
        saved_at=saved_at,
        step=recorded.last.step,
        rows=len(rows),
        ends_visit=recorded.ends_visit,
        rollout_steps=recorded.rollout_steps,
        snapshots=tuple(described),
        detected=bool(recorded.dynamics),
        change=recorded.change,
        stream=recorded.stream,
    )
    return entry, EntryArrays(rows, weights, recorded.dynamics), attachment
