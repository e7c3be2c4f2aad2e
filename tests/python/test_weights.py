"""Making, cutting, loading and packing matrices."""

import copy
import os
import pickle
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from files import save_model
from reference import assert_close, gaussian, product

import nybble


def test_a_matrix_describes_itself(q, p):
    assert (q.shape, q.format, q.nbytes) == ((96, 256), "int4-g32", 96 * (128 + 16))
    assert (p.shape, p.format, p.device) == (q.shape, q.format, "cpu")
    assert p.nbytes == nybble.packed_size(q)
    assert repr(p) == "<PackedMatrix int4-g32 (96, 256) on cpu>"
    assert p.unpack() == q != nybble.random_matrix(q.format, q.shape, seed=1)
    assert copy.deepcopy(p) is p


def test_quantize_rounds_to_nearby_values_in_any_layout():
    w = gaussian(64, 256)
    q = nybble.quantize(w, "int8-g32")
    assert q.dequantize().dtype == np.float32
    assert_close(q.dequantize(), w, 0.01)
    assert nybble.quantize(np.asfortranarray(w), "INT8-G32") == q


def test_quantize_takes_its_options():
    w = gaussian(64, 256)

    def error(**options):
        return np.linalg.norm(nybble.quantize(w, "nvfp4", **options).dequantize() - w)

    assert error(scale_rule="least-error") < error() < error(global_scale=30)


def test_from_tensors_takes_arrays_and_numbers():
    codes = np.full((2, 16), 0x22, np.uint8)  # Ones.
    scales = np.array([[1, 3], [2, 4]], ml_dtypes.float8_e4m3fn).T
    expected = np.repeat([[0.5, 1], [1.5, 2]], 16, axis=1)
    for half in (0.5, np.float32(0.5), np.array(0.5, np.float32), [0.5]):
        q = nybble.from_tensors(
            "nvfp4", codes=codes, scales=scales, global_scale=half, global_divisor=None
        )
        assert np.array_equal(q.dequantize(), expected)
    q = nybble.from_tensors("fp8", codes=np.ones((2, 16), ml_dtypes.float8_e4m3fn), scales=0.5)
    assert np.all(q.dequantize() == 0.5)


@pytest.mark.parametrize(
    "key", [np.s_[10:50], np.s_[-7:], np.s_[:, 64:], np.s_[3:9, 40:100], np.s_[:, :1000]]
)
def test_shards_keep_their_values(q, key):
    assert np.array_equal(q[key].dequantize(), q.dequantize()[key])


def test_concatenation_keeps_differing_global_scales():
    parts = [nybble.quantize(gaussian(8, 64) * scale, "nvfp4") for scale in (1, 300)]
    expected = np.concatenate([part.dequantize() for part in parts])
    assert np.array_equal(nybble.concatenate(parts).dequantize(), expected)


def test_packing_into_the_callers_memory_keeps_it_alive(q):
    memory = np.empty(nybble.packed_size(q) + 64, np.uint8)
    p = nybble.pack(q, out=memory[-memory.ctypes.data % 64 :])
    other = nybble.random_matrix(q.format, q.shape, seed=1)
    nybble.pack(other, out=memory[-memory.ctypes.data % 64 :])
    del memory
    x = gaussian(3, 256)
    assert_close(nybble.matmul(x, p), product(x, other))


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda q: nybble.quantize(gaussian(64), "int4"), r"w has shape \(64,\)"),
        (lambda q: nybble.quantize(gaussian(2, 64), "int7"), "unknown format 'int7'"),
        (lambda q: nybble.quantize(gaussian(2, 64) * np.nan, "int4"), "(?i)nan|finite"),
        (lambda q: nybble.from_tensors("nvfp4", codes="abc"), "codes is of type str"),
        (lambda q: nybble.from_tensors("nvfp4", codes=np.zeros((1, 8), np.uint8)), "scales"),
        (lambda q: nybble.pack(q.dequantize()), "expected a QuantizedMatrix"),
        (lambda q: nybble.pack(q, "tpu"), "unknown device 'tpu'"),
        (lambda q: nybble.pack(q, out=np.empty(64, np.uint8)), "has 64 bytes"),
        (lambda q: nybble.quantize(gaussian(2, 64), None), "format is None"),
        (lambda q: nybble.set_num_threads(1.5), "count is 1.5"),
        (lambda q: q[3], "index is 3"),
        (lambda q: q[::2], "no step"),
        (lambda q: q[5:5], "not empty"),
        (lambda q: q[:, :, :], "one or two slices"),
    ],
)
def test_bad_input_names_its_cause(q, call, cause):
    with pytest.raises(nybble.Error, match=cause):
        call(q)


def test_an_error_has_a_kind_and_survives_a_process_pool(q):
    with pytest.raises(nybble.Error, match=r"^no device cuda:99") as caught:
        nybble.pack(q, "cuda:99")
    assert pickle.loads(pickle.dumps(caught.value)).kind == "no_device"


def test_a_view_follows_the_packed_bytes(q):
    size = nybble.packed_size(q.spec)
    first, second = (a[-a.ctypes.data % 64 :][:size] for a in np.zeros((2, size + 64), np.uint8))
    nybble.pack(q, out=first)
    second[:] = first
    assert nybble.view_packed(nybble.MatrixSpec(str(q.spec)), second).unpack() == q
    with pytest.raises(nybble.Error, match="expected at least"):
        nybble.view_packed(q.spec, second[:-1])


def test_a_checkpoint_is_a_mapping_of_its_quantized_layers(tmp_path):
    weight = gaussian(4, 32, dtype=ml_dtypes.float8_e4m3fn)
    bias, head = gaussian(4, dtype=ml_dtypes.bfloat16), gaussian(5, 32, dtype=ml_dtypes.bfloat16)
    tensors = {"proj.weight_scale": np.array(2, np.float32), "proj.weight": weight}
    save_model(tmp_path, "fp8", {**tensors, "proj.bias": bias, "lm_head.weight": head})

    model = nybble.load(tmp_path)
    assert (list(model), len(model)) == (["proj"], 1)
    assert np.array_equal(model["proj"].dequantize(), 2 * weight.astype(np.float32))
    assert np.array_equal(model.bias("proj"), bias)
    assert model.bias("lm_head") is None
    assert (model.layers["lm_head"].kind, model.layers["lm_head"].shape) == ("float", (5, 32))
    assert np.array_equal(model.float_weight("lm_head"), head)
    assert "lm_head" not in model
    assert model.get("absent") is None
    with pytest.raises(nybble.Error, match="no layer 'absent'; its names are like 'proj'"):
        model["absent"]

    assert "proj.bias" in model.tensor_names()
    stored = model.tensor("lm_head.weight")
    del model
    assert stored.dtype == head.dtype
    assert np.array_equal(stored, head)
    assert not stored.flags.writeable


def test_each_expert_has_a_key(tmp_path):
    name = "model.layers.0.mlp.experts.down_proj"
    scales = np.repeat(np.array([127, 128], np.uint8), 4).reshape(2, 4, 1)
    blocks = np.full((2, 4, 1, 16), 0x22, np.uint8)
    save_model(tmp_path, "mxfp4", {f"{name}_blocks": blocks, f"{name}_scales": scales})

    model = nybble.load(tmp_path)
    assert {key: q.dequantize().mean() for key, q in model.items()} == {
        f"{name}[0]": 1,
        f"{name}[1]": 2,
    }
    assert name not in model
    assert f"{name}[2]" not in model
    with pytest.raises(nybble.Error, match="expert"):
        model[name]


def test_a_shard_is_read_on_its_own(tmp_path):
    weight = gaussian(300, 96, dtype=ml_dtypes.float8_e4m3fn)
    tensors = {"proj.weight_scale": gaussian(300, 1), "proj.weight": weight}
    save_model(tmp_path, "fp8", {**tensors, "head.weight": gaussian(2, 64)})
    model = nybble.load(tmp_path)
    assert model.stored("proj").shape == (300, 96)
    assert model.stored("proj")[130:, 33:70] == model["proj"][130:, 33:70]
    with pytest.raises(nybble.Error, match="not quantized"):
        model.stored("head")


def test_a_damaged_file_is_named(tmp_path):
    path = tmp_path / os.fsdecode(b"cut\xff.gguf")
    path.write_bytes(b"GGUF")
    with pytest.raises(nybble.Error, match="cut") as caught:
        nybble.load(path)
    assert caught.value.kind == "bad_file"


def test_published_checkpoints():
    data = os.environ.get("NYBBLE_TEST_DATA") or pytest.skip("NYBBLE_TEST_DATA is not set")
    answers = sorted(Path(data).glob("*/expected.npy"))
    assert answers
    for answer in answers:
        (q,) = nybble.load(next(answer.parent.glob("*.gguf"), answer.parent)).values()
        assert_close(q.dequantize(), np.load(answer), 1e-6)


def test_get_gives_its_default_for_a_float_layer(tmp_path):
    save_model(tmp_path, "fp8", {"head.weight": gaussian(2, 64)})
    model = nybble.load(tmp_path)
    assert "head" in model.layers
    assert (model.get("head"), model.get("absent", 7)) == (None, 7)
