"""Reading a published model from a folder or from the Hugging Face hub."""

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from huggingface_hub import snapshot_download
from safetensors.flax import load_file
from settings import refuse
from tokenizers import Tokenizer

FILES = ["config.json", "model*.safetensors", "tokenizer.json"]  # Large models come in shards.
_SPARE = re.compile(r"(/attn/(masked_)?bias|inv_freq)$")  # Buffers that are no parameters.
_DTYPES = ("float32", "bfloat16", "float16")


class Pretrained(NamedTuple):
    name: str
    config: dict[str, Any]
    weights: dict[str, jax.Array]  # As they are stored, with "/" for each "." in their names.
    tokenizer: Any

    def take(self, shapes: dict[str, Any], prefix: str, table: str) -> dict[str, jax.Array]:
        """Returns the weights that `shapes` names, or exits if the files do not match it.

        Args:
            shapes: The shape of each weight.
            prefix: What a name may start with in the files.
            table: The name of the token embedding.
        """
        found = {name.removeprefix(prefix): x for name, x in self.weights.items()}
        if "lm_head/weight" in found and "lm_head/weight" not in shapes:
            # A tied table may be stored under either name, or under both.
            head = found.pop("lm_head/weight")
            if not np.array_equal(found.setdefault(table, head), head, equal_nan=True):
                raise SystemExit(
                    f"error: {self.name} has an lm_head of its own. Set tie_word_embeddings to "
                    "false."
                )
        for name, shape in shapes.items():
            if name not in found:
                problem = f"lacks {name}, so a shard may be missing"
            elif found[name].shape != shape or found[name].dtype.name not in _DTYPES:
                problem = f"has {name} as {jax.typeof(found[name])}, not as floats of shape {shape}"
            else:
                continue
            raise SystemExit(f"error: {self.name} {problem}. Its config.json does not match it.")
        if unused := [name for name in found if name not in shapes and not _SPARE.search(name)]:
            raise SystemExit(
                f"error: {self.name} has {unused[0]}, which this example would not use. Its "
                "config.json does not match it, or it is another architecture."
            )
        return {name: found[name] for name in shapes}


def locate(name: str, patterns: list[str]) -> Path:
    """Returns the folder `name`, or downloads the files that match `patterns` from the hub."""
    if Path(name).is_dir():
        return Path(name)
    try:
        return Path(snapshot_download(name, allow_patterns=patterns))
    except Exception as error:
        raise SystemExit(
            f"error: {name} is not a folder, and the Hugging Face hub did not give it "
            f"({type(error).__name__}). Check --model."
        ) from None


def read(name: str, *model_types: str) -> Pretrained:
    """Exits with one line unless `name` holds a model of one of these types."""
    folder = locate(name, FILES)
    if missing := [pattern for pattern in FILES if not any(folder.glob(pattern))]:
        raise SystemExit(f"error: {name} lacks {', '.join(missing)}. Give --model one with them.")
    try:
        config = json.loads((file := folder / "config.json").read_bytes())
        if "model_type" not in config:
            refuse(config, "model_type", " or ".join(model_types))
        if config["model_type"] not in model_types:
            raise SystemExit(
                f"error: {name} is a {config['model_type']} model. Give --model one of the type "
                f"{' or '.join(model_types)}."
            )
        weights = {}
        for file in sorted(folder.glob(FILES[1])):
            weights |= {key.replace(".", "/"): x for key, x in load_file(file).items()}
        spec = json.loads((file := folder / "tokenizer.json").read_bytes())
        # Those two settings would cut or pad the whole text.
        tokenizer = Tokenizer.from_str(json.dumps(spec | {"truncation": None, "padding": None}))
        if hasattr(tokenizer, "compile"):  # From tokenizers 1.0 on, only the result can encode.
            tokenizer = tokenizer.compile()
    except Exception as error:  # Each of the three readers has errors of its own.
        raise SystemExit(f"error: {file} is damaged ({error!r:.80}). Download it again.") from None
    return Pretrained(name, config, weights, tokenizer)
