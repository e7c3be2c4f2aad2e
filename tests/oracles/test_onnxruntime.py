"""Tensors made by ONNX Runtime's quantizer, and decoded by running MatMulNBits on the identity."""

import numpy as np
import onnxruntime
import pytest
from checks import check, gaussian
from onnx import TensorProto, helper, numpy_helper
from onnxruntime.quantization.matmul_nbits_quantizer import (
    DefaultWeightOnlyQuantConfig,
    DefaultWeightOnlyQuantizer,
)

import nybble


def quantized(n, k, bits, block_size, symmetric=False):
    config = DefaultWeightOnlyQuantConfig(block_size, symmetric, bits=bits)
    parts = DefaultWeightOnlyQuantizer(config).qbits_block_quant(gaussian(k, n).numpy())
    tensors = dict(zip(("B", "scales", "zero_points"), parts, strict=True))
    if symmetric:
        del tensors["zero_points"]
    return tensors, {"K": k, "N": n, "bits": bits, "block_size": block_size}


def decoded(tensors, attributes):
    inputs = [name if name in tensors else "" for name in ("B", "scales", "zero_points", "g_idx")]
    graph = helper.make_graph(
        [
            helper.make_node(
                "MatMulNBits", ["x", *inputs], ["y"], domain="com.microsoft", **attributes
            )
        ],
        "decode",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, None)],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, None)],
        [numpy_helper.from_array(array, name) for name, array in tensors.items()],
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return session.run(None, {"x": np.eye(attributes["K"], dtype=np.float32)})[0].T


def compare(tensors, attributes):
    q = nybble.from_tensors("matmul_nbits", **tensors, **attributes)
    # Some of its kernels round s * q and s * z apart.
    np.testing.assert_allclose(q.dequantize(), decoded(tensors, attributes), rtol=0, atol=2e-8)
    check(q, q.dequantize())


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize(
    ("n", "k", "block_size"), [(2, 48, 32), (37, 384, 128), (144, 4304 // 8, 16)]
)
def test_packed_zero_points_and_partial_blocks(bits, symmetric, n, k, block_size):
    compare(*quantized(n, k, bits, block_size, symmetric))


@pytest.mark.parametrize("reordered", [False, True])
def test_float_zero_points(reordered):
    tensors, attributes = quantized(24, 160, 4, 32)
    random = np.random.default_rng(0)
    tensors["zero_points"] = random.uniform(6, 10, (24, 5)).astype(np.float32)
    if reordered:
        tensors["g_idx"] = random.permutation(160).astype(np.int32) // 32
    compare(tensors, attributes)
