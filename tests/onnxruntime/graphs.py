"""Small ONNX models around MatMulNBits, and what the operator's specification says they give."""

from dataclasses import dataclass

import numpy as np
import onnxruntime
from onnx import helper, numpy_helper

import nybble

INPUTS = ("B", "scales", "zero_points", "g_idx", "bias")


def packed(codes, bits):
    """Each row's codes as a stream of bits, lowest first, padded to a byte."""
    stream = (codes[..., None] >> np.arange(bits)) & 1
    return np.packbits(stream.reshape(len(codes), -1).astype(np.uint8), axis=1, bitorder="little")


@dataclass
class Weight:
    name: str
    tensors: dict
    attributes: dict
    decoded: np.ndarray

    def node(self, x, y, **attributes):
        inputs = [f"{self.name}.{part}" if part in self.tensors else "" for part in INPUTS]
        attributes = self.attributes | attributes
        return helper.make_node(
            "MatMulNBits", [x, *inputs], [y], y, domain="com.microsoft", **attributes
        )

    def constants(self):
        return {f"{self.name}.{part}": array for part, array in self.tensors.items()}

    def product(self, x):
        bias = self.tensors.get("bias", np.zeros(1))
        return x.astype(np.float64) @ self.decoded.T + bias.astype(np.float64)


def random_weight(n, k, bits=4, block=32, dtype=np.float32, parts=(), name="w", seed=0):
    random = np.random.default_rng(seed)
    blocks = -(-k // block)
    codes = random.integers(0, 2**bits, (n, blocks * block))
    scales = (random.uniform(-0.1, 0.1, (n, blocks)) / 2**bits).astype(dtype)
    zeros = np.full((n, blocks), 2 ** (bits - 1))
    groups = np.arange(k, dtype=np.int32) // block
    tensors = {"B": packed(codes, bits).reshape(n, blocks, -1), "scales": scales}
    if "packed_zeros" in parts:
        zeros = random.integers(0, 2**bits, (n, blocks))
        tensors["zero_points"] = packed(zeros, bits)
    if "float_zeros" in parts:
        zeros = tensors["zero_points"] = random.uniform(0, 2**bits, (n, blocks)).astype(dtype)
    if "g_idx" in parts:
        groups = tensors["g_idx"] = random.permutation(groups)
    if "bias" in parts:
        tensors["bias"] = gaussian(n, dtype=dtype, seed=seed)
    decoded = (codes[:, :k] - zeros[:, groups].astype(np.float64)) * scales[:, groups].astype(float)
    return Weight(name, tensors, {"N": n, "K": k, "bits": bits, "block_size": block}, decoded)


def gaussian(*shape, dtype=np.float32, seed=1):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def graph(nodes, constants, inputs=("x",), outputs=("y",), dtype=np.float32):
    """An input that is also among the constants has that as its default."""

    def declared(name):
        default = constants.get(name)
        element, shape = (dtype, None) if default is None else (default.dtype, default.shape)
        return helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(np.dtype(element)), shape
        )

    initializers = [numpy_helper.from_array(array, name) for name, array in constants.items()]
    return helper.make_graph(
        nodes, "test", [*map(declared, inputs)], [*map(declared, outputs)], initializers
    )


def model(*arguments, **options):
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph(*arguments, **options), opset_imports=opsets, ir_version=10)


def session(model, threads=2):
    """With the plugin on any processor, and a record of what it takes."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    source = model.SerializeToString() if hasattr(model, "graph") else model
    return nybble.onnxruntime.session(source, options, force=True)


def taken(session):
    """The operators in each of the plugin's nodes."""
    return sorted(
        sorted(node.op_type for node in part.get_nodes())
        for part in session.get_provider_graph_assignment_info()
        if part.ep_name == nybble.onnxruntime.PROVIDER
    )


def error(found, expected):
    assert found.shape == expected.shape
    return np.linalg.norm(found.astype(np.float64) - expected) / np.linalg.norm(expected)
