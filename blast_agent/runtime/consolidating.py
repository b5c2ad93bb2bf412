"""The jobs that take rows to the global buffer, from the inbox or from `add`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from blast_agent.core.commit import Basis, SavedRevision, consolidate_to_files
from blast_agent.core.experience import Experience, Revision
from blast_agent.core.exported import Addition, check_restorable, restore_to_files
from blast_agent.core.intake import gather
from blast_agent.core.local_policy import Snapshot
from blast_agent.core.pieces import contenders, count_of_one_world
from blast_agent.core.tasks import (
    check_room,
    check_same_task,
    known_spaces,
    namesakes,
    stored_env,
    under_folder_budget,
)
from blast_agent.data.episodes import joined
from blast_agent.data.spaces import Spaces
from blast_agent.data.transitions import Array, Transitions
from blast_agent.errors import BlastError, DamagedError, DivergedError, NameTakenError
from blast_agent.runtime.jobs import Jobs
from blast_agent.runtime.saving import Attachment, snapshots_of
from blast_agent.selection.methods import Methods
from blast_agent.selection.weights import Weights
from blast_agent.store.catalog import Catalog
from blast_agent.store.records import InboxEntry, Task, TaskRecord
from blast_agent.store.widening import widen_actions
from blast_agent.task_names import spelled_as, unused_name

_JOINED_BYTES = 2**26  # joining pieces copies them


@dataclass(frozen=True)
class Piece:
    """An entry of the inbox, as it was loaded."""

    entry: InboxEntry
    attachment: Attachment
    rows: Transitions
    snapshots: Sequence[Snapshot]


def _revision(catalog: Catalog, record: TaskRecord, task: Task) -> Revision:
    check_same_task(record, task)
    return Revision(record, catalog.pool(record), catalog.kept(record))


def _recognise(
    spaces: Spaces, seed: int, dynamics: dict[str, Array], pools: Sequence[tuple[str, Transitions]]
) -> str | None:
    from blast_agent.detection.recognition import recognise

    def one_at_a_time() -> Iterator[tuple[str, Transitions]]:
        for name, pool in pools:
            yield name, pool.in_memory()

    return recognise(spaces, seed, dynamics, one_at_a_time())


def recognise(jobs: Jobs, entry: InboxEntry) -> None:
    """Decide which task a finished visit belongs to, by its last entry's model."""
    folder = jobs.writer.folder
    with folder.read() as catalog:
        basis = Basis.of(catalog)
        last = [other for other in catalog.pending if other.visit == entry.visit][-1]
        pools = []
        for task in catalog.tasks:
            try:
                pools.append((task.name, catalog.pool(task)))
            except DamagedError as error:
                jobs.report(task.name, "it cannot be recognised", error)
    name = entry.task.name
    if pools:
        dynamics = dict(folder.inbox.load(last).dynamics)
        call = partial(_recognise, entry.spaces, entry.settings.seed, dynamics, pools)
        name = jobs.workers.run(call) or name
    jobs.writer.commit(lambda c: c.put_recognised(entry.visit, entry.task.name, name), basis)


def leading_pieces(jobs: Jobs, entries: Sequence[tuple[InboxEntry, Attachment]]) -> list[Piece]:
    """The first of one task's entries, and those after it that can be consolidated with it."""
    inbox, pieces, size = jobs.writer.folder.inbox, list[Piece](), 0
    for entry, attachment in entries:
        size += inbox.files.size(entry.id)
        if pieces and size > _JOINED_BYTES:
            break
        try:
            content = inbox.load(entry)
        except DamagedError:
            if pieces:  # it will say so in its own turn
                break
            raise
        snapshots = attachment.snapshots or snapshots_of(entry, content)
        pieces.append(Piece(entry, attachment, content.rows, snapshots))
    if len(pieces) == 1:
        return pieces
    first, rows = pieces[0].entry, [piece.rows for piece in pieces]
    envs = [
        jobs.supplies.environment(first.task, piece.attachment.env, first.spaces, first.settings)
        for piece in pieces
    ]
    return pieces[: jobs.workers.run(partial(count_of_one_world, first.spaces, rows, envs))]


def consolidate(jobs: Jobs, pieces: Sequence[Piece]) -> None:
    """Extend the task of their name, or one that was split from it, or else begin a new one."""
    entry = pieces[-1].entry
    with jobs.writer.folder.read() as catalog:
        basis, task = Basis.of(catalog), entry.task
        if basis.revisions:
            catalog.spaces.require(entry.spaces, f"task {task.name!r}")
        recognised = catalog.recognised_as(entry.visit)
        if entry.detected and recognised and recognised != task.name:
            task = Task(name=recognised)
        candidates = namesakes(catalog, task.name)
        settings = under_folder_budget(catalog, entry.settings).updated(device=jobs.supplies.device)
    entries = [piece.entry for piece in pieces]
    experience = Experience(
        task,
        entry.spaces,
        settings,
        pieces[-1].attachment.methods,
        joined([piece.rows for piece in pieces]),
        snapshots=contenders(entries, [piece.snapshots for piece in pieces]),
        rollout_steps=sum(one.rollout_steps for one in entries),
        pieces=len(pieces),
        # A stream knows its own worlds, and a detected visit has been recognised already.
        may_be_another_world=not (entry.stream or entry.detected),
        env_may_disagree=not entry.stream,
    )

    causes = []
    # Rows that are known to be of the task itself go there, unless it is damaged.
    for record in candidates if experience.may_be_another_world else reversed(candidates):
        try:
            with jobs.writer.folder.read() as catalog:
                earlier = _revision(catalog, record, task)
            extending = replace(experience, task=task.updated(name=record.name), earlier=earlier)
            _consolidate_pieces(jobs, basis, extending, pieces)
            return
        except (DamagedError, NameTakenError) as error:
            causes.append(error)
    if candidates:
        original = candidates[-1].name
        task = task.updated(name=unused_name(original, entry.step, basis.revisions))
        experience = replace(experience, task=task, split_from=original)
    _consolidate_pieces(jobs, basis, experience, pieces)
    if candidates:
        jobs.report(
            original, f"it cannot be extended, so its new rows are {task.name!r}", causes[-1]
        )


def _consolidate_pieces(
    jobs: Jobs, basis: Basis, experience: Experience, pieces: Sequence[Piece]
) -> None:
    task, supplies, entries = experience.task, jobs.supplies, [piece.entry for piece in pieces]
    known = supplies.snapshot(experience.earlier.record) if experience.earlier else None
    given = next(filter(None, (piece.attachment.env for piece in reversed(pieces))), None)
    if known and entries[-1].detected:  # the visit's own may have drifted since
        given = None
    snapshot = given or known or supplies.snapshot(task)
    env = supplies.environment(task, snapshot, experience.spaces, experience.settings)
    experience = replace(experience, env=env)
    try:
        _add_revision(jobs, basis, experience, entries)
    except DivergedError as error:
        if not experience.snapshots:
            raise
        jobs.report(task.name, "its rows are consolidated without its agent", error)
        _add_revision(jobs, basis, replace(experience, snapshots=()), entries)
    if given:
        supplies.add_environment(task.name, given)


def add(jobs: Jobs, additions: Sequence[Addition], methods: Methods) -> str:
    """Returns the name of the last task, as the folder spells it."""
    names = [addition.planned.task.name for addition in additions]
    for addition in additions[1:]:  # a fault in any of them is found before the first commit
        _gather(jobs, addition, methods, names)
    for addition in additions:
        basis, experience = _gather(jobs, addition, methods, names)
        if addition.restorable and not experience.earlier:
            saved = restore_to_files(addition.restorable, experience, jobs.writer.folder.arrays)
            _commit_revision(jobs, basis, experience, saved, ())
        else:
            _add_revision(jobs, basis, experience, ())
    return experience.task.name


def _gather(
    jobs: Jobs, addition: Addition, methods: Methods, new_names: Sequence[str]
) -> tuple[Basis, Experience]:
    folder, planned, settings = jobs.writer.folder, addition.planned, addition.settings
    basis, record, earlier, spaces = Basis({}, Weights()), None, None, None
    if folder.exists():
        with folder.read() as catalog:
            basis = Basis.of(catalog)
            record = catalog.task(spelled_as(planned.task.name, basis.revisions))
            earlier = _revision(catalog, record, planned.task) if record else None
            settings, spaces = under_folder_budget(catalog, settings), known_spaces(catalog)
    planned = planned.named(spelled_as(planned.task.name, basis.revisions))
    if not (planned.env or addition.restorable):  # an export may describe one
        known = jobs.supplies.snapshot(record, jobs.factory) if record else None
        planned = replace(planned, env=known or stored_env(planned.task, jobs.factory))
    experience = gather(planned, addition.sources, settings, methods, spaces, earlier)
    check_room(folder, new_names, experience.spaces, addition.settings)
    if addition.restorable:
        check_restorable(addition.restorable, experience)
    return basis, experience


def _inferred_spaces(jobs: Jobs) -> Spaces | None:
    """The folder's spaces, if a new task may still widen their actions."""
    if not jobs.writer.folder.exists():
        return None
    with jobs.writer.folder.read() as catalog:
        return catalog.spaces if catalog.revisions and catalog.spaces.actions_inferred else None


def _add_revision(
    jobs: Jobs, basis: Basis, experience: Experience, entries: Sequence[InboxEntry]
) -> None:
    earlier = experience.earlier
    if earlier and (inferred := _inferred_spaces(jobs)):
        probes = experience.spaces.converted_probes(earlier.pool.probe_actions, inferred)
        pool = replace(earlier.pool, probe_actions=probes)
        experience = replace(experience, earlier=replace(earlier, pool=pool))
    files = jobs.writer.folder.arrays
    saved = jobs.workers.run(partial(consolidate_to_files, experience, basis.weights, files))
    _commit_revision(jobs, basis, experience, saved, entries)


def _commit_revision(
    jobs: Jobs,
    basis: Basis,
    experience: Experience,
    saved: SavedRevision,
    entries: Sequence[InboxEntry],
) -> None:
    # Only now, so that a task that fails to consolidate widens nothing.
    if _inferred_spaces(jobs) not in (None, experience.spaces):
        jobs.writer.commit(partial(widen_actions, spaces=experience.spaces), basis)
    shrunk = jobs.writer.add_revision(basis, experience, saved, entries)
    if saved.disagreement:
        jobs.report_disagreement(saved.record.name, saved.disagreement)
    if shrunk.exceeded:
        cause = BlastError(shrunk.exceeded)
        jobs.report(None, "the budget is exceeded", cause)
