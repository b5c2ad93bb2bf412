"""Films the README's animation: python docs/draw_animation.py RUN

RUN is a Hopper run with `--archive`. Its last task's learner and its memory policy play its first
task. Without a display, set MUJOCO_GL=osmesa.
"""

import sys
from itertools import zip_longest
from pathlib import Path

from PIL import Image, ImageDraw

from blast_agent import Memory
from blast_agent.comparison.runner import archived_agent
from blast_agent.envs.graphics import load_triton_before_osmesa
from blast_agent.store.folder import RunFolder
from blast_agent.store.records import Archived

SIZE = 200
STEPS = 600
STEPS_PER_FRAME = 10
MILLISECONDS_PER_STEP = 8  # Hopper's


def frames_of(policy, task, label):
    camera = {"render_mode": "rgb_array", "camera_name": "track", "width": SIZE, "height": SIZE}
    frames, state = [], None
    with task.env.updated(kwargs=camera).make() as env:
        observation, _ = env.reset(seed=0)
        for step in range(STEPS):
            actions, state = policy.predict(observation[None], state)
            observation, _, terminated, _, _ = env.step(actions[0])
            if step % STEPS_PER_FRAME == 0 or terminated:
                frames.append(Image.fromarray(env.render()))
                ImageDraw.Draw(frames[-1]).text((8, 6), label, font_size=14)
            if terminated:
                break
    return frames


load_triton_before_osmesa()
memory = Memory(sys.argv[1])
first, *_, last = memory.tasks
with RunFolder(memory.path).read() as catalog:
    learner = archived_agent(catalog, catalog.events(Archived)[-1])(catalog.spaces, "cpu")
left = frames_of(learner, first, f"learner, after {last.name}")
right = frames_of(memory.policy(), first, "memory policy")

pictures = []
for pair in zip_longest(left, right):
    picture = Image.new("RGB", (2 * SIZE, SIZE))
    picture.paste(pair[0] or left[-1], (0, 0))  # an episode that has ended stays on its last frame
    picture.paste(pair[1] or right[-1], (SIZE, 0))
    pictures.append(picture.quantize(48))
pictures[0].save(
    Path(__file__).parent / "images/forgetting.gif",
    save_all=True,
    append_images=pictures[1:],
    duration=STEPS_PER_FRAME * MILLISECONDS_PER_STEP,
    loop=0,
)
