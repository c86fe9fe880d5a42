"""Fine-tunes a Llama-style model on a text file: LoRA adapters, or all of its weights."""

import os
from pathlib import Path
from typing import Any

import finetuning
import llama
from corpus import read_text
from safetensors.flax import save_file

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def write(weights: dict[str, Any], path: Path) -> None:
    """With the names that the published model uses. The file appears only once it is whole."""
    named = {
        ("" if name.startswith("lm_head") else "model.") + name.replace("/", "."): x
        for name, x in weights.items()
    }
    save_file(named, partial := path.with_name(f"{path.name}.partial"), {"format": "pt"})
    partial.replace(path)
    print(f"wrote {len(named)} arrays to {path}")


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
    options = parser.parse_args()
    if options.rank < 0:
        parser.error("--rank must be 0 or more")
    if options.base and not options.rank:
        parser.error("--base freezes the layers, so it needs adapters: give a --rank above 0")
    if options.output and (
        options.output.is_dir() or not os.access(options.output.parent, os.W_OK)
    ):
        raise SystemExit(f"error: cannot write {options.output}. Give --output a file in a folder.")

    if options.output and options.output.parent.resolve() == Path(options.model).resolve():
        raise SystemExit("error: --output would spoil the model. Give a file in another folder.")

    text = read_text(options.text)
    params, loss_fn, tokenizer = llama.load(options.model)
    data = finetuning.Data.of(text, tokenizer)
    if options.rank:
        params = llama.with_adapters(params, options.rank)
    if options.base:
        params = llama.with_quantized_layers(params, options.base)
    rate, trainable = (1e-3, "lora_") if options.rank else (5e-5, None)
    state = finetuning.finetune(loss_fn, params, data, rate, options, trainable)
    if options.output:
        write({k: x for k, x in state.params.items() if (trainable or "") in k}, options.output)


if __name__ == "__main__":
    main()
