"""What each rank of test_distributed.py runs, under torchrun: ranks.py CHECKPOINT DEVICE"""

import os
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from samples import BOUNDS, code_in, error, mixture

import nybble
from nybble.torch.distributed import ColumnParallelLinear, ExpertParallel, RowParallelLinear

folder, device = sys.argv[1:]
(page,) = code_in("distributed.md")
# The page's code starts the process group, which is kept for the rest.
exec(page.replace("dist.destroy_process_group()", ""), {})

torch.manual_seed(0)
ranks = dist.get_world_size()
checkpoint = nybble.load(folder)
dense = {name: w.double() for name, w in load_file(f"{folder}/dense/model.safetensors").items()}
UP, DOWN = "model.layers.0.mlp.up_proj", "model.layers.0.mlp.down_proj"
(WIDTH, HIDDEN), EXPERTS = dense[UP].shape, 5


def uneven(size):
    """Cuts that fall inside groups and inside words."""
    return [0, *(1 + size * rank // (ranks + 2) for rank in range(1, ranks)), size]


def check(layer, reference, *inputs):
    """The result with and without autograd, and the gradients of the float inputs."""
    here, wide = [], []
    for t in inputs:
        floats = t.is_floating_point()
        here.append(t.detach().to(device).requires_grad_(floats))
        wide.append(t.double().requires_grad_() if floats else t)
    y, expected = layer(*here), reference(*wide)
    with torch.no_grad():
        assert max(error(y, expected), error(layer(*here), expected)) <= 1e-5
    weighting = torch.randn_like(expected)
    y.backward(weighting.to(y))
    expected.backward(weighting)
    assert all(
        error(a.grad, b.grad) <= 1e-5 for a, b in zip(here, wide, strict=True) if b.requires_grad
    )


def check_linear_layers(cuts):
    up_bias, down_bias = torch.randn(WIDTH), torch.randn(HIDDEN)
    up, down = checkpoint.stored(UP), checkpoint.stored(DOWN)
    options = {"cuts": cuts, "device": device}
    column = ColumnParallelLinear(up, up_bias, **options)
    row = RowParallelLinear(down, down_bias, **options)
    assert column.shard.out_features == row.shard.shape[1] == row.end - row.begin
    check(column, lambda x: x @ dense[UP].T + up_bias, torch.randn(2, 3, HIDDEN))
    check(row, lambda x: x @ dense[DOWN].T + down_bias, torch.randn(2, 3, WIDTH))
    x = torch.randn(9, WIDTH).bfloat16()
    assert error(row(x.to(device)), x.double() @ dense[DOWN].T + down_bias) <= BOUNDS[x.dtype]
    with torch.autocast(device, x.dtype):
        assert torch.equal(row(x.to(device).float()), row(x.to(device)))
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
        row(x.to(device).requires_grad_()).sum().backward()
    assert [call.args[0].dtype for call in all_reduce.call_args_list] == [torch.float32] * 2

    mlp = torch.nn.Sequential(
        ColumnParallelLinear(checkpoint[UP], gather_output=False, **options),
        torch.nn.ReLU(),
        RowParallelLinear(checkpoint[DOWN], input_is_parallel=True, **options),
    )
    check(mlp, lambda x: (x @ dense[UP].T).relu() @ dense[DOWN].T, torch.randn(4, HIDDEN))
    return torch.nn.Sequential(column, row)


def check_experts(cuts):
    names = [[f"experts.{e}.{w}" for e in range(EXPERTS)] for w in ("gate", "up", "down")]
    gate, up, down = ([checkpoint.stored(name) for name in stack] for stack in names)
    stacks = [torch.stack([dense[name] for name in stack]) for stack in names]
    layer = ExpertParallel(list(zip(gate, up, strict=True)), down, cuts=cuts, device=device)
    assert layer.shard.num_experts == layer.end - layer.begin
    for choices in (EXPERTS, 2):  # With 2, the last rank gets no token.
        weights, ids = torch.rand(7, choices).topk(2)
        check(layer, lambda *args: mixture(*args, *stacks), torch.randn(7, HIDDEN), ids, weights)


check_linear_layers(None)
model = check_linear_layers(uneven(WIDTH))
check_experts(None)
check_experts(uneven(EXPERTS))
with pytest.raises(nybble.Error, match=rf"the cuts are \[0, 5\]; expected {ranks + 1} that rise"):
    RowParallelLinear(checkpoint[DOWN], cuts=[0, 5])
if ranks <= 2:
    x = torch.randn(3, HIDDEN, device=device)
    assert torch.equal(torch.compile(model, fullgraph=True, backend="aot_eager")(x), model(x))
print("this rank passed", flush=True)
dist.destroy_process_group()
# torch._dynamo keeps the group, so gloo's threads live on. One that frees its last tensor while
# Python shuts down aborts the process, with or without nybble.
os._exit(0)
