"""A byte-level language model in Flax, written with no thought of dtypes."""

from typing import Any

import flax.linen as nn
import jax
import optax

VOCABULARY = 256


class Transformer(nn.Module):
    width: int = 64
    layers: int = 2
    heads: int = 2

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        positions = self.param(
            "positions", nn.initializers.normal(0.02), (tokens.shape[1], self.width)
        )
        x = nn.Embed(VOCABULARY, self.width)(tokens) + positions
        mask = nn.make_causal_mask(tokens)
        for _ in range(self.layers):
            x += nn.MultiHeadDotProductAttention(self.heads)(nn.LayerNorm()(x), mask=mask)
            hidden = nn.gelu(nn.Dense(4 * self.width)(nn.LayerNorm()(x)))
            x += nn.Dense(self.width)(hidden)
        return nn.Dense(VOCABULARY)(nn.LayerNorm()(x))


SMALL = Transformer()


def loss_fn(params: Any, tokens: jax.Array, model: nn.Module = SMALL) -> jax.Array:
    """The cross-entropy of predicting each next byte."""
    logits = model.apply({"params": params}, tokens[:, :-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


def init_params(tokens: jax.Array, model: nn.Module = SMALL, seed: int = 0) -> Any:
    return jax.jit(model.init)(jax.random.key(seed), tokens[:, :-1])["params"]
