"""Snapshots of live learners: those that wait to be played, and each open visit's best."""

from collections import deque
from collections.abc import Sequence, Set
from dataclasses import replace

from blast_agent.core.curves import CurvePoint, Visit
from blast_agent.core.local_policy import Snapshot, still_needed


class CurveQueue:
    def __init__(self) -> None:
        self.points: deque[CurvePoint] = deque()  # oldest first
        self._snapshots: dict[str, list[Snapshot]] = {}  # by visit
        self._tasks: dict[str, str] = {}  # likewise
        self._left_soon: set[str] = set()  # the tasks of the short visits since the last long one
        self._taking_turns: set[str] = set()  # those of them that the learner has come back to

    @property
    def open_visits(self) -> Set[str]:
        return self._snapshots.keys()

    @property
    def open_tasks(self) -> Set[str]:
        return set(self._tasks.values())

    @property
    def unfinished_tasks(self) -> Set[str]:
        """The open tasks, and those that take short turns, as when each episode draws its task."""
        return self.open_tasks | self._taking_turns

    def open(self, visit: Visit, snapshots: Sequence[Snapshot]) -> None:
        name = visit.task.name
        self._snapshots[visit.id], self._tasks[visit.id] = list(snapshots), name
        self._taking_turns |= self._left_soon & {name}
        last = self.points[-1] if self.points else None
        if last and last.unless_it_goes_on and last.visit.task.name in self.unfinished_tasks:
            self.points.pop()

    def close(self, visit: str, is_short: bool) -> None:
        self._snapshots.pop(visit, None)
        name = self._tasks.pop(visit, None)
        if name and is_short:
            self._left_soon.add(name)
        else:
            self.end_turns()

    def end_turns(self) -> None:
        self._left_soon.clear()
        self._taking_turns.clear()

    def snapshots(self, visit: str) -> list[Snapshot]:
        """Those that may yet become the visit's local policy, oldest first."""
        return list(self._snapshots[visit])

    def add(self, point: CurvePoint) -> None:
        self.points.append(point)
        if not point.at_boundary and point.visit.settings.local_policy == "best":
            self._snapshots[point.visit.id].append(point.snapshot)

    def forget_unscored(self, visit: str) -> None:
        """They have gone into the inbox, whose consolidation will try them."""
        self._snapshots[visit] = [s for s in self._snapshots[visit] if s.score is not None]

    def is_last_boundary(self, point: CurvePoint) -> bool:
        boundaries = [waiting for waiting in self.points if waiting.at_boundary]
        return bool(boundaries) and boundaries[-1] is point

    def finish(self, point: CurvePoint, score: float | None, playable: bool = True) -> None:
        """`score` is the return on the visit's own task, or None if it could not be measured."""
        if point in self.points:
            self.points.remove(point)
        visit = point.visit
        if visit.id not in self._snapshots or visit.settings.local_policy != "best":
            return
        others = [s for s in self._snapshots[visit.id] if s.step != point.snapshot.step]
        if not playable:  # the scores so far would favour the early part of the visit
            others = [s for s in others if s.score is None]
        if score is not None:
            others.append(replace(point.snapshot, score=score))
        self._snapshots[visit.id] = still_needed(others)
