"""A Llama with random weights, in bf16 and in int4-g128 on torch's kernel and on nybble's.

    python bench/decode.py [--device cuda] [--shape llama-3-8b]

All three have the same weights, merged projections and a bf16 output layer. Each block is compiled,
and on a GPU a whole step is one CUDA graph.
"""

import argparse
import functools
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

import nybble
import nybble.torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
GROUP = 128
CONTEXT = 128
STEPS = 8  #: In each sample.
#: The batch, and the new tokens of each sequence.
CASES = {"decode, batch 1": (1, 1), "decode, batch 32": (32, 1), "prefill of 128": (1, CONTEXT)}


class Shape(NamedTuple):
    """Under the names of transformers' config."""

    num_hidden_layers: int
    hidden_size: int
    intermediate_size: int
    num_attention_heads: int
    num_key_value_heads: int
    vocab_size: int


SHAPES = {
    "llama-3-8b": Shape(32, 4096, 14336, 32, 8, 128256),
    "tiny": Shape(2, 128, 256, 4, 2, 256),
}


class Weight(NamedTuple):
    """scale * (code - 8)"""

    codes: Tensor  #: uint8 [N,K]
    scales: Tensor  #: bf16 [N,K/GROUP]


@functools.cache  # Every block gets its own copy of the same values.
def random_weight(n: int, k: int, device: torch.device) -> Weight:
    codes = torch.randint(1, 16, (n, k), dtype=torch.uint8, device=device)
    scales = (1 + torch.rand(n, k // GROUP, device=device)) / (13 * k**0.5)
    return Weight(codes, scales.bfloat16())


class Dense(nn.Module):
    def __init__(self, weight: Weight) -> None:
        super().__init__()
        values = (weight.codes.bfloat16() - 8) * weight.scales.repeat_interleave(GROUP, dim=1)
        self.weight = nn.Parameter(values)

    def forward(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.weight)


class TorchInt4(nn.Module):
    def __init__(self, weight: Weight) -> None:
        super().__init__()
        codes, inner_k_tiles = weight.codes, 8
        if codes.is_cuda:
            high_first = codes[:, 0::2] << 4 | codes[:, 1::2]
            packed = torch._convert_weight_to_int4pack(high_first, inner_k_tiles)
        else:
            packed = torch._convert_weight_to_int4pack_for_cpu(codes.int(), inner_k_tiles)
        self.packed = nn.Buffer(packed)
        scales = weight.scales.T
        self.scales = nn.Buffer(torch.stack([scales, torch.zeros_like(scales)], -1).contiguous())

    def forward(self, x: Tensor) -> Tensor:
        kernel = torch._weight_int4pack_mm if x.is_cuda else torch._weight_int4pack_mm_for_cpu
        return kernel(x.flatten(0, -2), self.packed, GROUP, self.scales).unflatten(0, x.shape[:-1])


class MergedMLP(nn.Module):
    def __init__(
        self, linear: Callable[[Weight], nn.Module], gate_up: Weight, down: Weight
    ) -> None:
        super().__init__()
        self.gate_up, self.down = linear(gate_up), linear(down)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.gate_up(x).chunk(2, dim=-1)
        y: Tensor = self.down(functional.silu(gate) * up)
        return y


@functools.cache
def quantized(weight: Weight, gated: bool = False) -> nybble.QuantizedMatrix:
    n, k = weight.codes.shape
    pairs = weight.codes[:, 0::2] | weight.codes[:, 1::2] << 4
    q = nybble.from_tensors(
        "matmul_nbits", B=pairs, scales=weight.scales, N=n, K=k, block_size=GROUP
    )
    return nybble.interleave(q[: n // 2], q[n // 2 :]) if gated else q


def nybble_linear(weight: Weight) -> nn.Module:
    return nybble.torch.Linear(quantized(weight), device=weight.codes.device)


def nybble_mlp(gate_up: Weight, down: Weight) -> nn.Module:
    parts = quantized(gate_up, gated=True), quantized(down)
    return nybble.torch.GatedMLP(*parts, device=down.codes.device)


class Contender(NamedTuple):
    linear: Callable[[Weight], nn.Module]
    mlp: Callable[[Weight, Weight], nn.Module]


CONTENDERS = {
    "bf16": Contender(Dense, functools.partial(MergedMLP, Dense)),
    "torch int4": Contender(TorchInt4, functools.partial(MergedMLP, TorchInt4)),
    "nybble": Contender(nybble_linear, nybble_mlp),
}


class Block(nn.Module):
    def __init__(self, shape: Shape, contender: Contender, device: torch.device) -> None:
        super().__init__()
        hidden, width = shape.hidden_size, shape.intermediate_size
        self.head_size = hidden // shape.num_attention_heads
        self.heads = [shape.num_attention_heads, *[shape.num_key_value_heads] * 2]
        self.qkv = contender.linear(random_weight(sum(self.heads) * self.head_size, hidden, device))
        self.out = contender.linear(random_weight(hidden, hidden, device))
        gate_up = random_weight(2 * width, hidden, device)
        self.mlp = contender.mlp(gate_up, random_weight(hidden, width, device))
        self.attention_norm, self.mlp_norm = (
            nn.RMSNorm(hidden, 1e-5, device=device, dtype=torch.bfloat16) for _ in range(2)
        )

    def forward(
        self, x: Tensor, update: Tensor, cos: Tensor, sin: Tensor, keys: Tensor, values: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The last tokens of the context, as two terms: their sum then joins the norm's kernel."""
        x, new = x + update, x.shape[1]
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (-1, self.head_size))
        q, k, v = qkv.transpose(1, 2).split(self.heads, dim=1)
        q, k = (t * cos + t.roll(self.head_size // 2, dims=-1) * sin for t in (q, k))
        keys[:, :, -new:], values[:, :, -new:] = k, v
        mixed = functional.scaled_dot_product_attention(
            q, keys, values, is_causal=new > 1, enable_gqa=True
        )
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x, self.mlp(self.mlp_norm(x))


def make_step(
    shape: Shape, batch: int, new: int, device: torch.device
) -> Callable[[list[Block]], Tensor]:
    """From tokens to the logits of the next. The rest of the model is the same for any blocks."""
    random = functools.partial(torch.randn, dtype=torch.bfloat16, device=device)
    hidden, head_size = shape.hidden_size, shape.hidden_size // shape.num_attention_heads
    embedding, head = random(shape.vocab_size, hidden), random(shape.vocab_size, hidden)
    cache = (batch, shape.num_key_value_heads, CONTEXT, head_size)
    caches = [(random(cache), random(cache)) for _ in range(shape.num_hidden_layers)]
    tokens = torch.randint(shape.vocab_size, (batch, new), device=device)
    nothing = embedding.new_zeros(batch, new, hidden)
    angles = random(new, head_size // 2)
    cos, sin = angles.cos().repeat(1, 2), torch.cat([-angles.sin(), angles.sin()], dim=1)

    def step(blocks: list[Block]) -> Tensor:
        x, update = functional.embedding(tokens, embedding), nothing
        for block, (keys, values) in zip(blocks, caches, strict=True):
            x, update = block(x, update, cos, sin, keys, values)
        last = x[:, -1] + update[:, -1]
        return functional.linear(functional.rms_norm(last, [hidden], eps=1e-5), head)

    return step


def captured(step: Callable[[], Tensor], device: torch.device) -> Callable[[], Tensor]:
    step()  # Compiles.
    if device.type != "cuda":
        return step
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        logits = step()

    def replay(step: object = step) -> Tensor:  # The graph holds only the addresses of its inputs.
        graph.replay()
        return logits

    return replay


def milliseconds(run: Callable[[], object], device: torch.device, repeats: int = 1) -> float:
    torch.get_device_module(device).synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        run()
    torch.get_device_module(device).synchronize()
    return (time.perf_counter() - start) * 1e3 / repeats


def report(
    runs: dict[str, dict[str, Callable[[], Tensor]]], device: torch.device, rounds: int
) -> None:
    """In each case the contenders take turns, and each figure is the median of its rounds."""
    print(f"{'':30}{'ms':>9}{'error':>8}  speed over")
    for case, contenders in runs.items():
        turns = [
            [milliseconds(run, device, STEPS) for run in contenders.values()] for _ in range(rounds)
        ]
        expected = contenders["bf16"]().float()
        times: dict[str, float] = {}
        for (name, run), samples in zip(contenders.items(), zip(*turns, strict=True), strict=True):
            taken = statistics.median(samples)
            error = float((run() - expected).norm() / expected.norm())
            ratios = ", ".join(f"{peer} {ms / taken:.2f}x" for peer, ms in times.items())
            print(f"{name:12}{case:18}{taken:9.3f}{error:8.3f}  {ratios}")
            times[name] = taken
            if not error < 0.1:
                raise SystemExit(f"{name} gives other logits than bf16")


@torch.no_grad()
@torch._dynamo.config.patch(recompile_limit=len(CONTENDERS) * len(CASES))
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default=DEVICE)
    parser.add_argument("--shape", choices=SHAPES, default="llama-3-8b")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--no-compile", action="store_true")
    args = parser.parse_args()
    shape, device = SHAPES[args.shape], args.device
    if device.type == "cuda":
        torch.cuda.set_device(device.index or 0)
    torch.manual_seed(0)

    steps = {case: make_step(shape, *size, device) for case, size in CASES.items()}
    runs: dict[str, dict[str, Callable[[], Tensor]]] = {case: {} for case in CASES}
    for name, contender in CONTENDERS.items():
        blocks = [Block(shape, contender, device) for _ in range(shape.num_hidden_layers)]
        for block in blocks:  # They share one compiled function.
            block.compile(fullgraph=True, dynamic=False, disable=args.no_compile)
        for case, step in steps.items():
            runs[case][name] = captured(functools.partial(step, blocks), device)
    report(runs, device, args.rounds)


if __name__ == "__main__":
    main()
