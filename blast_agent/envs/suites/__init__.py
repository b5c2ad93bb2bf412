"""Suites of tasks, adapted to run in a stream."""

# The class, its module, and the time limit of an episode.
_SUITES = [
    ("Cheetah", "cheetah", 1000),
    ("MetaWorld", "meta_world", 200),
    ("HomeGrid", "home_grid", 100),
]


def register() -> None:
    """Register each suite as `blast/NAME-v0`, without importing it."""
    import gymnasium

    for name, module, time_limit in _SUITES:
        env_id = f"blast/{name}-v0"
        if env_id not in gymnasium.registry:
            entry_point = f"{__name__}.{module}:{name}"
            gymnasium.register(env_id, entry_point, max_episode_steps=time_limit)
