"""Fine-tunes a Llama-style model on a text file: LoRA adapters, or all of its weights."""

import json
import os
import shutil
from pathlib import Path
from typing import Any

import finetuning
import llama
import outputs
import pretrained
from corpus import read_text
from safetensors.flax import save_file

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# What transformers reads besides the weights.
COMPANIONS = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
]


def save(weights: dict[str, Any], path: Path) -> None:
    """Saves the weights under the names that the published model uses."""
    named = {
        ("" if name.startswith("lm_head") else "model.") + name.replace("/", "."): x
        for name, x in weights.items()
    }
    save_file(named, path, {"format": "pt"})


def read_companions(model: str) -> dict[str, bytes]:
    """Returns the files that go beside the merged weights."""
    folder = pretrained.locate(model, COMPANIONS)
    files = {name: (folder / name).read_bytes() for name in COMPANIONS if (folder / name).exists()}
    # Otherwise transformers would round the merged weights to the base's dtype as it loads them.
    config = json.loads(files["config.json"]) | {"dtype": "float32", "torch_dtype": "float32"}
    return files | {"config.json": json.dumps(config, indent=2).encode()}


def check_destinations(options: Any) -> None:
    """Exits before training if a result could not be written, or would overwrite an input."""
    if output := options.output:
        if output.is_dir() or not (output.parent.is_dir() and os.access(output.parent, os.W_OK)):
            raise SystemExit(f"error: cannot write {output}. Give --output a file in a folder.")
        if output.parent.resolve() == Path(options.model).resolve():
            raise SystemExit(
                "error: --output would spoil the model. Give a file in another folder."
            )
        if options.text and output.resolve() == options.text.resolve():
            raise SystemExit("error: --output would overwrite the text. Give it another file.")
    if options.merged:
        outputs.check_new_folder(options.merged, "--merged")
        for path in filter(None, (output, options.checkpoint)):
            if path.resolve().is_relative_to(options.merged.resolve()):
                raise SystemExit(f"error: --merged needs a folder of its own. Move {path} out.")


def main() -> None:
    parser = finetuning.make_parser(__doc__, MODEL, "mixed_bfloat16", steps=60)
    add = parser.add_argument
    add("--rank", type=int, default=8, help="of the LoRA adapters. 0 trains all weights instead.")
    add(
        "--base",
        choices=["int8", "mxfp8", "nvfp4", "mxfp4"],
        help="store the frozen layers so (QLoRA)",
    )
    add("--output", type=Path, metavar="FILE", help="write what was trained, as safetensors")
    add("--merged", type=Path, metavar="DIR", help="write the whole model, for transformers")
    options = parser.parse_args()
    if options.rank < 0:
        parser.error("--rank must be 0 or more")
    if options.base and not options.rank:
        parser.error("--base freezes the layers, so it needs adapters: give a --rank above 0")
    check_destinations(options)

    text = read_text(options.text)
    params, loss_fn, tokenizer = llama.load(options.model)
    companions = read_companions(options.model) if options.merged else {}
    data = finetuning.Data.of(text, tokenizer)
    if options.rank:
        params = llama.with_adapters(params, options.rank)
    if options.base:
        params = llama.with_quantized_layers(params, options.base)
    rate, trainable = (1e-3, "lora_") if options.rank else (5e-5, None)
    state = finetuning.finetune(loss_fn, params, data, rate, options, trainable)
    if options.output:
        with outputs.staged(options.output) as file:
            save({k: x for k, x in state.params.items() if (trainable or "") in k}, file)
        print(f"wrote what was trained to {options.output}")
    if options.merged:
        with outputs.staged(options.merged) as folder:
            folder.mkdir()
            save(llama.merged(state.params), folder / "model.safetensors")
            for name, content in companions.items():
                (folder / name).write_bytes(content)
            # safetensors lets only the owner read its file, which would lock a server out.
            shutil.copymode(folder / "config.json", folder / "model.safetensors")
        print(f"wrote the merged model to {options.merged}")


if __name__ == "__main__":
    main()
