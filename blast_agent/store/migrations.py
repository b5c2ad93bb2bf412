"""Everything that is known about older formats of the run folder.

A catalog is migrated in a copy when it is read, and in place by its first write. Array files
never change, so they are brought up to date each time that they are loaded.
"""

import json
import sqlite3
from typing import Any

import numpy as np

from blast_agent.data.transitions import no_masks, no_probes

FORMAT_VERSION = 5

_FORMAT_1_TABLES = (
    "meta (key TEXT PRIMARY KEY, value TEXT NOT NULL)",
    "tasks (id INTEGER PRIMARY KEY, name TEXT UNIQUE NOT NULL, record TEXT NOT NULL, kept BLOB)",
    "policies (id INTEGER PRIMARY KEY, record TEXT NOT NULL)",
    "trials (id INTEGER PRIMARY KEY, record TEXT NOT NULL)",
    "measurements (id INTEGER PRIMARY KEY, record TEXT NOT NULL)",
)
_FORMAT_1_DEFAULTS = {
    "pool": 4,
    "trials": 8,
    "heuristics": ["fatality", "quantization", "weight_pruning", "coverage"],
}


def _get(connection: sqlite3.Connection, key: str, default: Any = None) -> Any:
    row = connection.execute("SELECT value FROM meta WHERE key = ?", (key,)).fetchone()
    return json.loads(row[0]) if row else default


def _set(connection: sqlite3.Connection, key: str, value: Any) -> None:
    connection.execute("INSERT OR REPLACE INTO meta VALUES (?, ?)", (key, json.dumps(value)))


def _records(connection: sqlite3.Connection, table: str) -> dict[int, Any]:
    rows = connection.execute(f"SELECT id, record FROM {table} ORDER BY id")
    return {number: json.loads(text) for number, text in rows}


def _to_format_1(connection: sqlite3.Connection) -> None:
    for table in _FORMAT_1_TABLES:
        connection.execute(f"CREATE TABLE {table}")


def _to_format_2(connection: sqlite3.Connection) -> None:
    """A stream's settings spelled out defaults that have since changed.

    Nothing says whether the user chose those values, so resuming does not compare them.
    """
    stream = _get(connection, "stream")
    if stream:
        memory = stream["memory"]
        unchecked = [key for key, value in _FORMAT_1_DEFAULTS.items() if memory.get(key) == value]
        _set(connection, "stream", stream | {"unchecked": unchecked})


def _to_format_3(connection: sqlite3.Connection) -> None:
    """Format 3 only added fields that have defaults."""


def _to_format_4(connection: sqlite3.Connection) -> None:
    connection.execute("CREATE TABLE failures (id INTEGER PRIMARY KEY, record TEXT NOT NULL)")
    connection.execute("CREATE TABLE recognised (visit TEXT PRIMARY KEY, task TEXT NOT NULL)")
    for table in ("policies", "trials"):
        for number, record in _records(connection, table).items():
            record["recipe"]["candidate_every"] = record["recipe"].pop("checkpoint_every", None)
            update = f"UPDATE {table} SET record = ? WHERE id = ?"
            connection.execute(update, (json.dumps(record), number))
    stream = _get(connection, "stream")
    if stream:
        stream.setdefault("boundaries", "announced")
        discrete = _get(connection, "spaces", {}).get("action_count")
        stream["learner"]["algorithm"] = "dqn" if discrete else "fast-sac"
        for key, default in (("prune", 0.9), ("trials", 24)):
            if stream["memory"].get(key) == default:  # it was spelled out, even if not chosen
                stream["unchecked"] = [*stream.get("unchecked", ()), key]
        _set(connection, "stream", stream)
        _set(connection, "stream_position", _stream_position(connection, stream))


def _stream_position(connection: sqlite3.Connection, stream: dict[str, Any]) -> dict[str, Any]:
    """Up to format 3, each finished visit showed only as one revision of its task."""
    revisions = {task["name"]: task["revision"] for task in _records(connection, "tasks").values()}
    if stream["boundaries"] == "detect":
        steps = _get(connection, "steps", 0)
        changes = [b for b in _get(connection, "boundaries", []) if b["began"] <= steps]
        _set(connection, "boundaries", changes)  # the others will be noticed again
        visited = [*revisions]
        for point in _records(connection, "measurements").values():
            if point["source"] == "live_learner" and point["step"] <= steps:
                visited.append(point["current_task"])
        return {
            "visits": sum(revisions.values()),
            "steps": steps,
            "noticed": max([steps, *(change["noticed"] for change in changes)]),
            "task": visited[-1] if visited else None,
        }
    position: dict[str, Any] = {"visits": 0, "steps": 0, "task": None}
    for visit in stream["visits"]:
        if not revisions.get(visit["name"]):
            break
        revisions[visit["name"]] -= 1
        position["visits"] += 1
        position["steps"] += visit["steps"]
        position["task"] = visit["name"]
    return position


def _to_format_5(connection: sqlite3.Connection) -> None:
    """A stand-in was not fitted to returns, so it is no estimate. `eval` makes those."""
    connection.execute("UPDATE policies SET record = json_remove(record, '$.stand_ins')")


_MIGRATIONS = (_to_format_1, _to_format_2, _to_format_3, _to_format_4, _to_format_5)


def migrate(connection: sqlite3.Connection, version: int) -> None:
    """Bring a catalog of format `version` up to date. An empty database has format 0."""
    for migration in _MIGRATIONS[version:]:
        migration(connection)
    connection.execute(f"PRAGMA user_version = {FORMAT_VERSION}")


def upgraded_rows(columns: dict[str, Any]) -> dict[str, Any]:
    """Format 1 has no probes, and no format before 5 has action masks."""
    count = len(columns["rewards"])
    return {"probe_actions": no_probes(count), "action_masks": no_masks(count)} | columns


def upgraded_policy(arrays: dict[str, Any]) -> dict[str, Any]:
    """In format 2 every belief has the same floor, which is not stored."""
    if "recogniser_mean" not in arrays:
        return arrays
    return {"belief_floor": np.array([1e-6], np.float32)} | arrays


def upgraded_learner(learned: dict[str, Any]) -> dict[str, Any]:
    """Before format 3 a learner has no state for EWC, and before 5 no statistics."""
    return {"elastic": None, "statistics": []} | learned


def upgraded_checkpoint(columns: dict[str, Any]) -> dict[str, Any]:
    """Up to format 3, snapshots of the learner are named by their rank, and have no step.

    A step without its next observation is only marked as not valid.
    """
    columns["rings"].setdefault("next_observed", columns["rings"]["valid"])
    places = [place for place in ("third", "second", "best") if place in columns]
    for number, place in enumerate(places):
        columns[f"snapshot{number}"] = columns.pop(place)
        columns[f"snapshot{number}_step"] = np.array([number])
        columns[f"snapshot{number}_score"] = columns.pop(f"{place}_return")
    return columns
