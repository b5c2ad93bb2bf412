"""What a consolidation settles first: the length of episodes, and whether the worlds agree."""

from dataclasses import dataclass, replace

from blast_agent.core import baselines
from blast_agent.core.env_check import disagreement, signature_of, signatures_differ
from blast_agent.core.experience import Experience
from blast_agent.data.transitions import Transitions
from blast_agent.detection.worlds import worlds_differ
from blast_agent.errors import BlastError, NameTakenError
from blast_agent.store.records import Signature


@dataclass(frozen=True)
class EnvCheck:
    disagreement: str | None = None  # with the rows
    signature: Signature = ()


def episode_steps(experience: Experience) -> int | None:
    """A reference from logged episodes holds only for episodes of their length."""
    if experience.earlier:
        return experience.earlier.record.episode_steps
    if experience.snapshots or not experience.rows or experience.task.own_reference is not None:
        return None
    return baselines.logged_time_limit(experience.rows)


def with_time_limit(experience: Experience) -> Experience:
    if experience.env is None:
        return experience
    return replace(experience, env=replace(experience.env, episode_steps=episode_steps(experience)))


def check_env(experience: Experience) -> EnvCheck:
    rows, env = experience.rows, experience.env
    if env is None or not experience.env_may_disagree:
        return EnvCheck()
    only_attaches = not (rows or experience.snapshots)
    if experience.earlier and only_attaches:
        rows = experience.earlier.pool
    if rows and (cause := disagreement(rows, env, experience.settings.seed)):
        if only_attaches:
            raise BlastError(f"this is not the world of task {env.task!r}, as {cause}")
        return EnvCheck(cause)  # its signature would not be that of the task's world
    return EnvCheck(signature=signature_of(env))


def refuse_another_world(experience: Experience, rows: Transitions, check: EnvCheck) -> None:
    earlier = experience.earlier
    if earlier is None or not experience.may_be_another_world:
        return
    other_env = signatures_differ(earlier.record.signature, check.signature)
    if other_env or worlds_differ(experience.spaces, earlier.pool, rows):
        raise NameTakenError(
            f"these rows are of another world than task {earlier.record.name!r}, as the same "
            "states and actions lead to other states or rewards: give each world its own name"
        )
