"""Products of NumPy arrays, and of arrays that speak only DLPack."""

import subprocess
import sys
import threading
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from reference import BOUNDS, assert_close, gaussian, product

import nybble

DTYPES = [np.float32, np.float16, ml_dtypes.bfloat16]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("precision", ["exact", "fast"])
def test_the_main_job(dtype, precision):
    q = nybble.quantize(gaussian(128, 512, dtype=dtype), "int4-g128")
    x = gaussian(5, 512, dtype=dtype)
    y = nybble.matmul(x, nybble.pack(q, device="cpu"), precision=precision)
    assert type(y) is np.ndarray
    assert y.dtype == dtype
    assert_close(y, product(x, q), BOUNDS[y.dtype.name] if precision == "exact" else 1e-2)


@pytest.mark.parametrize("leading", [(), (1,), (2, 3), (2, 1, 3), (0,), (3, 0)])
def test_any_leading_dimensions(q, p, leading):
    x = gaussian(*leading, 256)
    assert_close(nybble.matmul(x, p), product(x, q))


@pytest.mark.parametrize(
    "x",
    [
        gaussian(6, 300)[:, 1:257],
        gaussian(6, 512)[:, ::2],
        gaussian(256, 6).T,
        gaussian(6, 256)[::-1],
        gaussian(4, 5, 256)[:, :3],
        gaussian(4, 5, 256)[:, 4:],
        gaussian(4, 5, 256).swapaxes(0, 1),
        np.broadcast_to(gaussian(256), (2, 3, 256)),
        np.broadcast_to(gaussian(3, 256), (2, 3, 256)),
        np.frombuffer(b"." + gaussian(3, 256).tobytes(), np.float32, offset=1).reshape(3, 256),
    ],
)
def test_any_memory_layout(q, p, x):
    assert_close(nybble.matmul(x, p), product(x, q))


def test_rows_with_a_stride_are_not_copied(p):
    x, out = gaussian(500, 300)[:, :256], np.empty((500, 100), np.float32)[:, :96]
    tracemalloc.start()
    nybble.matmul(x, p, out=out)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < out.nbytes / 10


def test_the_epilogue(q, p):
    x, bias, c = gaussian(2, 3, 256), gaussian(96, dtype=np.float16), gaussian(2, 3, 96)
    linear = product(x, q)
    assert_close(nybble.matmul(x, p, bias), linear + bias)
    assert_close(nybble.matmul(x, p, c=c), linear + c)
    assert_close(nybble.matmul(x, p, c=c, beta=0), linear)
    assert_close(nybble.matmul(x, p, c=bias, alpha=2, beta=-1), 2 * linear - bias)
    assert_close(nybble.matmul(x, p, alpha=np.float32(3)), 3 * linear)
    assert_close(nybble.matmul(x, p, alpha=np.array([3], np.float32)), 3 * linear)
    assert_close(nybble.matmul(x, p, activation="relu"), np.maximum(linear, 0))


def test_a_gated_product(q):
    x = gaussian(7, 256)
    gate, up = product(x, q[:48]), product(x, q[48:])
    p = nybble.pack(nybble.interleave(q[:48], q[48:]))
    y = nybble.matmul(x, p, activation="silu", gated=True)
    assert_close(y, gate / (1 + np.exp(-gate)) * up)


def test_out_is_filled_in_place_and_may_be_c(q, p):
    x, wide = gaussian(4, 256), gaussian(4, 100)
    expected = wide.astype(float)
    expected[:3, 2:98] += product(x, q)[:3]
    out = wide[:, 2:98]
    assert nybble.matmul(x, p, out=out, c=out, rows=np.array(3, np.int32)) is out
    assert_close(wide, expected)


@pytest.mark.parametrize("name", ["bf16", "bfloat16", DTYPES[2], np.dtype(DTYPES[2])])
def test_out_dtype(q, p, name):
    x = gaussian(4, 256)
    y = nybble.matmul(x, p, out_dtype=name)
    assert y.dtype == ml_dtypes.bfloat16
    assert_close(y, product(x, q), BOUNDS["bfloat16"])


def test_batch_invariance(p):
    x = gaussian(70, 256)
    together = nybble.matmul(x, p, batch_invariant=True)
    assert np.array_equal(nybble.matmul(x[9], p, batch_invariant=True), together[9])


class Foreign:
    """An array of a library that nybble has never heard of."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __array_namespace__(self):
        return Foreign

    @staticmethod
    def from_dlpack(array):
        return Foreign(np.from_dlpack(array))


def test_any_dlpack_array(q, p):
    x, bias = gaussian(2, 3, 300)[..., :256], gaussian(96)
    y = nybble.matmul(Foreign(x), p, Foreign(bias), out_dtype="f16")
    assert type(y) is Foreign
    assert y.array.dtype == np.float16
    assert_close(y.array, product(x, q) + bias, BOUNDS["float16"])

    out = np.zeros((2, 3, 96), np.float32)
    nybble.matmul(x, p, out=Foreign(out))
    assert_close(out, product(x, q))


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"x": gaussian(2, 255)}, r"x has shape \(2, 255\); expected \(2, 256\)"),
        ({"x": gaussian()}, "x is of type|x has no dimensions"),
        ({"x": gaussian(2, 256, dtype=float)}, "x holds float64"),
        ({"x": gaussian(2, 256, dtype=">f4")}, "x holds >f4"),
        ({"x": gaussian(2, 256, dtype=np.complex64)}, "x holds complex64"),
        ({"x": np.zeros((1,) * 17, np.float32)}, "x has 17 dimensions"),
        ({"x": [1.0] * 256}, "x is of type list"),
        ({"x": None}, "x is of type NoneType"),
        ({"x": Foreign(gaussian(256, 2).T)}, r"x has strides \(1, 2\)"),
        ({"p": nybble.random_matrix("int4", (1, 1))}, "expected a PackedMatrix, from nybble.pack"),
        ({"bias": gaussian(95)}, r"bias has shape \(95,\); expected \(96,\)"),
        ({"c": gaussian(3, 96)}, r"c has shape \(3, 96\)"),
        ({"beta": 1}, "there is no c"),
        ({"alpha": "2"}, "alpha is '2'"),
        ({"alpha": gaussian(2)}, "must be one float32"),
        ({"rows": np.array(1)}, "one int32; it is int64"),
        ({"out": gaussian(2, 95)}, r"out has shape \(2, 95\)"),
        ({"out": gaussian(96, 2).T}, "out has strides"),
        ({"out": read_only(gaussian(2, 96))}, "out is read-only"),
        ({"out": Foreign(read_only(gaussian(2, 96)))}, "out is read-only"),
        ({"out": gaussian(2, 96), "out_dtype": "f16"}, "out_dtype is float16"),
        ({"out_dtype": np.int8}, "out_dtype is"),
        ({"precision": "best"}, "precision is 'best'; expected one of 'exact' 'fast'"),
        ({"precision": None}, "precision is None"),
        ({"beta": "a"}, "beta is 'a'"),
        ({"rows": np.array(1, np.int32)}, "there is no out"),
        ({"activation": 3}, "activation is 3"),
        ({"activation": "tanh"}, "activation is 'tanh'"),
    ],
)
def test_bad_input_names_its_cause(p, arguments, cause):
    with pytest.raises(nybble.Error, match=cause):
        nybble.matmul(**{"x": gaussian(2, 256), "p": p, **arguments})


@pytest.mark.parametrize("yes", [1, np.True_])
def test_flags_may_be_anything_true(p, yes):
    x = gaussian(2, 256)
    y = nybble.matmul(x, p, gated=yes, batch_invariant=yes)
    assert np.array_equal(y, nybble.matmul(x, p, gated=True, batch_invariant=True))
    name = nybble.kernel_name(x, p, batch_invariant=yes)
    assert name == nybble.kernel_name(x, p, batch_invariant=True)


def test_the_gil_is_released():
    p = nybble.pack(nybble.random_matrix("int4-g32", (1024, 1024)))
    x, out = gaussian(256, 1024), np.empty((256, 1024), np.float32)
    wake, ran = threading.Event(), []
    other = threading.Thread(target=lambda: wake.wait() and ran.append(True))
    other.start()
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # The other thread now runs only if a call lets it.
    try:
        wake.set()
        for _ in range(200):
            if not ran:
                nybble.matmul(x, p, out=out)
        assert ran
    finally:
        sys.setswitchinterval(interval)
        other.join()


def test_threads_can_be_set():
    nybble.set_num_threads(3)
    assert nybble.num_threads() == 3
    nybble.set_num_threads(0)
    with pytest.raises(nybble.Error, match="-1"):
        nybble.set_num_threads(-1)


def test_the_kernel_is_named(p):
    cpu = nybble.devices()[0]
    assert cpu.path in nybble.build_info().cpu_paths
    assert nybble.kernel_name(gaussian(256), p).startswith(f"cpu/{cpu.path}/")


def test_torch_is_not_needed():
    script = """
import sys
sys.modules["torch"] = None
import numpy, nybble
w = numpy.ones((2, 32), "f")
assert list(nybble.matmul(w[0], nybble.pack(nybble.quantize(w, "q4_0")))) == [32, 32]
"""
    subprocess.run([sys.executable, "-c", script], check=True)
