"""The layers and their operators: values, gradients, tracing, moving and saving."""

import copy
import io
import pickle
import threading
from functools import partial

import pytest
import safetensors.torch
import torch
from samples import BOUNDS, dense, error, gptq, mixture
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional

import nybble
from nybble.torch import Experts, GatedMLP, Linear, quantize_
from nybble.torch._ops import decode_by_multiplying

N, K = 96, 160


def matrix(format="int4-g32", shape=(N, K)):
    if format == "act-order":
        return nybble.from_tensors("gptq", **gptq(*shape)[0])
    return nybble.quantize(torch.randn(shape) / shape[1] ** 0.5, format)


def experts_and_weights(formats=("int4-g32",) * 4, **options):
    gate, up = ([matrix(format, (64, K)) for format in formats] for _ in range(2))
    down = [matrix(format, (K, 64)) for format in formats]
    layer = Experts([*map(nybble.interleave, gate, up)], down, **options)
    return layer, [torch.stack([*map(dense, stack)]) for stack in (gate, up, down)]


def routed(tokens=9, device="cpu"):
    weights, ids = torch.rand(tokens, 4, device=device).topk(2)
    return torch.randn(tokens, K, device=device), ids, weights


def gradients(function, *inputs):
    """The result, and the gradient of each float input, for a fixed weighting of the result."""
    inputs = [t.detach().requires_grad_(t.is_floating_point()) for t in inputs]
    y = function(*inputs)
    y.backward(torch.linspace(-1, 2, y.numel()).reshape(y.shape).to(y))
    return [y, *(t.grad for t in inputs if t.requires_grad)]


def assert_same_gradients(layer, reference, *inputs, bound=1e-5):
    wide = [t.cpu().double() if t.is_floating_point() else t.cpu() for t in inputs]
    for found, expected in zip(gradients(layer, *inputs), gradients(reference, *wide), strict=True):
        assert error(found, expected) <= bound


@pytest.mark.parametrize("dtype", BOUNDS)
@pytest.mark.parametrize("shape", [(K,), (1, K), (2, 70, K)])
def test_linear_multiplies(device, dtype, shape):
    q, bias, x = matrix(), torch.randn(N), torch.randn(shape).to(dtype)
    y = Linear(q, bias, device=device)(x.to(device))
    assert (y.dtype, y.device) == (dtype, device)
    assert error(y, x.double() @ dense(q).T + bias) <= BOUNDS[dtype]


@pytest.mark.parametrize("format", ["int4-g32", "nvfp4", "act-order"])
def test_gradients_reach_the_input_and_the_bias(device, format):
    q, bias = matrix(format), nn.Parameter(torch.randn(N))
    layer = Linear(q, bias, device=device)
    wide = nn.Parameter(bias.detach().double())
    x = torch.randn(2, 3, K, device=device)
    assert_same_gradients(layer, lambda x: x @ dense(q).T + wide, x)
    assert error(layer.bias.grad, wide.grad) <= 1e-6


def test_a_gpu_decodes_by_multiplying(device):
    q = matrix("act-order", (24, 1056))
    weight = Linear(q, device=device).weight
    assert error(decode_by_multiplying(weight.packed, str(q.spec), torch.float32), dense(q)) < 1e-6


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("silu", functional.silu),
        ("relu", functional.relu),
        ("gelu", functional.gelu),
        ("gelu_tanh", partial(functional.gelu, approximate="tanh")),
    ],
)
def test_gated_mlp(device, name, function):
    gate, up, down, bias = matrix(), matrix(), matrix(shape=(K, N)), torch.randn(2 * N)
    mlp = GatedMLP(nybble.interleave(gate, up), down, name, bias, device=device)

    def reference(x):
        hidden = function(x @ dense(gate).T + bias[0::2]) * (x @ dense(up).T + bias[1::2])
        return hidden @ dense(down).T

    x, seen = torch.randn(5, K, device=device), []
    assert_same_gradients(mlp, reference, x)
    mlp.up_proj.register_forward_hook(lambda module, args, y: seen.append(y))
    assert_same_gradients(mlp, reference, x)
    assert error(seen[0], x.cpu().double() @ dense(up).T + bias[1::2]) <= 1e-5


@pytest.mark.parametrize("kind", ["linear", "mlp"])
def test_a_norm_in_the_same_call(device, kind):
    layer, (x,) = layer_and_inputs(kind, device)

    def apart(x, weight):
        return layer(x * (weight + 1) / (x.square().mean(-1, keepdim=True) + 0.1).sqrt())

    def fused(x, weight):
        return layer(x, norm=nybble.RmsNorm(weight, 0.1, weight_offset=1))

    inputs = x, torch.randn(K, device=device)
    for function in (fused, torch.compile(fused, fullgraph=True, backend="aot_eager")):
        for found, expected in zip(
            gradients(function, *inputs), gradients(apart, *inputs), strict=True
        ):
            assert error(found, expected) <= 1e-5


@pytest.mark.parametrize("formats", [("nvfp4",) * 4, ("int4-g32", "int8", "nf4", "act-order")])
def test_experts(device, formats):
    layer, stacks = experts_and_weights(formats, device=device)
    x, ids, weights = routed(device=device)
    expected = mixture(x.cpu().double(), ids.cpu(), weights.cpu().double(), *stacks)
    assert error(layer(x, ids, weights), expected) <= 1e-5
    assert_same_gradients(layer, lambda *inputs: mixture(*inputs, *stacks), x, ids, weights)
    assert layer(x[:0], ids[:0], weights[:0]).shape == (0, K)


def test_experts_take_batches_with_gradients_too():
    layer, inputs = experts_and_weights()[0], routed(tokens=6)
    batched = gradients(layer, *(t.unflatten(0, (2, 3)) for t in inputs))
    for found, expected in zip(batched, gradients(layer, *inputs), strict=True):
        assert torch.equal(found, expected.unflatten(0, (2, 3)))


@pytest.mark.parametrize("assign", [False, True])
def test_an_expert_map_survives_the_meta_device(assign):
    layer, empty = (
        experts_and_weights(expert_map=[2, -1, 0, 1], device=device)[0]
        for device in ("cpu", "meta")
    )
    if not assign:
        empty.to_empty(device="cpu")
    empty.load_state_dict(layer.state_dict(), assign=assign)
    inputs = routed()
    assert torch.equal(empty(*inputs), layer(*inputs))


@pytest.mark.parametrize("kind", ["linear", "mlp", "experts"])
def test_autocast_chooses_the_type(device, kind):
    layer, (x, *others) = layer_and_inputs(kind, device)
    expected = gradients(lambda x: layer(x.bfloat16(), *others), x)
    for function in (layer, torch.compile(layer, fullgraph=True, backend="aot_eager")):
        with torch.autocast(device.type, torch.bfloat16):
            assert torch.equal(function(x, *others), layer(x.bfloat16(), *others))
    with torch.autocast(device.type, torch.bfloat16):
        found = gradients(lambda x: layer(x, *others), x)
    assert [t.dtype for t in found] == [torch.bfloat16, torch.float32]
    assert all(map(torch.equal, found, expected))


def test_autocast_narrows_after_the_norm(device):
    layer, (x,) = layer_and_inputs("linear", device)
    norm = nybble.RmsNorm(torch.ones(K, device=device))
    with torch.autocast(device.type, torch.float16):
        y = layer(1e6 * x, norm)
    assert error(y, layer(x, norm)) <= BOUNDS[y.dtype]


@pytest.mark.parametrize("format", ["nvfp4", "mxfp8"])
def test_activations_are_rounded_too(device, format):
    model = quantize_(nn.Sequential(nn.Linear(K, N, False, device)), format, activations=format)
    x, weight = torch.randn(7, K, device=device), model[0].weight.dequantize()
    rounded = torch.from_numpy(nybble.quantize_activations(x, format).dequantize()).to(device)
    assert error(model(x), rounded @ weight.T) <= 2e-3 < error(model(x), x @ weight.T)
    assert error(gradients(model, x)[1], gradients(lambda x: x @ weight.T, x)[1]) <= 1e-5
    assert model(x.bfloat16()).dtype == torch.bfloat16


def test_operators_are_registered_rightly(device):
    weight = Linear(matrix(), device=device).weight
    x, bias = (torch.randn(shape, device=device, requires_grad=True) for shape in ((3, K), (N,)))
    arguments = x, weight.packed, weight.specs[0], bias, "exact", None, "silu", True
    checks = ("test_schema", "test_autograd_registration", "test_faketensor")
    torch.library.opcheck(torch.ops.nybble.linear.default, arguments, test_utils=checks)
    arguments = weight.packed, weight.specs[0], x.dtype
    torch.library.opcheck(torch.ops.nybble.dequantize.default, arguments, test_utils=checks)


def test_compiles_as_one_graph(device):
    mlp = GatedMLP(matrix(shape=(2 * N, K)), matrix(shape=(K, N)), device=device)
    model = nn.Sequential(mlp, Linear(matrix(), torch.randn(N), device=device))
    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    for rows in (3, 70):
        x = torch.randn(rows, K, device=device)
        assert torch.equal(compiled(x), model(x))
    # Inductor checks strides, and takes long over a CPU's code.
    backend = "inductor" if x.is_cuda else "aot_eager"
    traced = torch.compile(model, fullgraph=True, backend=backend)
    for found, expected in zip(gradients(traced, x), gradients(model, x), strict=True):
        assert error(found, expected) <= 1e-6

    experts, inputs = experts_and_weights(device=device)[0], routed(device=device)
    assert torch.equal(torch.compile(experts, fullgraph=True)(*inputs), experts(*inputs))


def test_cuda_graphs_will_not_copy_the_weights():
    """They copy every input of a compiled graph that is not marked as staying where it is."""
    marks = []

    def backend(graph, inputs):
        for node in graph.graph.find_nodes(op="placeholder"):
            if getattr(node.meta["example_value"], "dtype", None) == torch.uint8:
                marks.append(node.meta["tensor_dict"].get("_dynamo_static_input_type"))
        return graph

    torch.compile(nn.Sequential(Linear(matrix())), fullgraph=True, backend=backend)(torch.ones(K))
    assert marks == ["unguarded"]


@pytest.mark.parametrize(
    "trace",
    [
        lambda layer, x: make_fx(layer)(x),
        lambda layer, x: torch.export.export(layer, (x,)).module(),
        pytest.param(
            lambda layer, x: torch.jit.trace(lambda x: layer(x), x),
            marks=pytest.mark.skipif(
                not hasattr(torch.jit, "trace"), reason="torch has dropped it"
            ),
        ),
    ],
    ids=["make_fx", "export", "jit"],
)
def test_tracers_see_the_product(trace):
    layer, (first, second) = Linear(matrix()), torch.randn(2, 3, K)
    assert torch.equal(trace(layer, first)(second), layer(second))


def test_vmap_and_the_meta_device_see_it_too():
    layer, x = Linear(matrix()), torch.randn(3, 2, K)
    assert error(torch.vmap(layer)(x), layer(x)) <= 1e-6
    assert layer.to("meta")(x.to("meta")).shape == (3, 2, N)


def through_torch_save(thing, **options):
    file = io.BytesIO()
    torch.save(thing, file)
    return torch.load(io.BytesIO(file.getvalue()), **options)


def layer_and_inputs(kind, device, format="nvfp4"):
    x, ids, weights = routed(device=device)
    if kind == "experts":
        return experts_and_weights((format,) * 4, device=device)[0], (x, ids, weights)
    if kind == "mlp":
        parts = matrix(format, (2 * N, K)), matrix(format, (K, N))
        return GatedMLP(*parts, device=device), (x,)
    return Linear(matrix(format), torch.randn(N), device=device), (x,)


@pytest.mark.parametrize("kind", ["linear", "mlp", "experts"])
def test_copies_have_the_same_values_and_their_own_memory(device, kind):
    layer, inputs = layer_and_inputs(kind, device)
    y, state = layer(*inputs), through_torch_save(layer.state_dict())
    copies = [
        copy.deepcopy(layer),
        pickle.loads(pickle.dumps(layer)),
        through_torch_save(layer, weights_only=False),
        copy.deepcopy(layer).cpu().to(device).double().float().share_memory(),
    ]
    for format, place in [("nvfp4", device), ("act-order", device), ("nf4", "meta")]:
        copies.append(layer_and_inputs(kind, device, format)[0].to(place))
        if place == "meta":
            copies[-1].to_empty(device=device)
        copies[-1].load_state_dict(safetensors.torch.load(safetensors.torch.save(state)))

    layer.load_state_dict(layer_and_inputs(kind, device)[0].state_dict())
    assert not torch.equal(layer(*inputs), y)
    for other in copies:
        assert torch.equal(other(*inputs), y)


def test_the_state_is_the_canonical_form(device):
    q = matrix("act-order")
    state = Linear(q, device=device).state_dict()
    assert {name: t.tolist() for name, t in state.items()} == {
        f"weight.{name}": array.tolist() for name, array in nybble.to_state(q).items()
    }
    empty = Linear(matrix(), device="meta")
    empty.load_state_dict(state, assign=True)
    assert empty.weight.unpack() == q


def test_a_state_that_does_not_fit_is_refused():
    layer = Linear(matrix())
    with pytest.raises(RuntimeError, match=r"shape is \(8, 160\); expected \(96, 160\)"):
        layer.load_state_dict(Linear(matrix(shape=(8, K))).state_dict())
    with pytest.raises(RuntimeError, match=r"Missing.*weight\.codes"):
        layer.load_state_dict(nn.Linear(K, N, bias=False).state_dict())
    with pytest.raises(RuntimeError, match=r"Unexpected.*down_proj\.4\.codes"):
        experts_and_weights()[0].load_state_dict(experts_and_weights(("nf4",) * 5)[0].state_dict())


def test_torch_sets_the_threads():
    layer, before, counts = Linear(matrix()), torch.get_num_threads(), []

    def count():
        layer(torch.ones(K))
        counts.append(nybble.num_threads())

    for threads in (1, 3):
        torch.set_num_threads(threads)
        count()
        (other := threading.Thread(target=count)).start()
        other.join()
    torch.set_num_threads(before)
    assert counts == [1, 1, 3, 3]


def test_quantize_swaps_what_it_should(device):
    shared = nn.Linear(K, K)
    encoder = nn.TransformerEncoderLayer(K, 4, 64, batch_first=True)
    model = nn.Sequential(
        nn.Embedding(N, K), shared, encoder, shared, nn.Linear(K, K), nn.Linear(K, N)
    )
    model[5].weight = model[0].weight
    reference = copy.deepcopy(model.to(device).eval())
    assert quantize_(model, "int4-g32", keep_float=["4"]) is model

    swapped = {name: m for name, m in model.named_modules() if isinstance(m, Linear)}
    assert list(swapped) == ["1", "2.linear1", "2.linear2"]
    assert model[3] is model[1]
    for name, layer in swapped.items():
        reference.get_submodule(name).weight.data = layer.weight.dequantize()
    tokens = torch.randint(N, (2, 5), device=device)
    with torch.no_grad():
        assert error(model(tokens), reference(tokens)) <= 1e-5


@pytest.mark.parametrize(
    "alter",
    [
        lambda layer: layer.register_forward_pre_hook(lambda module, args: 2 * args[0]),
        lambda layer: layer.register_forward_hook(lambda module, args, y: 2 * y),
        lambda layer: layer.register_full_backward_hook(lambda module, dx, dy: None),
        lambda layer: setattr(layer, "forward", torch.relu),
        nn.utils.weight_norm,
    ],
)
def test_quantize_refuses_an_altered_layer_before_it_swaps_any(alter):
    model = nn.Sequential(nn.Linear(K, K), nn.Linear(K, K))
    alter(model[1])
    with pytest.raises(nybble.Error, match=r"layer '1' has a hook .* keep_float"):
        quantize_(model, "int8")
    assert type(model[0]) is nn.Linear
    assert [*map(type, quantize_(model, "int8", keep_float="1"))] == [Linear, nn.Linear]


def test_a_fused_projection_may_get_a_forward_of_its_own():
    mlp, (x,) = layer_and_inputs("mlp", "cpu")
    mlp.up_proj.forward = lambda x: x.new_zeros(len(x), N)
    assert not mlp(x).any()


def test_a_weight_serves_only_as_a_factor():
    layer, x = Linear(matrix(), torch.randn(N)), torch.randn(K)
    assert torch.equal(functional.linear(x, layer.weight, layer.bias), layer(x))
    for columns in (x, torch.randn(2, K, 3)):
        assert error(layer.weight @ columns, layer.weight.dequantize() @ columns) <= 1e-5
    with pytest.raises(nybble.Error, match="matmul got a quantized weight"):
        torch.matmul(layer.weight, x)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Linear(torch.ones(N, K)), "of type Tensor; expected a QuantizedMatrix"),
        (lambda: Linear(matrix(), torch.ones(K)), r"bias has shape \(160,\); expected \(96,\)"),
        (lambda: Linear(matrix(), precision="quick"), "precision is 'quick'"),
        (lambda: Linear(matrix(), activations="int4"), "int4"),
        (lambda: Linear(matrix())(torch.ones(N)), r"x has shape \(96,\); expected \(160,\)"),
        (lambda: Linear(matrix())(torch.ones(K).double()), "x holds float64"),
        (lambda: GatedMLP(matrix(), matrix()), "gate_up has 96 rows; expected 320"),
        (lambda: GatedMLP(matrix(), matrix(), "tanh"), "activation is 'tanh'"),
        (lambda: Experts([matrix()], [matrix()]), "expected 1 of 320 or 160"),
        (lambda: quantize_(nn.Linear(K, N), "nf4"), "model is a single layer"),
        (lambda: quantize_(nn.ReLU(), "nf4"), "no float linear layer"),
        (lambda: quantize_(nn.Sequential(nn.Linear(K, N)), "int1"), "unknown format 'int1'"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(nybble.Error, match=message):
        call()


@pytest.mark.parametrize("kind", ["linear", "mlp", "experts"])
def test_cuda_graph_replays_with_new_inputs_and_weights(cuda, kind):
    (layer, inputs), (other, others) = (layer_and_inputs(kind, cuda) for _ in range(2))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = layer(*inputs)
    for static, new in zip(inputs, others, strict=True):
        static.copy_(new)
    layer.load_state_dict(other.state_dict())
    graph.replay()
    assert error(y, other(*others)) <= 1e-6


@pytest.mark.parametrize("rows", [1, 40, 300])
@pytest.mark.parametrize("format", ["int4-g128", "act-order", "nvfp4"])
def test_cuda_tensor_cores_keep_their_workspace_in_a_graph(cuda, format, rows):
    """The other tests' layers are too small for tensor cores. The norm needs a workspace."""
    q = matrix(format, (328, 1152))
    layer, x = Linear(q, device=cuda), torch.randn(rows, 1152, device=cuda).bfloat16()
    bound = BOUNDS[x.dtype]
    assert_same_gradients(layer, lambda x: x @ dense(q).T, x, bound=2 * bound)

    norm, graph = nybble.RmsNorm(torch.randn(1152, device=cuda)), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = layer(x, norm)
    torch.cuda.empty_cache()
    bystanders = [torch.zeros_like(x) for _ in range(8)]
    x.normal_()
    graph.replay()
    assert torch.equal(y, layer(x, norm))
    assert not any(t.any() for t in bystanders)


def test_cuda_graphs_of_the_compiler(cuda):
    layer, _ = layer_and_inputs("mlp", cuda)
    compiled = torch.compile(layer, fullgraph=True, mode="reduce-overhead")
    for x in torch.randn(4, 2, K, dtype=torch.bfloat16, device=cuda):
        assert torch.equal(compiled(x), layer(x))


def test_cuda_calls_follow_the_current_stream(cuda):
    layer, (values,) = layer_and_inputs("linear", cuda)
    x, expected = torch.zeros_like(values), layer(values)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        x.copy_(values)
        assert torch.equal(layer(x), expected)


@pytest.mark.parametrize("kind", ["linear", "mlp"])
def test_cuda_passes_do_not_wait_for_the_gpu(cuda, kind):
    layer, (x,) = layer_and_inputs(kind, cuda)
    x.requires_grad_()
    for _ in range(2):  # CUDA may wait as it loads a kernel, the first time.
        torch.cuda.synchronize()
        torch.cuda._sleep(500_000_000)
        torch.autograd.grad(layer(x).sum(), x)
    assert not torch.cuda.current_stream().query()


def test_cuda_layer_loads_on_the_cpu(cuda):
    layer, (x,) = layer_and_inputs("linear", cuda)
    on_cpu = through_torch_save(layer, weights_only=False, map_location="cpu")
    assert error(on_cpu(x.cpu()), layer(x)) <= 1e-5
