"""Benchmarks whose own interfaces do not fit a stream. Each needs the extra of its name."""

_SUITES = {"MetaWorld": ("meta_world", 200), "HomeGrid": ("home_grid", 100)}


def register() -> None:
    import gymnasium

    for name, (module, steps) in _SUITES.items():
        if f"blast/{name}-v0" not in gymnasium.registry:
            entry_point = f"{__name__}.{module}:{name}"
            gymnasium.register(f"blast/{name}-v0", entry_point, max_episode_steps=steps)
