"""A Decision Transformer as a memory policy: d3rlpy's forward pass, on NumPy or torch."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from blast_agent.data.transitions import Array, Transitions
from blast_agent.policy.memory_policy import MemoryPolicy, network_inputs

_HIDDEN = -10_000  # added to the attention that a token must not get


@dataclass(frozen=True, eq=False)
class TransformerPolicy(MemoryPolicy):
    """Its state is the episode's step, then the inputs and action of each of the last few.

    `predict` is given no rewards, so it asks throughout for a return-to-go that is level with the
    best episodes', which training has made zero.
    """

    @property
    def _window(self) -> int:
        return len(self.arrays["causal"]) // 3 + 1

    @property
    def state_size(self) -> int:
        return 1 + (self._window - 1) * (len(self.arrays["mean"]) + self.spaces.action_size)

    def act_on(self, rows: Transitions) -> Array:
        """As if each row began an episode."""
        return self.predict(rows.observations)[0]

    def _linear(self, name: str, x: Any) -> Any:
        weight = self.arrays[f"{name}_weight"]
        flat = x.reshape(-1, x.shape[2]) @ weight.T + self.arrays[f"{name}_bias"]
        return flat.reshape(-1, x.shape[1], len(weight))

    def _norm(self, name: str, x: Any, epsilon: float = 0.003) -> Any:
        x = x - x.mean(2)[..., None]
        x = x / ((x * x).mean(2)[..., None] + epsilon) ** 0.5
        return x * self.arrays[f"{name}_weight"] + self.arrays[f"{name}_bias"]

    def _block(self, name: str, x: Any, hidden: Any, xp: Any) -> Any:
        normal = self._norm(f"{name}_layer_norm1", x)
        query, key, value = (self._linear(f"{name}_attention_{part}", normal) for part in "qkv")
        attention = query @ key.swapaxes(1, 2) / x.shape[2] ** 0.5 + hidden
        attention = xp.exp(attention - xp.amax(attention, 2)[..., None])
        mixed = attention / attention.sum(2)[..., None] @ value
        x = x + self._linear(f"{name}_attention_proj", mixed)
        inner = self._linear(f"{name}_mlp_l1", self._norm(f"{name}_layer_norm2", x))
        return x + self._linear(f"{name}_mlp_l2", inner.clip(min=0))

    def outputs(self, inputs: Any, actions: Any, times: Any, xp: Any = np) -> Any:
        """For the last of (N, window, ...) steps. Those of negative time precede the episode."""
        arrays, window = self.arrays, self._window
        positions = arrays["position_encoding_embed_weight"]
        slots = (times // arrays["steps_per_position"]).clip(0, len(positions) - 1)
        position = (slots[..., None] == xp.arange(len(positions))) * xp.ones_like(times)[..., None]
        position = position @ positions
        tokens = (
            arrays["rtg_embed_bias"] + position,
            self._linear("encoder_layers_0", inputs).clip(min=0) + position,
            self._linear("action_embed", actions) + position,
        )
        x = xp.stack(tokens, 2).reshape(-1, 3 * window, positions.shape[1])[:, :-1]
        before = xp.stack([times.clip(-1, 0)] * 3, 2).reshape(-1, 1, 3 * window)[..., :-1]
        hidden = _HIDDEN * (1 - arrays["causal"] - before)
        x, layer = self._norm("embed_ln", x, 1e-5), 0
        while f"gpt2_transformer_{layer}_mlp_l1_bias" in arrays:
            x, layer = self._block(f"gpt2_transformer_{layer}", x, hidden, xp), layer + 1
        return self._linear("output", self._norm("gpt2_layer_norm", x[:, -1:]))[:, 0]

    def step(self, observations: Any, state: Any, xp: Any = np) -> tuple[Any, Any]:
        features, size = self._features(observations, xp), len(self.arrays["mean"])
        own = network_inputs(self.context, features, None, self._told_task(xp), xp)
        own = (own - self.arrays["mean"]) / self.arrays["scale"]
        width = size + self.spaces.action_size
        time, past = state[:, :1], state[:, 1:].reshape(-1, self._window - 1, width)
        inputs = xp.concatenate([past[..., :size], own[:, None]], axis=1)
        actions = xp.concatenate([past[..., size:], past[:, :1, size:]], axis=1)  # the last is cut
        times = time + xp.arange(1 - self._window, 1, dtype=xp.float32)
        encoded = self._encoded(self.outputs(inputs, actions, times, xp), xp)
        following = xp.concatenate([time + 1, state[:, 1 + width :], own, encoded], axis=1)
        return self.spaces.decode_actions(encoded, xp), following
