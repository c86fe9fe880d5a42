"""The workloads in PyTorch, as its users train: autocast, fused attention and fused AdamW.

Each loss has the name of its twin in `reference_models.py`, and takes `tensors` of its arguments.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint


def _heads(x: Tensor) -> Tensor:
    return x.unflatten(-1, (-1, 64)).transpose(1, 2)


def _transformer(params: Any, x: Tensor, causal: bool) -> Tensor:
    def norm(p: dict[str, Tensor], x: Tensor) -> Tensor:
        return F.layer_norm(x, x.shape[-1:], p["g"], p["b"])

    def dense(p: dict[str, Tensor], x: Tensor) -> Tensor:
        return F.linear(x, p["w"].T, p["b"])

    x = x + params["wpe"]
    for p in params["h"]:
        q, k, v = (_heads(z) for z in dense(p["qkv"], norm(p["ln1"], x)).chunk(3, -1))
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=causal)
        x = x + dense(p["out"], attended.transpose(1, 2).flatten(2))
        x = x + dense(p["down"], F.gelu(dense(p["up"], norm(p["ln2"], x)), approximate="tanh"))
    return norm(params["lnf"], x)


def _next_token_loss(logits: Tensor, tokens: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1), tokens.roll(-1, 1).flatten())


def gpt_loss(params: Any, tokens: Tensor) -> Tensor:
    x = _transformer(params, F.embedding(tokens, params["wte"]), causal=True)
    return _next_token_loss(x @ params["wte"].T, tokens)


def vit_loss(params: Any, patches: Tensor, labels: Tensor) -> Tensor:
    x = _transformer(params, patches @ params["embed"], causal=False)
    return F.cross_entropy(x.mean(1) @ params["wte"].T, labels)


def llama_loss(params: Any, tokens: Tensor) -> Tensor:
    positions = torch.arange(tokens.shape[1], device=tokens.device)
    angles = positions[:, None] * 1e4 ** (-torch.arange(32, device=tokens.device) / 32)

    def norm(gain: Tensor, x: Tensor) -> Tensor:
        return F.rms_norm(x, x.shape[-1:], gain, 1e-6)

    def rotate(x: Tensor) -> Tensor:
        (a, b), cos, sin = x.chunk(2, -1), angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        return torch.cat([a * cos - b * sin, a * sin + b * cos], -1)

    def block(x: Tensor, p: dict[str, Tensor]) -> Tensor:
        h = norm(p["ln1"], x)
        q, k, v = (_heads(h @ p[name]) for name in "qkv")
        out = F.scaled_dot_product_attention(
            rotate(q), rotate(k), v, is_causal=True, enable_gqa=True
        )
        x = x + out.transpose(1, 2).flatten(2) @ p["o"]
        h = norm(p["ln2"], x)
        return x + (F.silu(h @ p["gate"]) * (h @ p["up"])) @ p["down"]

    x = F.embedding(tokens, params["embed"])
    for p in params["layers"]:
        x = block(x, p)
    for p in params.get("checkpointed_layers", ()):
        x = checkpoint(block, x, p, use_reentrant=False)
    return _next_token_loss(norm(params["norm"], x) @ params["embed"].T, tokens)


def _same_padding(x: Tensor, window: int, stride: int) -> tuple[Tensor, int]:
    """JAX's "SAME" on a square image: the input, and the padding to ask of the operation."""
    total = max(window - (x.shape[-1] % stride or stride), 0)
    if total % 2 == 0:
        return x, total // 2
    return F.pad(x, (total // 2, total // 2 + 1) * 2), 0  # PyTorch's own padding is symmetric.


def resnet_loss(params: Any, images: Tensor, labels: Tensor) -> Tensor:
    def conv_norm(p: dict[str, Tensor], x: Tensor, stride: int = 1) -> Tensor:
        x, padding = _same_padding(x, p["w"].shape[-1], stride)
        y = F.conv2d(x, p["w"], stride=stride, padding=padding)
        return F.batch_norm(y, None, None, p["g"], p["b"], training=True)

    x = F.relu(conv_norm(params["stem"], images.permute(0, 3, 1, 2), 2))
    x, padding = _same_padding(x, 3, 2)  # After a ReLU, a padding of zeros changes no maximum.
    x = F.max_pool2d(x, 3, 2, padding)
    for index, stage in enumerate(params["stages"]):
        for p in stage:
            stride = 2 if index and "skip" in p else 1
            y = F.relu(conv_norm(p["a"], x))
            y = conv_norm(p["c"], F.relu(conv_norm(p["b"], y, stride)))
            x = F.relu(y + (conv_norm(p["skip"], x, stride) if "skip" in p else x))
    return F.cross_entropy(x.mean((2, 3)) @ params["head"], labels)


LOSSES = {loss.__name__: loss for loss in (gpt_loss, vit_loss, llama_loss, resnet_loss)}


def tensors(args: Any, device: str) -> Any:
    """NumPy's `(params, *batch)` of a JAX model, laid out as a PyTorch model's are."""

    def tensor(x: np.ndarray) -> Tensor:
        return torch.tensor(x, dtype=torch.long if x.dtype == np.int32 else None, device=device)

    def weight(x: np.ndarray) -> Tensor:
        if x.ndim < 4:
            return tensor(x)
        return tensor(x).permute(3, 2, 0, 1).clone(memory_format=torch.channels_last)

    params, *batch = args
    if isinstance(stacked := params.get("layers"), dict):  # JAX scans and checkpoints these.
        layers = [dict(zip(stacked, xs, strict=True)) for xs in zip(*stacked.values(), strict=True)]
        params = params | {"layers": [], "checkpointed_layers": layers}
    return jax.tree.map(weight, params), *map(tensor, batch)


def make_step(loss_name: str, args: Any, device: str, compiled: bool = True) -> Callable[[], float]:
    """A step in bfloat16, which returns its loss once the device has finished."""
    torch.backends.cudnn.benchmark = True  # XLA tries out its convolution kernels too.
    loss_fn = torch.compile(LOSSES[loss_name]) if compiled else LOSSES[loss_name]
    params, *batch = tensors(args, device)
    weights = [x.requires_grad_() for x in jax.tree.leaves(params)]
    optimizer = torch.optim.AdamW(weights, 1e-3, weight_decay=1e-4, fused=True)

    def step() -> float:
        with torch.autocast(device, torch.bfloat16):
            loss = loss_fn(params, *batch)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step
