"""DQN on CartPole with a light and a heavy cart. QR-DQN plugs in the same way."""

from stable_baselines3 import DQN

from blast_agent import BlastCallback, EnvDescription, Memory

for name, gravity, mass in [("light", 9.81, 1.0), ("heavy", 24.79, 2.0)]:
    task = EnvDescription(id="CartPole-v1", gravity=gravity, mass=mass, max_episode_steps=200)
    model = DQN(
        "MlpPolicy",
        task.make(),
        learning_rate=2e-3,
        batch_size=64,
        train_freq=256,
        gradient_steps=128,
        target_update_interval=10,
        exploration_fraction=0.3,
        policy_kwargs={"net_arch": [128, 128]},
        seed=0,
    )
    # DQN's return swings widely; the best policy measured along the way is the one remembered.
    callback = BlastCallback("runs/discrete", name, eval_env=task, eval_every=2_000, trials=0)
    model.learn(20_000, callback=callback)

memory = Memory("runs/discrete")
memory.policy()
print(f"retention: {memory.evaluate()['memory_policy']['retention']:.2f}")
