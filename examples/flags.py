"""Types for the examples' command-line options."""

import argparse

import jax.numpy as jnp
import optax

import jmp_scaling as js


def policy_name(text: str) -> str:
    try:
        js.make_train_step(jnp.sum, optax.identity(), text)
    except ValueError as error:
        raise SystemExit(f"error: {error}") from None
    return text


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)
