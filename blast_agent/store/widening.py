"""Changing a folder's range of actions, when it was inferred from data and proves too narrow."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from blast_agent.data.spaces import Spaces
from blast_agent.errors import DamagedError
from blast_agent.store.catalog import Catalog
from blast_agent.store.records import TaskRecord


def widen_actions(catalog: Catalog, spaces: Spaces) -> None:
    """Give the folder the actions of `spaces`, without changing what anything in it means.

    Policies and probes hold actions relative to the range. Each policy keeps the range that it was
    trained in, and the probes are encoded again.
    """
    if not catalog.tasks or not catalog.spaces.actions_inferred:
        return
    old = catalog.spaces
    new = old.with_actions_of(spaces)
    catalog.set("spaces", new)
    for policy in catalog.policies:
        if policy.spaces is None:
            catalog.put_policy(policy.updated(spaces=old))
    for task in catalog.tasks:
        with suppress(DamagedError):  # reading that task says so, and the others must go on
            _convert_probes(catalog, task, old, new)


def _convert_probes(catalog: Catalog, task: TaskRecord, old: Spaces, new: Spaces) -> None:
    pool = catalog.pool(task)
    probe_actions = new.converted_probes(pool.probe_actions, old)
    if probe_actions.size and not np.array_equal(probe_actions, pool.probe_actions):
        file = catalog.arrays.save_rows(replace(pool, probe_actions=probe_actions))
        catalog.put_task(task.updated(pool=file), catalog.kept(task))
