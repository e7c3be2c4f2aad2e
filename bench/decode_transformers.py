"""Loading, prefill and plain `generate()` in transformers: a float model, and the same on nybble.

python bench/decode_transformers.py HuggingFaceTB/SmolLM2-135M-Instruct --format int4-g32
python bench/decode_transformers.py llama-3-8b --dtype bfloat16
"""

import argparse
import tempfile
import time
from functools import partial
from typing import Any

import torch
import transformers

import nybble
import nybble.torch
from decode import CONTEXT, DEVICE, SHAPES, milliseconds


def save_random_model(shape: str, folder: str, device: torch.device) -> None:
    config = transformers.AutoConfig.for_model("llama", **SHAPES[shape]._asdict())
    with device:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)


def load(source: str, device: torch.device, **options: Any) -> Any:
    """Also reports what it took."""
    on_gpu = device.type == "cuda"
    before = torch.cuda.memory_allocated(device) if on_gpu else 0
    if on_gpu:
        torch.cuda.reset_peak_memory_stats(device)
    start = time.perf_counter()
    model = nybble.torch.from_pretrained(source, device, **options)
    packed = [m for m in model.modules() if isinstance(m, nybble.torch.PackedWeight)]
    size = sum(part.nbytes for part in (*packed, *model.parameters()))
    print(f"Loaded {size / 1e6:.0f} MB in {time.perf_counter() - start:.1f} s")
    if on_gpu:
        print(f"Peak on the GPU: {(torch.cuda.max_memory_allocated(device) - before) / size:.3f}x")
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
                times.setdefault((name, count), []).extend(milliseconds(run, device, 1))
    print(f"{'':16}{f'prefill of {CONTEXT}, ms':>20}{'decode, ms a token':>22}")
    for name in models:
        prefill, whole = min(times[name, 1]), min(times[name, 1 + new])
        print(f"{name:16}{prefill:20.1f}{(whole - prefill) / new:22.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help=f"a float model, or for random weights: {', '.join(SHAPES)}")
    parser.add_argument("--device", type=torch.device, default=DEVICE)
    parser.add_argument("--format", default="int4-g128")
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=4)
    args = parser.parse_args()
    transformers.logging.disable_progress_bar()

    with tempfile.TemporaryDirectory() as folder:
        source = folder if args.model in SHAPES else args.model
        if args.model in SHAPES:
            save_random_model(args.model, folder, args.device)
        dense = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=args.dtype)
        models = {"dense": dense.to(args.device)}
        for precision in ("exact", "fast"):
            options = {"format": args.format, "dtype": args.dtype, "precision": precision}
            models[f"nybble, {precision}"] = load(source, args.device, **options)
        report(models, args.device, args.tokens, args.rounds)


if __name__ == "__main__":
    main()
