"""Block-scaled arrays, groups and experts."""

import ml_dtypes
import numpy as np
import pytest

import nybble

FORMATS = ["nvfp4", "mxfp4", "mxfp6", "mxfp8", "fp8", "fp8-g128"]


def gaussian(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def distance(y, expected):
    return np.linalg.norm(np.asarray(y, np.float64) - expected) / np.linalg.norm(expected)


def product(x, w):
    return x.astype(np.float64) @ w.astype(np.float64).T


@pytest.mark.parametrize("format", FORMATS)
def test_every_way_to_give_both_sides_quantized(format):
    x, w = gaussian(2, 5, 161), gaussian(40, 161, seed=1)
    xq = nybble.quantize_activations(x, format, swizzled="x" in format)
    q = nybble.quantize(w, format)
    assert xq.shape == x.shape
    assert distance(xq.dequantize(), x) < 0.15
    expected = product(xq.dequantize(), q.dequantize())
    for weights in (nybble.pack(q), q):
        assert distance(nybble.matmul(xq, weights), expected) < 1e-5
        assert distance(nybble.matmul(xq.to_matrix(), weights), expected.reshape(10, 40)) < 1e-5
    wq = nybble.quantize_activations(w, format)
    assert distance(nybble.matmul(x, wq), product(x, wq.dequantize())) < 1e-5


def test_any_quantized_matrix_may_be_x():
    x, q = nybble.quantize(gaussian(8, 64), "int8"), nybble.random_matrix("q4_0", (40, 64))
    y = nybble.matmul(x, nybble.pack(q))
    assert distance(y, product(x.dequantize(), q.dequantize())) < 1e-5


def test_the_default_global_scale_suits_any_size():
    for size in (1e-6, 1e6):
        x = gaussian(4, 64) * size
        assert distance(nybble.quantize_activations(x, "nvfp4").dequantize(), x) < 0.15


def test_a_result_has_the_type_that_x_had():
    x = nybble.quantize_activations(gaussian(3, 64).astype(ml_dtypes.bfloat16), "mxfp4")
    p = nybble.pack(nybble.random_matrix("mxfp4", (8, 64)))
    assert nybble.matmul(x, p).dtype == ml_dtypes.bfloat16
    assert nybble.matmul(x, p, out_dtype="f16").dtype == np.float16


def test_one_product_feeds_the_next():
    x = gaussian(6, 64)
    first, second = (nybble.pack(nybble.random_matrix("nvfp4", s)) for s in ((96, 64), (50, 96)))
    floats = nybble.matmul(x, first)
    between = nybble.matmul(x, first, out_dtype="mxfp8")
    assert between.to_matrix() == nybble.quantize_activations(floats, "mxfp8").to_matrix()
    out = nybble.ScaledArray.empty(x, "nvfp4", (6, 96), global_scale=2, divides=True, swizzled=True)
    assert nybble.matmul(x, first, out=out) is out
    assert distance(out.dequantize(), floats) < 0.15
    expected = product(out.dequantize(), second.unpack().dequantize())
    assert distance(nybble.matmul(out, second), expected) < 1e-5


def test_swizzled_scales_are_imported():
    w = nybble.quantize_activations(gaussian(130, 96), "mxfp6", swizzled=True)
    q = nybble.from_tensors("mxfp6", codes=w.codes, scales=w.scales, swizzled=True)
    assert q == w.to_matrix()


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"scales": np.zeros((4, 3), np.uint8)}, "scales of x have shape"),
        ({"scales": np.zeros((4, 4), np.float32)}, "expected float8_e4m3fn"),
        ({"swizzled": True}, "512 in swizzled tiles"),
        ({"cols": 70}, "does not hold 70 columns"),
        ({"global_scale": 0}, "global scale of A is 0"),
        ({"codes": np.zeros((4, 32), np.float32)}, "codes of x hold float32"),
    ],
)
def test_a_bad_scaled_array_is_named(fields, cause):
    parts = {"codes": np.zeros((4, 32), np.uint8), "scales": np.zeros((4, 4), np.uint8)}
    with pytest.raises(nybble.Error, match=cause):
        nybble.matmul(
            nybble.ScaledArray("nvfp4", **parts | fields), nybble.random_matrix("nvfp4", (8, 64))
        )


def test_rms_norm():
    x, weight, q = gaussian(5, 96), gaussian(96, seed=1), nybble.random_matrix("int4-g32", (64, 96))
    normed = x / np.sqrt(np.mean(x.astype(np.float64) ** 2, -1, keepdims=True) + 0.5) * (weight + 1)
    y = nybble.matmul(x, nybble.pack(q), norm=nybble.RmsNorm(weight, 0.5, 1))
    assert distance(y, product(normed, q.dequantize())) < 1e-5


def some_products():
    for seed, (m, n, k) in enumerate([(3, 40, 64), (0, 8, 32), (20, 17, 96)]):
        p = nybble.pack(nybble.random_matrix("int4-g32", (n, k), seed))
        yield nybble.Product(gaussian(m, k), p, alpha=seed + 1, c=gaussian(m, n) if seed else None)


def test_a_group_is_its_products():
    products = list(some_products())
    for y, each in zip(nybble.grouped_matmul(products), products, strict=True):
        np.testing.assert_array_equal(y, nybble.matmul(**each._asdict()))
    assert nybble.grouped_matmul([]) == []


def test_members_are_read_from_the_device():
    expected = nybble.grouped_matmul(list(some_products()))
    products = [
        each._replace(out=np.zeros_like(y))
        for each, y in zip(some_products(), expected, strict=True)
    ]
    members = nybble.group_members(products)
    members["m"][2] = 11
    members["alpha"][0] *= 2
    first, _, last = nybble.grouped_matmul(products, members=members.view(np.uint8))
    np.testing.assert_array_equal(first, 2 * expected[0])
    np.testing.assert_allclose(last[:11], expected[2][:11], atol=1e-5)
    assert not last[11:].any()

    with pytest.raises(nybble.Error, match="product 1 differs"):
        nybble.group_members([products[0], products[2]._replace(activation="relu")])
    with pytest.raises(nybble.Error, match="not contiguous"):
        nybble.group_members([products[0]._replace(x=gaussian(64, 3).T)])


def test_the_expert_layer_and_its_stages():
    gates, ups, downs = (
        [nybble.random_matrix("mxfp4", shape, 10 * seed + e) for e in range(3)]
        for seed, shape in enumerate([(48, 64), (48, 64), (64, 48)])
    )
    gate_up = nybble.pack_experts(map(nybble.interleave, gates, ups))
    stride = nybble.expert_stride(downs[0].spec)
    memory = np.zeros(3 * stride + 64, np.uint8)
    memory = memory[-memory.ctypes.data % 64 :]
    for e, q in enumerate(downs):
        nybble.pack(q, out=memory[e * stride :])
    down = nybble.view_experts(downs[0].spec, 3, memory)
    assert [p.unpack() for p in down] == downs

    x, weights = gaussian(2, 4, 64), gaussian(2, 4, 2, seed=1)
    up_bias, down_bias = gaussian(3, 96, seed=2), gaussian(3, 64, seed=3)
    ids = np.random.default_rng(0).integers(-1, 6, (2, 4, 2))
    expert_map = np.array([2, -1, 0, 1, -1], np.int32)
    expected = np.zeros((2, 4, 64))
    for (i, j, choice), id in np.ndenumerate(ids):
        if 0 <= id < 5 and (e := expert_map[id]) >= 0:
            gate = np.minimum(product(x[i, j], gates[e].dequantize()) + up_bias[e, ::2], 0.5)
            up = np.clip(product(x[i, j], ups[e].dequantize()) + up_bias[e, 1::2], -0.5, 0.5)
            inner = gate / (1 + np.exp(-1.702 * gate)) * (up + 1)
            output = product(inner, downs[e].dequantize()) + down_bias[e]
            expected[i, j] += weights[i, j, choice] * output

    swiglu = {"activation": "clamped_swiglu", "gated": True, "limit": 0.5}
    biases = {"gate_up_bias": up_bias, "down_bias": down_bias}
    y = nybble.mixture_of_experts(
        x, ids, weights, gate_up, down, expert_map=expert_map, **biases, **swiglu
    )
    assert distance(y, expected) < 1e-5

    order = nybble.sort_by_expert(ids, 3, expert_map)
    inner = nybble.expert_matmul(x, gate_up, order, up_bias, gather=True, **swiglu)
    outputs = nybble.expert_matmul(inner, down, order, down_bias)
    np.testing.assert_array_equal(nybble.combine_experts(outputs, order, weights), y)

    with pytest.raises(nybble.Error, match="expert 1 is nvfp4"):
        nybble.pack_experts([downs[0], nybble.random_matrix("nvfp4", (64, 48))])
    with pytest.raises(nybble.Error, match="ids has shape"):
        nybble.mixture_of_experts(x, ids[0], weights, gate_up, down)
    with pytest.raises(nybble.Error, match="expert ids are f32"):
        nybble.mixture_of_experts(x, weights, weights, gate_up, down)
