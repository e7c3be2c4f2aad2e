"""Which nodes the plugin takes, what they compute, and how it behaves as the runtime's guest."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from graphs import error, gaussian, graph, model, random_weight, session, taken
from ml_dtypes import bfloat16
from onnx import TensorProto, helper

import nybble

PRODUCT = ["MatMulNBits"]
PRODUCT_WITH_BIAS = ["Add", "MatMulNBits"]


def one_product(w, dtype=np.float32, **attributes):
    return model([w.node("x", "y", **attributes)], w.constants(), dtype=dtype)


def ort_version():
    return tuple(map(int, onnxruntime.__version__.split(".")[:2]))


def run(session, x, **inputs):
    return session.run(["y"], {"x": x, **inputs})[0]


def python(script, *arguments, **environment):
    result = subprocess.run(
        [sys.executable, "-c", f"import sys, nybble, numpy, onnxruntime\n{script}", *arguments],
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    return result


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize(("n", "k", "block"), [(2, 48, 32), (37, 384, 128), (300, 538, 16)])
@pytest.mark.parametrize("parts", ["", "packed_zeros bias", "float_zeros", "packed_zeros g_idx"])
def test_every_form_of_weight(bits, n, k, block, parts):
    w = random_weight(n, k, bits, block, parts=parts.split())
    plugin = session(one_product(w))
    assert taken(plugin) == [PRODUCT]
    for x in gaussian(k), gaussian(3, k), gaussian(2, 1, 33, k):
        assert error(run(plugin, x), w.product(x)) < 1e-5


# With g_idx, its own kernel takes every packed zero point as 8.
@pytest.mark.parametrize("parts", ["", "packed_zeros bias", "float_zeros", "float_zeros g_idx"])
def test_the_runtime_reads_the_weights_as_these_tests_do(parts):
    w, x = random_weight(37, 160, parts=parts.split()), gaussian(3, 160)
    stock = onnxruntime.InferenceSession(one_product(w).SerializeToString())
    assert error(run(stock, x), w.product(x)) < 1e-5


@pytest.mark.parametrize(("dtype", "bound"), [(np.float16, 6e-4), (bfloat16, 4e-3)])
def test_16_bit_floats(dtype, bound):
    w = random_weight(96, 256, dtype=dtype, parts=["packed_zeros", "bias"])
    x, y = gaussian(9, 256, dtype=dtype), np.empty((9, 96), dtype)
    plugin = session(one_product(w, dtype))
    # `run` knows no bf16.
    binding, element = plugin.io_binding(), helper.np_dtype_to_tensor_dtype(x.dtype)
    binding.bind_input("x", "cpu", 0, element, x.shape, x.ctypes.data)
    binding.bind_output("y", "cpu", 0, element, y.shape, y.ctypes.data)
    plugin.run_with_iobinding(binding)
    assert taken(plugin) == [PRODUCT]
    assert error(y, w.product(x)) < bound


@pytest.mark.parametrize("level", range(5))
def test_only_accuracy_level_4_is_fast(level):
    w, x = random_weight(96, 256), gaussian(20, 256)
    b = nybble.pack(nybble.from_tensors("matmul_nbits", **w.tensors, **w.attributes), device="cpu")
    y = run(session(one_product(w, accuracy_level=level)), x)
    assert np.array_equal(y, nybble.matmul(x, b, precision="fast" if level == 4 else "exact"))
    assert error(y, w.product(x)) < (0.01 if level == 4 else 1e-5)


@pytest.mark.parametrize("zeros", ["packed_zeros", "float_zeros"])
def test_narrowing_the_scales_changes_no_bit(zeros):
    w, x = random_weight(40, 64, parts=[zeros]), gaussian(3, 64)
    scales = w.tensors["scales"] = w.tensors["scales"].astype(bfloat16).astype(np.float32)
    for last in scales[-1, -1], 0.1:  # With the second, bf16 no longer holds them all.
        scales[-1, -1] = last
        b = nybble.pack(nybble.from_tensors("matmul_nbits", **w.tensors, **w.attributes))
        assert np.array_equal(run(session(one_product(w)), x), nybble.matmul(x, b))


def test_no_rows():
    assert run(session(one_product(random_weight(8, 32))), gaussian(2, 0, 32)).shape == (2, 0, 8)


@pytest.mark.parametrize(
    ("shape", "message"), [((2, 31), r"A is \[2,31\] and B is \[8,32\]"), ((), "A is a scalar")]
)
def test_a_bad_input_is_named_and_the_session_goes_on(shape, message):
    w, x = random_weight(8, 32), gaussian(2, 32)
    plugin = session(one_product(w))
    with pytest.raises(Exception, match=message):
        run(plugin, np.zeros(shape, np.float32))
    assert error(run(plugin, x), w.product(x)) < 1e-5


@pytest.mark.parametrize("operands", [["t", "b"], ["b", "t"]])
def test_a_following_bias_is_folded_in(operands):
    w, b, x = random_weight(40, 64), gaussian(40), gaussian(5, 64)
    nodes = [w.node("x", "t"), helper.make_node("Add", operands, ["y"])]
    plugin = session(model(nodes, w.constants() | {"b": b}))
    assert taken(plugin) == [PRODUCT_WITH_BIAS]
    assert error(run(plugin, x), w.product(x) + b) < 1e-5


@pytest.mark.parametrize(
    ("shape", "parts", "wiring"),
    [
        ((5, 40), [], {}),
        ((1, 1, 40), [], {}),
        ((1,), [], {}),
        ((40,), ["bias"], {}),
        ((40,), [], {"inputs": ["x", "b"]}),
        ((40,), [], {"outputs": ["y", "t"]}),
    ],
)
def test_other_additions_stay_with_the_runtime(shape, parts, wiring):
    w, b, x = random_weight(40, 64, parts=parts), gaussian(*shape), gaussian(5, 64)
    nodes = [w.node("x", "t"), helper.make_node("Add", ["t", "b"], ["y"])]
    plugin = session(model(nodes, w.constants() | {"b": b}, **wiring))
    assert taken(plugin) == [PRODUCT]
    assert error(run(plugin, x), w.product(x) + b) < 1e-5


def test_a_product_with_two_readers_keeps_its_bias_apart():
    w, b, x = random_weight(40, 64), gaussian(40), gaussian(5, 64)
    nodes = [
        w.node("x", "t"),
        helper.make_node("Add", ["t", "b"], ["u"]),
        helper.make_node("Mul", ["t", "u"], ["y"]),
    ]
    plugin = session(model(nodes, w.constants() | {"b": b}))
    assert taken(plugin) == [PRODUCT]
    assert error(run(plugin, x), w.product(x) * (w.product(x) + b)) < 1e-5


@pytest.mark.parametrize("part", ["B", "scales", "zero_points", "bias"])
def test_a_weight_that_may_be_overridden_stays_with_the_runtime(part, capfd):
    first = random_weight(64, 64, name="first")
    w, x = random_weight(40, 64, parts=["packed_zeros", "bias"]), gaussian(5, 64)
    constants = first.constants() | w.constants() | {f"w.{part}": np.zeros_like(w.tensors[part])}
    nodes = [first.node("x", "t"), w.node("t", "y")]
    plugin = session(model(nodes, constants, inputs=["x", f"w.{part}"]))
    assert taken(plugin) == [PRODUCT]
    reason = f"leaves 1 of 2 MatMulNBits nodes to the runtime, such as 'y': '{part}' is not a const"
    assert reason in capfd.readouterr().err
    y = run(plugin, x, **{f"w.{part}": w.tensors[part]})
    assert error(y, w.product(first.product(x))) < 1e-5


@pytest.mark.skipif(ort_version() < (1, 32), reason="its own kernel may crash on these")
def test_an_omitted_projection_stays_with_the_runtime():
    w = random_weight(40, 64)
    w.tensors["B"] = w.tensors["B"][:0]
    plugin = session(one_product(w))
    assert taken(plugin) == []
    assert np.array_equal(run(plugin, gaussian(5, 64)), np.zeros((5, 40)))


@pytest.mark.skipif(ort_version() < (1, 32), reason="the attribute may be unknown to it")
def test_weights_prepacked_for_cuda_stay_with_the_runtime(capfd):
    assert taken(session(one_product(random_weight(64, 64), weight_prepacked=1))) == []
    assert "'weight_prepacked' is 1" in capfd.readouterr().err


def test_a_width_that_has_no_layout_is_the_runtimes_to_refuse(capfd):
    with pytest.raises(Exception, match="ONNXRuntimeError"):
        session(one_product(random_weight(64, 64, bits=3)))
    assert "'bits' is 3" in capfd.readouterr().err


@pytest.mark.parametrize("shared", [False, True])
def test_branches_with_shared_weights_or_only_shared_names(shared):
    weights = [random_weight(40, 64, seed=0 if shared else seed) for seed in (0, 1)]
    biases, x = gaussian(2, 40), gaussian(5, 64)
    then_branch, else_branch = (
        graph(
            [w.node("x", "t"), helper.make_node("Add", ["t", "b"], ["u"])],
            {"b": b} | ({} if shared else w.constants()),
            inputs=[],
            outputs=["u"],
        )
        for w, b in zip(weights, biases, strict=True)
    )
    choice = helper.make_node("If", ["c"], ["y"], then_branch=then_branch, else_branch=else_branch)
    whole = model([choice], weights[0].constants() if shared else {})
    whole.graph.input.append(helper.make_tensor_value_info("c", TensorProto.BOOL, []))
    plugin = session(whole)
    assert taken(plugin) == [PRODUCT_WITH_BIAS] * (1 if ort_version() == (1, 24) else 2)
    for condition, w, b in zip((True, False), weights, biases, strict=True):
        assert error(run(plugin, x, c=np.array(condition)), w.product(x) + b) < 1e-5


def test_weights_that_another_node_reads_stay_for_it():
    w, x = random_weight(40, 64), gaussian(5, 64)
    nodes = [w.node("x", "y"), helper.make_node("Mul", ["w.scales", "f"], ["z"])]
    plugin = session(model(nodes, w.constants(), inputs=["x", "f"], outputs=["y", "z"]))
    y, z = plugin.run(None, {"x": x, "f": np.float32([2])})
    assert taken(plugin) == [PRODUCT]
    assert error(y, w.product(x)) < 1e-5
    assert np.array_equal(z, 2 * w.tensors["scales"])


def test_weights_that_the_caller_supplies_replace_the_files(tmp_path):
    stored, w, x = random_weight(40, 64, seed=1), random_weight(40, 64), gaussian(5, 64)
    onnx.save(
        one_product(stored), tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0
    )
    values = [*map(onnxruntime.OrtValue.ortvalue_from_numpy, w.tensors.values())]
    options = onnxruntime.SessionOptions()
    options.add_external_initializers([*w.constants()], values)
    plugin = nybble.onnxruntime.session(tmp_path / "m.onnx", options, force=True)
    assert error(run(plugin, x), w.product(x)) < 1e-5


def test_the_bits_depend_on_neither_threads_nor_overlapping_runs():
    whole = one_product(random_weight(512, 512), accuracy_level=4)
    inputs = [gaussian(m, 512, seed=m) for m in range(1, 200, 7)]
    alone, shared = session(whole, threads=1), session(whole, threads=3)
    with ThreadPoolExecutor(4) as callers:
        results = list(callers.map(lambda x: run(shared, x), inputs))
    for x, y in zip(inputs, results, strict=True):
        assert np.array_equal(y, run(alone, x))


def test_the_callers_options_serve_again():
    source = one_product(random_weight(8, 32)).SerializeToString()
    options = onnxruntime.SessionOptions()
    for _ in range(2):
        plugin = nybble.onnxruntime.session(source, options)
        assert plugin.get_providers() == [nybble.onnxruntime.PROVIDER, "CPUExecutionProvider"]
    assert options.has_providers() == (ort_version() == (1, 24))


@pytest.mark.parametrize("value", ["-1", "two", "2 ", "", "99999999999"])
def test_a_bad_option_is_named(value):
    source = one_product(random_weight(8, 32)).SerializeToString()
    provider, options = session(source).get_providers()[0], onnxruntime.SessionOptions()
    devices = [device for device in onnxruntime.get_ep_devices() if device.ep_name == provider]
    options.add_provider_for_devices(devices, {"threads": value})
    with pytest.raises(Exception, match=f"option 'threads' is '{value}'; expected 0 to 1024"):
        onnxruntime.InferenceSession(source, options, enable_fallback=False)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("external", [False, True])
def test_it_starts_no_thread_and_holds_each_weight_once(tmp_path, external):
    codes = np.random.default_rng(0).integers(0, 256, (4, 4096, 32, 64), np.uint8)
    nodes, constants = [], {}
    for layer, layer_codes in enumerate(codes):
        w = random_weight(1, 128, block=128, name=f"w{layer}")
        w.tensors = {"B": layer_codes, "scales": gaussian(4096, 32, seed=layer)}
        nodes += [w.node(x, f"{x}{layer}", N=4096, K=4096) for x in "ab"]
        constants |= w.constants()
    whole = model(nodes, constants, inputs="ab", outputs=[node.output[0] for node in nodes])
    onnx.save(whole, tmp_path / "large.onnx", save_as_external_data=external)
    onnx.save(one_product(random_weight(8, 32)), tmp_path / "small.onnx")
    script = """
import ctypes
def usage():
    ctypes.CDLL(None).malloc_trim(0)
    status = dict(line.split(":", 1) for line in open("/proc/self/status"))
    return numpy.array([int(status["VmRSS"].split()[0]) * 1024, int(status["Threads"])])
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 3
small = nybble.onnxruntime.session(sys.argv[1] + "/small.onnx", options, force=True)
before = usage()
large = nybble.onnxruntime.session(sys.argv[1] + "/large.onnx", options, force=True)
large.run(None, dict.fromkeys("ab", numpy.ones((1, 4096), "f")))
print(*usage() - before)
"""
    memory, threads = map(int, python(script, tmp_path, OMP_NUM_THREADS="4").stdout.split())
    assert codes.nbytes < memory < 1.5 * codes.nbytes  # With the scales, on huge pages.
    assert threads == 2  # The session's own, beside the caller.


def test_unmeasured_kernels_run_only_when_asked(tmp_path):
    onnx.save(one_product(random_weight(8, 32)), tmp_path / "model.onnx")
    script = """
for m, force in (1, False), (2, True):
    session = nybble.onnxruntime.session(sys.argv[1], force=force)
    session.run(None, {"x": numpy.ones((m, 32), "f")})
"""
    log = python(script, tmp_path / "model.onnx", NYBBLE_CPU_ISA="generic", NYBBLE_VERBOSE="1")
    assert "the speed of its 'generic' kernels is unmeasured" in log.stderr
    assert "M=1 " not in log.stderr
    assert "M=2 N=8 K=32: cpu/generic" in log.stderr


def test_a_build_without_the_plugin_says_what_to_do(tmp_path, monkeypatch):
    assert Path(nybble.onnxruntime.library_path()).is_file()
    monkeypatch.setattr(nybble._core, "__file__", str(tmp_path / "_core.so"))
    with pytest.raises(nybble.Error, match="NYBBLE_ONNXRUNTIME=ON"):
        nybble.onnxruntime.library_path()
