"""The reference models in PyTorch, as its users train: autocast, fused attention and AdamW."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch
from contenders import SCALE
from torch.nn import functional as F


def gpt_loss(params: Any, tokens: torch.Tensor) -> torch.Tensor:
    def norm(p: Any, x: torch.Tensor) -> torch.Tensor:
        return F.layer_norm(x, x.shape[-1:], p["g"], p["b"])

    def dense(p: Any, x: torch.Tensor) -> torch.Tensor:
        return F.linear(x, p["w"].T, p["b"])

    x = F.embedding(tokens, params["wte"]) + params["wpe"]
    for p in params["h"]:
        q, k, v = (
            z.unflatten(-1, (-1, 64)).transpose(1, 2)
            for z in dense(p["qkv"], norm(p["ln1"], x)).chunk(3, -1)
        )
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + dense(p["out"], attended.transpose(1, 2).flatten(2))
        x = x + dense(p["down"], F.gelu(dense(p["up"], norm(p["ln2"], x)), approximate="tanh"))
    logits = norm(params["lnf"], x) @ params["wte"].T
    return F.cross_entropy(logits.flatten(0, 1), tokens.long().flatten())


def llama_loss(params: Any, tokens: torch.Tensor) -> torch.Tensor:
    positions = torch.arange(tokens.shape[1], device=tokens.device)
    angles = positions[:, None] * 1e4 ** (-torch.arange(32, device=tokens.device) / 32)

    def norm(gain: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        return F.rms_norm(x, x.shape[-1:], gain, 1e-6)

    def rotate(x: torch.Tensor) -> torch.Tensor:
        (a, b), cos, sin = x.chunk(2, -1), angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        return torch.cat([a * cos - b * sin, a * sin + b * cos], -1)

    x = F.embedding(tokens, params["embed"])
    for p in params["layers"]:
        h = norm(p["ln1"], x)
        q, k, v = ((h @ p[name]).unflatten(-1, (-1, 64)).transpose(1, 2) for name in "qkv")
        out = F.scaled_dot_product_attention(
            rotate(q), rotate(k), v, is_causal=True, enable_gqa=True
        )
        x = x + out.transpose(1, 2).flatten(2) @ p["o"]
        h = norm(p["ln2"], x)
        x = x + (F.silu(h @ p["gate"]) * (h @ p["up"])) @ p["down"]
    logits = norm(params["norm"], x) @ params["embed"].T
    return F.cross_entropy(logits.flatten(0, 1), tokens.long().roll(-1, 1).flatten())


def convnet_loss(params: Any, x: torch.Tensor) -> torch.Tensor:
    def layer(p: Any, x: torch.Tensor) -> torch.Tensor:
        y = F.conv2d(x, p["w"].permute(3, 2, 0, 1), padding=1)
        return F.batch_norm(y, None, None, p["g"], p["b"], training=True)

    x = x.permute(0, 3, 1, 2)
    for first, second in params:
        x = F.relu(x + layer(second, F.relu(layer(first, x))))
    return x.float().square().mean()


def stack_loss(params: Any, x: torch.Tensor) -> torch.Tensor:
    for w in params:
        x = torch.tanh(x @ w)
    return x.float().square().mean()


def make_step(
    loss_name: str, args: Any, dtype: str, device: str, compiled: bool
) -> tuple[Callable[[], float], float]:
    """A step that waits for its loss, and its peak MiB, which is NaN on a CPU."""
    on_gpu, loss_fn = device == "cuda", globals()[loss_name]
    loss_fn = torch.compile(loss_fn) if compiled else loss_fn
    torch.backends.cudnn.benchmark = True  # XLA tries out its convolution kernels too.
    before = torch.cuda.memory_allocated() if on_gpu else 0
    params, batch = jax.tree.map(lambda x: torch.tensor(np.asarray(x), device=device), args)
    weights = [x.requires_grad_() for x in jax.tree.leaves(params)]
    optimizer = torch.optim.AdamW(weights, 1e-5, weight_decay=1e-4, fused=True)
    scaler = torch.amp.GradScaler(device, SCALE, enabled=dtype == "float16")

    def step() -> float:
        with torch.autocast(device, getattr(torch, dtype)):
            loss = loss_fn(params, batch)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        return loss.item()

    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    step()
    step()
    return step, (torch.cuda.max_memory_allocated() - before) / 2**20 if on_gpu else float("nan")
