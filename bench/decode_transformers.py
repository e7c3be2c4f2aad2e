"""Loading, prefill and `generate()` in transformers: a float model, and the same on nybble.

python bench/decode_transformers.py HuggingFaceTB/SmolLM2-135M-Instruct --format int4-g32
python bench/decode_transformers.py llama-3-8b
"""

import argparse
import json
import tempfile
import time
from functools import cache, partial
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import transformers

import nybble
import nybble.torch
from decode import CONTEXT, DEVICE, GROUP, SHAPES, milliseconds


def random_model(shape: str, device: torch.device) -> Any:
    config = transformers.AutoConfig.for_model("llama", **SHAPES[shape]._asdict())
    with device:
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


@cache
def random_gptq(n: int, k: int) -> dict[str, torch.Tensor]:
    return {
        "qweight": torch.randint(-(2**31), 2**31, (k // 8, n), dtype=torch.int32),
        "qzeros": torch.full((k // GROUP, n // 8), 0x77777777, dtype=torch.int32),
        "scales": ((1 + torch.rand(k // GROUP, n)) / (13 * k**0.5)).half(),
    }


def save_as_random_gptq(model: Any, folder: Path) -> None:
    """With a file for each weight, so that layers may be written from the same tensors."""
    files: dict[str, str] = {}
    for index, (name, weight) in enumerate(model.state_dict().items()):
        parts = random_gptq(*weight.shape) if name.endswith("_proj.weight") else {"weight": weight}
        tensors = {name.removesuffix("weight") + part: tensor for part, tensor in parts.items()}
        safetensors.torch.save_file(tensors, folder / f"{index}.safetensors")
        files |= dict.fromkeys(tensors, f"{index}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    method = {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "sym": True}
    config = model.config.to_dict() | {"quantization_config": method}
    (folder / "config.json").write_text(json.dumps(config))


def load(source: str, device: torch.device, **options: Any) -> Any:
    """Also reports what it took."""
    on_gpu = device.type == "cuda"
    if on_gpu:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_reserved(device)
    start = time.perf_counter()
    model = nybble.torch.from_pretrained(source, device, **options)
    packed = [m for m in model.modules() if isinstance(m, nybble.torch.PackedWeight)]
    size = sum(part.nbytes for part in (*packed, *model.parameters()))
    print(f"Loaded {size / 1e6:.0f} MB in {time.perf_counter() - start:.1f} s")
    if on_gpu:
        print(f"Peak on the GPU: {(torch.cuda.max_memory_reserved(device) - before) / size:.3f}x")
    return model


@torch.no_grad()
def report(models: dict[str, Any], device: torch.device, new: int, rounds: int) -> None:
    """The models take turns, and each figure is the best of its rounds."""
    prompt = torch.arange(3, 3 + CONTEXT, device=device)[None]

    def generate(model: Any, count: int) -> None:
        mask = torch.ones_like(prompt)
        lengths = {"min_new_tokens": count, "max_new_tokens": count}
        model.generate(prompt, attention_mask=mask, do_sample=False, **lengths)

    times: dict[tuple[str, int], list[float]] = {}
    for _ in range(rounds):
        for name, model in models.items():
            for count in (1, 1 + new):
                run = partial(generate, model, count)
                times.setdefault((name, count), []).append(milliseconds(run, device))
    print(f"{'':16}{f'prefill of {CONTEXT}, ms':>20}{'decode, ms a token':>22}")
    for name in models:
        prefill, whole = min(times[name, 1]), min(times[name, 1 + new])
        print(f"{name:16}{prefill:20.1f}{(whole - prefill) / new:22.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help=f"a float model, or for random weights: {', '.join(SHAPES)}")
    parser.add_argument("--device", type=torch.device, default=DEVICE)
    parser.add_argument("--format", default="int4-g128", help="to which a float model is rounded")
    parser.add_argument("--precision", default="exact")
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--cache", help="with 'static', transformers compiles the step on a GPU")
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=4)
    args = parser.parse_args()
    transformers.logging.disable_progress_bar()

    options = {"dtype": args.dtype, "precision": args.precision}
    if args.model in SHAPES:
        dense = random_model(args.model, args.device)
        with tempfile.TemporaryDirectory() as folder:
            save_as_random_gptq(dense, Path(folder))
            ours = load(folder, args.device, **options)
    else:
        dense = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=args.dtype)
        ours = load(args.model, args.device, format=args.format, **options)
    models = {"dense": dense.to(args.device, ours.dtype), "nybble": ours}
    for model in models.values():
        model.generation_config.cache_implementation = args.cache
    report(models, args.device, args.tokens, args.rounds)


if __name__ == "__main__":
    main()
