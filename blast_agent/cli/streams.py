"""A stream from a file, from flags, or from flags laid over a file."""

from pathlib import Path
from typing import Any

from blast_agent.cli.options import counts, listed
from blast_agent.errors import BlastError
from blast_agent.schema import given
from blast_agent.stream.definition import Stream, read_stream

_DEFAULT_TASKS = ({"gravity": "earth"}, {"gravity": "moon"})


def _tasks(file: dict[str, Any], env: str | None, lists: dict[str, list[str]]) -> list[Any]:
    """`--gravity`, or any physics flag with several values, replaces the file's tasks."""
    physics = {key: values for key, values in lists.items() if key != "steps"}
    count = max(map(len, physics.values()), default=0)
    if "gravity" in physics or count > 1:
        file.pop("order", None)
        return [{} for _ in range(count)]
    if file:
        return file.get("tasks", [])  # type: ignore[no-any-return]
    return [{}] if env or physics else list(_DEFAULT_TASKS)


def stream_from(
    path: Path | None,
    top: dict[str, Any],
    per_task: dict[str, str | None],
    learner: dict[str, Any],
    memory: dict[str, Any],
) -> Stream:
    data = read_stream(path) if path else {}
    if path:  # checked alone first, so that a fault in it is put down to the file
        tasks_from_flags = "tasks" not in data and given(per_task)
        try:
            Stream.parse(data | {"tasks": [{}]} if tasks_from_flags else data)
        except BlastError as error:
            raise BlastError(f"{path}: {error}") from None
    lists = {key: listed(text) or [""] for key, text in given(per_task).items()}
    counts("--steps", per_task.get("steps"))
    tasks = _tasks(data, top["env"], lists)
    for key, values in lists.items():
        if len(values) not in (1, len(tasks)):
            raise BlastError(f"--{key} has {len(values)} values for {len(tasks)} tasks")
        tasks = [task | {key: values[i % len(values)]} for i, task in enumerate(tasks)]
    settings, memory = data.get("memory", {}), given(memory)
    if memory.keys() & {"prune", "keep"}:
        settings = {key: value for key, value in settings.items() if key not in ("prune", "keep")}
    tables = {"learner": data.get("learner", {}) | given(learner), "memory": settings | memory}
    return Stream.parse(data | given(top) | tables | {"tasks": tasks})
