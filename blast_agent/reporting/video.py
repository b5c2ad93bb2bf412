"""One episode of the memory policy, as an MP4 file."""

import os
import re
import sys
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from blast_agent.core.evaluation import play_episodes
from blast_agent.envs.description import EnvFactory
from blast_agent.envs.graphics import load_triton_before_osmesa
from blast_agent.errors import BlastError, explained
from blast_agent.policy.memory_policy import MemoryPolicy


def video_path(directory: Path, position: int, task: str) -> Path:
    """The position keeps apart names that differ only in characters unfit for a file name."""
    return directory / f"{position}-{re.sub(r'[^A-Za-z0-9_-]+', '_', task)[:80]}.mp4"


def _follow(simulator: Any) -> None:
    """Gymnasium 1.4 leaves MuJoCo's camera still, and the robot soon runs out of the picture."""
    renderer = getattr(simulator, "mujoco_renderer", None)
    if renderer and renderer.camera_id == -1:
        with suppress(KeyError):
            renderer.camera_id = simulator.model.camera("track").id


def record(policy: MemoryPolicy, make_env: EnvFactory, path: Path, seed: int) -> None:
    """Runs in a worker, whose graphics settings are its own to change."""
    if not find_spec("imageio_ffmpeg"):
        raise BlastError("videos need `pip install 'imageio[ffmpeg]' pygame-ce`")
    if sys.platform == "linux" and "DISPLAY" not in os.environ:
        os.environ.setdefault("MUJOCO_GL", "osmesa")
        os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
    load_triton_before_osmesa()
    import gymnasium
    import imageio.v2 as imageio

    class Filmed(gymnasium.Wrapper[Any, Any, Any, Any]):
        def step(self, action: Any) -> Any:
            with explained("cannot render (MuJoCo needs a display, or OSMesa or EGL by MUJOCO_GL)"):
                film.append_data(self.env.render())
            return self.env.step(action)

        def close(self) -> None:
            """The environment is closed below."""

    with explained(f"cannot record {path.name}"), make_env() as env:
        if "rgb_array" not in env.metadata.get("render_modes", ()):
            raise BlastError(f"cannot record {path.name}: its environment renders no rgb_array")
        env.unwrapped.render_mode = "rgb_array"
        _follow(env.unwrapped)
        path.parent.mkdir(parents=True, exist_ok=True)
        fps = env.metadata.get("render_fps", 30)
        with imageio.get_writer(path, fps=fps, macro_block_size=2) as film:
            play_episodes(policy, lambda: Filmed(env), 1, seed)
