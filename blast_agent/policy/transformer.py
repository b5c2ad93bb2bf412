"""A Decision Transformer as a memory policy: d3rlpy's forward pass, on NumPy or torch."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from blast_agent.data.transitions import Array, Transitions
from blast_agent.policy.memory_policy import MemoryPolicy
from blast_agent.policy.network import actor_inputs

TOKENS_PER_STEP = 3  # return-to-go, observation, action
_MASKED = -10_000  # added to the attention logits of tokens that must be ignored
# The epsilons of d3rlpy's layer norms.
_GPT_EPSILON = 0.003
_EMBEDDING_EPSILON = 1e-5


@dataclass(frozen=True, eq=False)
class TransformerPolicy(MemoryPolicy):
    """Its state is the step number, then the inputs and action of the last `window` − 1 steps.

    `predict` gets no rewards. Training therefore measures return-to-go relative to the best
    episodes, and the policy always asks for zero. Of a blend it follows only the largest share.
    """

    @property
    def state_size(self) -> int:
        return 1 + (self._window - 1) * self._step_size

    def act_along(self, rows: Transitions, steps: int) -> Array:
        """The action in each stored row, as if it began an episode."""
        copy = replace(self)  # which has no state of its own
        actions, _ = copy.predict(rows.observations, action_masks=rows.masks)
        return actions

    def step(
        self, observations: Any, state: Any, xp: Any = np, masks: Any = None
    ) -> tuple[Any, Any]:
        features = self._features(observations, xp)
        inputs = actor_inputs(self.context, features, None, self._one_hot(self.task, xp), xp)
        inputs = (inputs - self.arrays["mean"]) / self.arrays["scale"]

        time = state[:, :1]
        past = state[:, 1:].reshape(-1, self._window - 1, self._step_size)
        past_inputs = past[..., : self._input_size]
        past_actions = past[..., self._input_size :]
        # The current action is not known yet. Any value will do, as its token is dropped.
        placeholder = past_actions[:, :1]
        outputs = self._forward(
            inputs=xp.concatenate([past_inputs, inputs[:, None]], axis=1),
            actions=xp.concatenate([past_actions, placeholder], axis=1),
            times=time + xp.arange(1 - self._window, 1, dtype=xp.float32),
            xp=xp,
        )
        encoded = self._encoded_actions(self._squashed(outputs, xp), masks, xp)

        past_without_oldest = state[:, 1 + self._step_size :]
        next_state = xp.concatenate([time + 1, past_without_oldest, inputs, encoded], axis=1)
        return self.spaces.decode_actions(encoded, xp), next_state

    @property
    def _window(self) -> int:
        token_count = len(self.arrays["causal"]) + 1  # the mask lacks the last action's token
        return token_count // TOKENS_PER_STEP

    @property
    def _input_size(self) -> int:
        return len(self.arrays["mean"])

    @property
    def _step_size(self) -> int:
        return self._input_size + self.spaces.action_size

    def _forward(self, inputs: Any, actions: Any, times: Any, xp: Any) -> Any:
        """(N, action_size) outputs for the last step of (N, window, ...) arrays."""
        x = self._norm("embed_ln", self._tokens(inputs, actions, times, xp), _EMBEDDING_EPSILON)
        mask = self._attention_mask(times, xp)
        layer = 0
        while f"gpt2_transformer_{layer}_mlp_l1_bias" in self.arrays:
            x = self._block(f"gpt2_transformer_{layer}", x, mask, xp)
            layer += 1
        last_token = self._norm("gpt2_layer_norm", x[:, -1:])
        return self._linear("output", last_token)[:, 0]

    def _tokens(self, inputs: Any, actions: Any, times: Any, xp: Any) -> Any:
        """(N, tokens, width) embeddings in order of time, without the last action's."""
        embeddings = self.arrays["position_encoding_embed_weight"]
        position_count, width = embeddings.shape
        index = (times // self.arrays["steps_per_position"]).clip(0, position_count - 1)
        # `index` is of floats, like the whole state, so a one-hot product does the look-up.
        one_hot = (index[..., None] == xp.arange(position_count)) * xp.ones_like(times)[..., None]
        position = one_hot @ embeddings

        return_tokens = self.arrays["rtg_embed_bias"] + position  # of a return-to-go of zero
        input_tokens = self._linear("encoder_layers_0", inputs).clip(min=0) + position
        action_tokens = self._linear("action_embed", actions) + position
        tokens = xp.stack([return_tokens, input_tokens, action_tokens], 2)
        return tokens.reshape(-1, TOKENS_PER_STEP * self._window, width)[:, :-1]

    def _attention_mask(self, times: Any, xp: Any) -> Any:
        """(N, tokens, tokens). Masks later tokens, and those from before the episode's start."""
        padding = times.clip(-1, 0)  # -1 before the start, and 0 from then on
        padding = xp.stack([padding] * TOKENS_PER_STEP, 2)
        padding = padding.reshape(-1, 1, TOKENS_PER_STEP * self._window)[..., :-1]
        return _MASKED * (1 - self.arrays["causal"] - padding)

    def _block(self, name: str, x: Any, mask: Any, xp: Any) -> Any:
        normalised = self._norm(f"{name}_layer_norm1", x)
        x = x + self._attention(f"{name}_attention", normalised, mask, xp)
        normalised = self._norm(f"{name}_layer_norm2", x)
        hidden = self._linear(f"{name}_mlp_l1", normalised).clip(min=0)
        return x + self._linear(f"{name}_mlp_l2", hidden)

    def _attention(self, name: str, x: Any, mask: Any, xp: Any) -> Any:
        query = self._linear(f"{name}_q", x)
        key = self._linear(f"{name}_k", x)
        value = self._linear(f"{name}_v", x)
        logits = query @ key.swapaxes(1, 2) / x.shape[2] ** 0.5 + mask
        weights = xp.exp(logits - xp.amax(logits, 2)[..., None])
        weights = weights / weights.sum(2)[..., None]
        return self._linear(f"{name}_proj", weights @ value)

    def _linear(self, name: str, x: Any) -> Any:
        """(N, tokens, in) -> (N, tokens, out), as one matrix product."""
        weight = self.arrays[f"{name}_weight"]
        flat = x.reshape(-1, x.shape[2]) @ weight.T + self.arrays[f"{name}_bias"]
        return flat.reshape(-1, x.shape[1], len(weight))

    def _norm(self, name: str, x: Any, epsilon: float = _GPT_EPSILON) -> Any:
        centred = x - x.mean(2)[..., None]
        variance = (centred * centred).mean(2)[..., None]
        normalised = centred / (variance + epsilon) ** 0.5
        return normalised * self.arrays[f"{name}_weight"] + self.arrays[f"{name}_bias"]
