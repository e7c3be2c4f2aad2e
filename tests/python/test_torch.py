"""torch tensors on the CPU and on a GPU, and torch's streams, allocator and graphs."""

import numpy as np
import pytest
from reference import BOUNDS, as_float64, assert_close, gaussian, product

import nybble


@pytest.fixture
def tensor(torch):
    def make(*shape, dtype="float32", device="cpu"):
        return torch.from_numpy(gaussian(*shape)).to(device, getattr(torch, dtype))

    return make


@pytest.mark.parametrize("dtype", BOUNDS)
def test_the_main_job(device, torch, tensor, dtype):
    w = torch.nn.Parameter(tensor(128, 512, dtype=dtype, device=device))
    bias = torch.nn.Parameter(tensor(128, dtype=dtype, device=device))
    x = tensor(2, 3, 512, dtype=dtype, device=device)
    q = nybble.quantize(w, "int4-g128")
    assert q == nybble.quantize(as_float64(w).astype(np.float32), "int4-g128")
    y = nybble.matmul(x, nybble.pack(q, x.device), bias)
    assert (type(y), y.dtype, y.device) == (torch.Tensor, x.dtype, x.device)
    assert_close(y, product(x, q) + as_float64(bias), BOUNDS[dtype])


def test_any_memory_layout(device, tensor, q):
    p = nybble.pack(q, device)
    big = tensor(4, 5, 512, device=device)
    layouts = [big[..., 3:259], big[..., ::2], big[:, :3, :256], big[:0, :, :256]]
    for x in [*layouts, big[0, 0, :256].expand(3, 256)]:
        assert_close(nybble.matmul(x, p), product(x, q))


def test_out_and_out_dtype(device, torch, tensor, q):
    p, x = nybble.pack(q, device), tensor(4, 256, dtype="float16", device=device)
    y = nybble.matmul(x, p, out_dtype=torch.float32)
    assert y.dtype == torch.float32
    assert nybble.matmul(x, p, out=y, c=y) is y
    assert_close(y, 2 * product(x, q), BOUNDS["float16"])


def test_from_tensors(device, torch):
    codes = torch.full((2, 16), 0x22, dtype=torch.uint8, device=device)
    q = nybble.from_tensors(
        "nvfp4",
        codes=codes.view(torch.float4_e2m1fn_x2),
        scales=torch.tensor([[1.0, 3], [2, 4]], device=device).to(torch.float8_e4m3fn).T,
        global_scale=torch.tensor(0.5, device=device),
    )
    assert np.array_equal(q.dequantize(), np.repeat([[0.5, 1], [1.5, 2]], 16, axis=1))


def awq_parts(torch, device):
    torch.manual_seed(0)
    words = {"qweight": (256, 8), "qzeros": (2, 8)}
    parts = {name: torch.randint(2**31, shape, dtype=torch.int32) for name, shape in words.items()}
    parts["scales"] = torch.nn.Parameter(torch.randn(2, 64, dtype=torch.float16))
    return {name: part.to(device) for name, part in parts.items()}


@pytest.mark.parametrize("copy", [True, False])
def test_cuda_tensors_are_imported_and_packed_where_they_are(cuda, torch, copy):
    expected = nybble.from_tensors("awq", **awq_parts(torch, "cpu"))
    q = nybble.from_tensors("awq", copy=copy, **awq_parts(torch, cuda))
    assert (q.device, expected.device) == (cuda, "cpu")
    assert q == expected == nybble.pack(q, cuda).unpack() == nybble.pack(q).unpack()
    assert nybble.concatenate([q[:8], q[8:]]) == nybble.from_state(nybble.to_state(q)) == expected

    outs = [torch.empty(nybble.packed_size(q, cuda), dtype=torch.uint8, device=cuda) for _ in "ab"]
    nybble.pack(q, out=outs[0])
    nybble.pack(expected, out=outs[1])
    assert torch.equal(*outs)


def test_cuda_tensors_are_read_on_the_current_stream_and_may_change_afterwards(cuda, torch):
    parts = awq_parts(torch, cuda)
    expected = nybble.from_tensors("awq", **parts)
    late = torch.zeros_like(parts["qweight"])
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        late.copy_(parts["qweight"])
        q = nybble.from_tensors("awq", **parts | {"qweight": late})
        late.zero_()
    torch.cuda.synchronize()
    assert q == expected


def test_gradients_are_not_cut_in_silence(torch, tensor, q, p):
    x = tensor(4, 256).requires_grad_()
    for out in (None, tensor(4, 96)):
        with pytest.raises(nybble.Error, match="no_grad"):
            nybble.matmul(x, p, out=out)
    with torch.no_grad():
        assert_close(nybble.matmul(x, p), product(x, q))


@pytest.mark.parametrize("name", ["c", "out"])
def test_gradients_are_not_cut_through_the_other_operands(tensor, p, name):
    x, operand = tensor(4, 256), {name: tensor(4, 96).requires_grad_().exp()}
    with pytest.raises(nybble.Error, match=f"^{name} requires a gradient"):
        nybble.matmul(x, p, **operand)
    with pytest.raises(nybble.Error, match=f"^{name} requires a gradient"):
        nybble.grouped_matmul([nybble.Product(x, p, **operand)])


def test_gradients_are_not_cut_by_experts(torch, tensor, q):
    x, ids, weights = tensor(4, 256), torch.zeros(4, 1, dtype=torch.int32), tensor(4, 1)
    up, down = (nybble.pack_experts([w]) for w in (q, nybble.random_matrix("int4", (96, 96))))
    order, tracked = nybble.sort_by_expert(ids, 1), tensor(4, 96).requires_grad_()
    with pytest.raises(nybble.Error, match=r"^out requires a gradient"):
        nybble.expert_matmul(x, up, order, out=tracked)
    with pytest.raises(nybble.Error, match=r"^out requires a gradient"):
        nybble.mixture_of_experts(x, ids, weights, up, down, gated=False, out=tracked)
    with pytest.raises(nybble.Error, match=r"^outputs requires a gradient"):
        nybble.combine_experts(tracked, order, weights)


def test_a_lazily_negated_tensor_keeps_its_sign(torch, tensor, q, p):
    x = torch._neg_view(tensor(4, 256))
    assert_close(nybble.matmul(x, p), -product(tensor(4, 256), q))


def test_tensors_without_plain_memory_are_refused(tensor, p):
    for x in (tensor(4, 256, device="meta"), tensor(4, 256).to_sparse()):
        with pytest.raises(nybble.Error, match=r"^x "):
            nybble.matmul(x, p)


def test_cuda_weights_refuse_host_arrays(cuda, tensor, q, p):
    on_gpu = tensor(4, 256, device=cuda)
    with pytest.raises(nybble.Error, match="x is on cuda:0; expected cpu"):
        nybble.matmul(on_gpu, p)
    with pytest.raises(nybble.Error, match="bias is on cpu; expected cuda:0"):
        nybble.matmul(on_gpu, nybble.pack(q, cuda), tensor(96))


class OnlyDLPack:
    def __init__(self, tensor):
        self.__dlpack__ = tensor.__dlpack__
        self.__dlpack_device__ = tensor.__dlpack_device__


@pytest.mark.parametrize("wrap", [lambda x: x, OnlyDLPack], ids=["torch", "dlpack"])
def test_cuda_calls_follow_the_current_stream(cuda, torch, tensor, q, wrap):
    p, values = nybble.pack(q, cuda), tensor(4, 256, dtype="float16", device=cuda)
    x = torch.zeros_like(values)
    nybble.matmul(x, p)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        x.copy_(values)
        y = nybble.matmul(wrap(x), p)
        assert_close(torch.from_dlpack(y), product(values, q), BOUNDS["float16"])


@pytest.mark.parametrize("m", [1, 40, 300])
@pytest.mark.parametrize("format", ["int4-g128", "q4_k"])
def test_cuda_graphs_replay_with_new_values(cuda, torch, tensor, format, m):
    first, second = (nybble.random_matrix(format, (256, 4096), seed) for seed in (1, 2))
    memory = torch.empty(nybble.packed_size(first, cuda), dtype=torch.uint8, device=cuda)
    p = nybble.pack(first, out=memory)
    x = torch.zeros(m, 4096, dtype=torch.bfloat16, device=cuda)
    alpha = torch.ones(1, device=cuda)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = nybble.matmul(x, p, alpha=alpha)

    x.copy_(tensor(m, 4096))
    graph.replay()
    assert_close(y, product(x, first), BOUNDS["bfloat16"])
    nybble.pack(second, out=memory)
    alpha.fill_(2)
    graph.replay()
    assert_close(y, 2 * product(x, second), BOUNDS["bfloat16"])
