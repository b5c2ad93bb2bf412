"""A learner's stay on one task, from its first step to the boundary."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import partial

from blast_agent.core.consolidation import Experience
from blast_agent.data.transitions import Transitions
from blast_agent.pipeline.boundaries import absorb_or_salvage, improve, play_agent, record_live
from blast_agent.pipeline.owner import Owner
from blast_agent.sb3.recorder import Recorder
from blast_agent.seeds import derive
from blast_agent.selection.agent import AgentSource
from blast_agent.store.records import Returns, Task

CURVE_EPISODES = 5
_FINALISTS = 3

# Says which of the known tasks, given as (name, pool), this one is.
Recognise = Callable[[Iterable[tuple[str, Transitions]]], str | None]


@dataclass
class Visit:
    """Its methods only queue work, so the learner never waits."""

    owner: Owner
    experience: Experience  # without rows or agent until the boundary
    recorder: Recorder
    steps: int = 0
    saved_steps: int = 0
    stopping: bool = False  # no time is left for curves
    finalists: list[tuple[float, AgentSource]] = field(default_factory=list)  # the best first
    recognise: Recognise | None = None  # set while the task has only a provisional name

    @property
    def name(self) -> str:
        return self.experience.task.name

    def _play(
        self, agent: AgentSource, everywhere: bool, purpose: str, episodes: int
    ) -> dict[str, Returns]:
        known = self.owner.environments
        with self.owner.folder.read() as catalog:
            environments = known.of([*catalog.tasks * everywhere, self.experience.task])
        if not environments:
            return {}
        seed, spaces = derive(self.experience.settings.seed, purpose), self.experience.spaces
        return self.owner.recorder.run(play_agent, agent, spaces, environments, episodes, seed)

    def _audition(self, agent: AgentSource, everywhere: bool) -> dict[str, Returns]:
        """SAC's last policy is often not its best, so every measured one is a candidate."""
        returns = self._play(agent, everywhere, "curve", CURVE_EPISODES)
        if self.name in returns:
            entries = [(returns[self.name].mean, agent), *self.finalists]
            self.finalists = sorted(entries, key=lambda entry: -entry[0])[:_FINALISTS]
        return returns

    def _hold_finals(self, latest: AgentSource) -> None:
        """A curve's few episodes flatter an erratic policy, so the best play many more."""
        self._audition(latest, everywhere=False)
        if self.stopping or len(self.finalists) == 1:
            return
        episodes = self.experience.settings.training.episodes
        entries = [
            (self._play(agent, False, "finals", episodes)[self.name].mean, agent)
            for _, agent in self.finalists
        ]
        self.finalists = [max(entries, key=lambda entry: entry[0])]

    def measure(self, agent: AgentSource) -> None:
        owner, step = self.owner, self.owner.clock

        def job() -> None:
            if not self.stopping and (returns := self._audition(agent, everywhere=True)):
                record_live(owner, step, self.name, returns)

        owner.recording.submit("measuring the learner", job)

    def _identify(self) -> None:
        """Take the name and environment of a known task, if this is one."""
        recognise, self.recognise, owner = self.recognise, None, self.owner
        if recognise is None:
            return
        with owner.folder.read() as catalog:
            tasks = {task.name: task for task in catalog.tasks}

        def pool(name: str) -> tuple[str, Transitions]:
            with owner.folder.read() as catalog:
                return name, catalog.pool(tasks[name])

        if (name := recognise(map(pool, tasks))) is None:
            return
        provisional, own_env = self.name, owner.environments.pop(self.name, None)
        make_env = owner.environments.get(name) or own_env
        if make_env:
            owner.environments[name] = make_env
        self.experience = replace(self.experience, task=Task(name=name), make_env=make_env)
        with owner.folder.write() as catalog:
            catalog.rename_in_measurements(provisional, name)

    def save(self, agent: AgentSource) -> None:
        """Consolidate the steps since the last save, as a revision of the task."""
        owner, step, steps = self.owner, self.owner.clock, self.steps - self.saved_steps
        if not steps:
            return
        recorder, self.recorder = self.recorder, self.recorder.successor()
        self.saved_steps = self.steps
        owner.boundaries += 1
        choose = self.experience.settings.local_policy == "best"

        def audition() -> None:
            if choose and self.finalists:
                self._hold_finals(agent)

        def consolidate() -> None:
            job = replace(
                self.experience,
                rows=recorder.transitions(),
                agent=self.finalists[0][1] if choose and self.finalists else agent,
                rollout_steps=min(self.experience.rollout_steps, steps),
            )
            if recorder.not_finite:
                owner.say_once(
                    f"left out {recorder.not_finite} rows of {self.name!r}: NaN or infinite"
                )
            owner.unsaved.append(partial(absorb_or_salvage, owner, job, step))
            owner.save_in_order()

        owner.recording.submit("measuring the learner", audition)
        owner.recording.submit("recognising the task", self._identify)
        owner.recording.submit(f"consolidating {self.name!r}", consolidate)

    def end(self, agent: AgentSource) -> None:
        self.save(agent)
        owner, step, settings = self.owner, self.owner.clock, self.experience.settings

        def measure() -> None:
            if returns := self._play(agent, True, "report", settings.training.episodes):
                record_live(owner, step, self.name, returns)

        owner.recording.submit("retraining", partial(improve, owner, settings, owner.boundaries))
        owner.recording.submit("measuring the learner", measure)
