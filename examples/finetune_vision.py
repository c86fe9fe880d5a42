"""Fine-tunes a PyTorch image classifier through torchax, and reports each policy's accuracy."""

import argparse
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import images
import jax
import numpy as np
import optax
import outputs
from flags import policy_name, positive
from reference import in_float32

import jmp_scaling as js

POLICIES = ["float32", "mixed_bfloat16"]
HEAD_RATE = 100  # The head's learning rate, as a multiple of --rate.
Weights = dict[str, jax.Array]
Forward = Callable[[Weights, jax.Array], jax.Array]


class Classifier:
    """A Hugging Face model with a new head for `classes`, as JAX arrays and a JAX function."""

    def __init__(self, name: str, classes: list[str], size: int) -> None:
        # Imported here, so that bad arguments and bad images are reported without a long wait.
        import torch
        import torchax
        import transformers
        from transformers.image_processing_base import ImageProcessingMixin

        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        torch.manual_seed(0)
        try:
            self.model = transformers.AutoModelForImageClassification.from_pretrained(
                name,
                id2label=dict(enumerate(classes)),
                label2id={label: index for index, label in enumerate(classes)},
                ignore_mismatched_sizes=True,  # The model may have a head for other classes.
                dtype=torch.float32,
            ).eval()  # No dropout, and batch normalization keeps its pretrained statistics.
            published, _ = ImageProcessingMixin.get_image_processor_dict(name)
            self.mean, self.std = (np.float32(published[k]) for k in ("image_mean", "image_std"))
        except Exception as error:
            raise SystemExit(
                f"error: cannot load {name} as an image classifier ({error!r:.150}). Check --model."
            ) from None
        # What `images` and `forward` do to a picture, for whoever loads the saved model.
        self.processor = transformers.ViTImageProcessorPil(
            size={"height": size, "width": size},
            resample=images.RESAMPLING,
            image_mean=self.mean.tolist(),
            image_std=self.std.tolist(),
            do_convert_rgb=True,
        )
        with warnings.catch_warnings(action="ignore"):  # torchax reads deprecated attributes.
            self.weights, self._call = torchax.extract_jax(self.model)
        # The weights include buffers, such as those statistics, which must not be trained.
        parameters = dict(self.model.named_parameters())
        self.trainable = {path: path in parameters for path in self.weights}

    def forward(self, weights: Weights, pixels: jax.Array) -> jax.Array:
        x = (pixels / 255 - self.mean) / self.std
        return self._call(weights, (x.transpose(0, 3, 1, 2),)).logits

    def head_mask(self, weights: Weights) -> dict[str, bool]:
        backbone = f"{self.model.base_model_prefix}."
        return jax.tree.map_with_path(lambda path, _: not path[0].key.startswith(backbone), weights)

    def save(self, weights: Weights, folder: Path) -> None:
        import torch

        for path, parameter in self.model.named_parameters():
            parameter.data = torch.from_numpy(np.array(weights[path], np.float32))
        self.model.save_pretrained(folder)
        self.processor.save_pretrained(folder)


def train(model: Classifier, data: images.Images, policy: str, options: Any) -> js.TrainState:
    """Trains all parameters. Each policy starts from the same weights and sees the same batches."""

    def loss_fn(weights: Weights, pixels: jax.Array, labels: jax.Array) -> jax.Array:
        logits = model.forward(weights, pixels)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    rate = optax.warmup_cosine_decay_schedule(0, options.rate, options.steps // 10, options.steps)
    # The head starts at random and needs large updates, which would ruin the pretrained layers.
    faster_head = optax.masked(optax.scale(HEAD_RATE), model.head_mask)
    optimizer = optax.chain(js.clip_by_global_norm(1.0), optax.adamw(rate), faster_head)
    init, step = js.make_train_step(loss_fn, optimizer, policy, trainable=model.trainable)
    state, rng = init(model.weights), np.random.default_rng(0)
    with js.Monitor(options.steps, description=policy) as monitor:
        for _ in range(options.steps):
            rows = rng.integers(len(data.labels), size=options.batch)
            state, metrics = step(state, data.pixels[rows], data.labels[rows])
            monitor.update(metrics)
    return state


def accuracy(forward: Forward, weights: Weights, data: images.Images, batch: int) -> float:
    count = len(data.labels)
    # The last batch wraps around, so that all batches have one shape and compile once.
    batches = np.resize(np.arange(count), (-(-count // batch), batch))
    logits = np.concatenate([forward(weights, data.pixels[rows]) for rows in batches])[:count]
    return float(np.mean(logits.argmax(-1) == data.labels))


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default="facebook/dinov2-small", help="a name on the hub, or a folder")
    add("--images", type=Path, metavar="DIR", help="a subfolder for each class (default: digits)")
    add("--size", type=positive, help="in pixels (default: 224, or 56 for the digits)")
    add("--policy", nargs="+", type=policy_name, default=POLICIES, help="one run for each")
    add("--steps", type=positive, default=60)
    add("--batch", type=positive, default=16)
    add("--rate", type=float, default=1e-5, help="the pretrained layers' peak learning rate")
    add("--output", type=Path, metavar="DIR", help="write the last run's model, for transformers")
    options = parser.parse_args()
    if not 0 < options.rate < np.inf:
        parser.error("--rate must be above 0")
    if options.output:
        outputs.check_new_folder(options.output, "--output")
    return options


def main() -> None:
    options = parse_options()
    size = options.size or (224 if options.images else 56)
    data = images.read_folder(options.images, size) if options.images else images.digits(size)
    print(
        f"{len(data.classes)} classes, {len(data.train.labels)} images to train on, "
        f"{len(data.held_out.labels)} held out"
    )
    model = Classifier(options.model, data.classes, size)
    exact = jax.jit(in_float32(model.forward))
    try:
        before = accuracy(exact, model.weights, data.held_out, options.batch)
    except Exception as error:  # As for a model with a fixed size, or an operator torchax lacks.
        raise SystemExit(
            f"error: {options.model} does not run on {size} pixels ({error!r:.150}). Try another "
            "--size or --model."
        ) from None
    print(f"held-out accuracy before: {before:.1%}")
    for policy in options.policy:
        state = train(model, data.train, policy, options)
        narrow = jax.jit(js.autocast(model.forward, policy, widen_params=True))
        scores = [accuracy(f, state.params, data.held_out, options.batch) for f in (narrow, exact)]
        print(
            f"held-out accuracy after {policy}: {scores[0]:.1%}, and {scores[1]:.1%} if evaluated "
            f"in float32 ({js.get_loss_scale(state).total_skips} steps skipped)"
        )
    if options.output:
        with outputs.staged(options.output) as folder:
            model.save(state.params, folder)
        print(f"wrote the model to {options.output}")


if __name__ == "__main__":
    main()
