"""Other ways to keep or beat the local policies, most with the simulator steps of blends."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from itertools import cycle
from typing import Any

import numpy as np

from blast_agent.comparison.jobs import LocalPolicies, Played
from blast_agent.core.baselines import CHOOSING_EPISODES
from blast_agent.core.blends import BlendSearch
from blast_agent.core.evaluation import Environments, Policy, play_tasks, returns_of, steps_in
from blast_agent.core.retention import relative
from blast_agent.core.training import TrainingJob, train
from blast_agent.data.transitions import Array, Observations, Transitions
from blast_agent.errors import BlastError
from blast_agent.policy.belief import belief_bytes
from blast_agent.policy.memory_policy import MemoryPolicy
from blast_agent.sb3.agents import AgentSnapshot
from blast_agent.sb3.learner_config import Learner
from blast_agent.seeds import derive, global_seed
from blast_agent.selection.agent import Agent
from blast_agent.settings import Settings
from blast_agent.store.records import Returns, TaskRecord

_CHECKS = 5  # of a learner along its way, of which the best is kept
_CHECK_EPISODES = 2
_SHARE_AFTER_PRUNING = 0.25  # of a task's steps, in PackNet
_MOST_BLEND_EPISODES = 150  # the process would grow slow beyond them


def episodes_for_blends(settings: Settings) -> int:
    """What blends may play on a task: to search, confirm, choose two policies, and promote one."""
    return settings.trial_count + 4 * CHOOSING_EPISODES + 2 * settings.training.episodes


@dataclass(frozen=True)
class _KeptActors:
    """The local policies themselves, with a memory policy only for its belief."""

    agents: Mapping[str, Agent]
    recogniser: MemoryPolicy
    shares: Mapping[str, float] | None = None  # None goes by the likeliest task

    def for_blend(self, shares: Mapping[str, float]) -> _KeptActors:
        return replace(self, shares=shares)

    def neighbours(self, task: str) -> list[str]:
        return self.recogniser.neighbours(task)

    def predict(self, observation: Observations, state: Any) -> tuple[Array, Any]:
        spaces = self.recogniser.spaces
        shares: Mapping[str, Any] | None = self.shares
        if shares is None:
            if state is None:
                self.recogniser.reset()
            state = self.recogniser.predict(observation, state)[1]
            believed = self.recogniser.believed(state)
            likeliest = np.argmax([*believed.values()], axis=0)[:, None]
            shares = {task: likeliest == number for number, task in enumerate(believed)}
        encoded: Any = sum(
            share * spaces.encode_actions(self.agents[task].act(observation))
            for task, share in shares.items()
            if np.any(share)
        )
        if self.shares is None:  # the belief must go by the action that was taken
            start = spaces.feature_size
            state[0][:, start : start + spaces.action_size] = encoded
        return spaces.decode_actions(encoded, np), state


@dataclass(frozen=True)
class Rivals:
    """All that they need of one run. Each is measured after the last task only."""

    job: TrainingJob
    local: LocalPolicies
    settings: Settings
    learner: Learner | None  # the stream's
    buffers: Mapping[str, Transitions]  # each task's last local buffer
    online_steps: int

    def play(self, rival: str) -> Played:
        plays: dict[str, Callable[[], Played]] = {
            "recognised-actors": self._recognised_actors,
            "blended-actors": self._blended_actors,
            "trained-on": self._trained_on,
            "joint": self._joint,
            "packnet": self._packnet,
        }
        if not all(task.needs_only_observations for task in self.job.tasks):
            raise BlastError(f"method {rival} takes no maskable or recurrent learner")
        start = time.monotonic()
        with global_seed(self.job.seed):
            return plays[rival]().updated(seconds=time.monotonic() - start)

    def _budget(self, task: TaskRecord) -> int:
        return episodes_for_blends(self.settings) * _episode_steps(task)

    @property
    def _playable(self) -> list[TaskRecord]:
        return [task for task in self.job.records if task.name in self.job.environments]

    def _played(self, policies: Mapping[str, Policy], steps: int, size: int) -> Played:
        returns, seed = {}, derive(self.job.seed, "report")
        for task, policy in policies.items():
            env = self.job.environments[task]
            returns[task] = returns_of(policy, env, self.job.recipe.episodes, derive(seed, task))
        return Played(stages={self.job.records[-1].name: returns}, steps=steps, policy_bytes=size)

    def _kept_actors(self) -> _KeptActors:
        recipe = self.job.recipe.updated(algo="bc", context="belief", restarts=0)
        recogniser = train(replace(self.job, recipe=recipe, environments={}), None).policy
        agents = {name: agent(self.job.spaces, "cpu") for name, agent in self.local.agents.items()}
        return _KeptActors(agents, recogniser)

    def _recognised_actors(self) -> Played:
        actors = self._kept_actors()
        size = self.local.bytes + belief_bytes(actors.recogniser.arrays)
        return self._played({task.name: actors for task in self._playable}, 0, size)

    def _blended_actors(self) -> Played:
        """It is told its task."""
        actors, policies, steps = self._kept_actors(), {}, 0
        unlearned = [task.name for task in self.job.records if task.learned is False]
        for task in self._playable:
            env = self.job.environments[task.name]
            search = BlendSearch.around(
                actors, task.name, unlearned, derive(self.job.seed, task.name)
            )
            search = search.advanced(actors, env)
            while search.steps < self._budget(task) and search.episodes < _MOST_BLEND_EPISODES:
                search = search.advanced(actors, env)
            policies[task.name] = actors.for_blend(search.shares(search.trials.leader))
            steps += search.steps
        return self._played(policies, steps, self.local.bytes)

    def _best_while_learning(
        self, model: Any, environments: Environments, steps: int
    ) -> tuple[AgentSnapshot, int]:
        """The learner at its best check, the start included, and the steps that all this took."""
        checks: list[tuple[float, AgentSnapshot]] = []
        checking_steps = 0
        while True:
            agent, seed = AgentSnapshot.of(model), derive(self.job.seed, "check", len(checks))
            returns = play_tasks(agent, environments, _CHECK_EPISODES, seed)
            checks.append((self._score(returns), agent))
            checking_steps += steps_in(returns)
            checks_left = _CHECKS + 1 - len(checks)
            if not checks_left:
                break
            steps_left = steps - model.num_timesteps - checking_steps
            piece = steps_left // checks_left - steps_in(returns)
            model.learn(max(piece, 1), reset_num_timesteps=False)
        model.env.close()
        return max(checks, key=lambda check: check[0])[1], model.num_timesteps + checking_steps

    def _score(self, returns: Mapping[str, Returns]) -> float:
        return sum(relative(returns, self.job.records).values())

    def _plain_learner(self) -> Learner:
        assert self.learner is not None
        config = self.learner.completed(self.job.spaces, self.settings)
        return config.updated(ewc=0, start="reset")

    def _trained_on(self) -> Played:
        """Each local policy goes on learning, with its critics and its whole buffer."""
        from blast_agent.sb3.inheritance import resume_from
        from blast_agent.sb3.learners import learner_for

        config, policies, steps = self._plain_learner(), {}, 0
        for task in self._playable:
            env, rows = self.job.environments[task.name], self.buffers[task.name]
            budget, seed = self._budget(task), derive(self.job.seed, task.name)
            model = learner_for(env, config, self.settings, len(rows) + budget, seed)
            resume_from(model, self.local.agents[task.name], rows)
            best, spent = self._best_while_learning(model, {task.name: env}, budget)
            policies[task.name], steps = best(self.job.spaces, "cpu"), steps + spent
        return self._played(policies, steps, self.local.bytes)

    def _joint(self) -> Played:
        """One learner in all the environments at once, for the stream's steps and the blends'."""
        from blast_agent.sb3.learners import learner_for

        environments, stream = self.job.environments, self._plain_learner()
        updates_per_step = stream.gradient_steps / (stream.train_freq or 1) / stream.n_envs
        config = stream.updated(
            n_envs=len(environments),
            train_freq=2,
            gradient_steps=max(round(2 * len(environments) * updates_per_step), 1),
        )
        steps = self.online_steps + sum(map(self._budget, self._playable))
        factories = cycle(environments.values())
        model = learner_for(lambda: next(factories)(), config, self.settings, steps, self.job.seed)
        best, spent = self._best_while_learning(model, environments, steps)
        policies = dict.fromkeys(environments, best(self.job.spaces, "cpu"))
        size = self.local.bytes // len(self.local.agents)
        return self._played(policies, spent - self.online_steps, size)

    def _packnet(self) -> Played:
        """It learns each task once, for all of that task's steps, and is told its task."""
        from blast_agent.sb3.learners import learned_state, learner_for, set_learned_state
        from blast_agent.sb3.packnet import PackNet

        config, packnet = self._plain_learner(), PackNet(len(self._playable))
        policies, carried, checking_steps = {}, None, 0
        for task in self._playable:
            env, seed = self.job.environments[task.name], derive(self.job.seed, task.name)
            model = learner_for(env, config, self.settings, task.rows_seen, seed)
            if carried:
                set_learned_state(model, carried)
            packnet.attach(model)
            model.learn(round((1 - _SHARE_AFTER_PRUNING) * task.rows_seen))
            packnet.prune(model)
            steps = task.rows_seen + (_CHECKS + 1) * _CHECK_EPISODES * _episode_steps(task)
            best, spent = self._best_while_learning(model, {task.name: env}, steps)
            best.load_into(model)
            packnet.freeze(model)
            policies[task.name], carried = best(self.job.spaces, "cpu"), learned_state(model)
            checking_steps += spent - task.rows_seen
        return self._played(policies, checking_steps, packnet.bytes(model))


def _episode_steps(task: TaskRecord) -> int:
    """The mean length of its local policy's episodes."""
    played = task.local_returns
    return played.steps // played.episodes if played else 0
