"""Files written, and blocks decoded, by the gguf package."""

import gguf
import numpy as np
import pytest
from checks import check, gaussian
from gguf import GGMLQuantizationType as Type
from gguf.quants import dequantize, quantize

import nybble

TYPES = "Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS MXFP4 NVFP4"


def random_blocks(kind, *shape):
    """Random bytes reach every field. Blocks with huge or tiny values are dropped."""
    cols, size = gguf.GGML_QUANT_SIZES[kind]
    count = np.prod(shape) // cols
    blocks = np.random.default_rng(0).integers(0, 256, (20 * count, size), np.uint8)
    if kind == Type.NVFP4:
        blocks[:, :4] &= 0x7F  # Its scales are unsigned.
    with np.errstate(all="ignore"):
        peak = np.abs(dequantize(blocks, kind)).max(1)
    return blocks[(peak > 1e-4) & (peak < 1e4)][:count].reshape(*shape[:-1], -1)


def write(path, tensors, **options):
    writer = gguf.GGUFWriter(path, "llama", **options)
    writer.add_token_list(["a", "β"])
    for name, (data, kind) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.mark.parametrize("name", TYPES.split())
def test_every_type_in_stacks(tmp_path, name):
    blocks = random_blocks(Type[name], 3, 37, 512)
    write(tmp_path / "model.gguf", {"blk.0.ffn_up_exps.weight": (blocks, Type[name])})
    model = nybble.load(tmp_path / "model.gguf")
    for expert, expected in enumerate(dequantize(blocks, Type[name])):
        q = model[f"blk.0.ffn_up_exps.weight[{expert}]"]
        assert q.format == name.lower()
        check(q, expected)


def test_split_file_with_every_other_type(tmp_path):
    others = [
        kind for kind in Type if kind.name not in TYPES and gguf.GGML_QUANT_SIZES[kind][0] > 1
    ]
    others.remove(Type.Q8_1)  # Never in files, and the package's size for it is not ggml's.
    tensors = {
        f"{kind.name}.weight": (np.zeros((3, 2 * gguf.GGML_QUANT_SIZES[kind][1]), np.uint8), kind)
        for kind in others
    }
    blocks = random_blocks(Type.NVFP4, 8, 128)
    floats = gaussian(4, 32).half().numpy()
    tensors |= {
        "blk.0.attn_q.weight": (blocks, Type.NVFP4),
        "token_embd.weight": (floats, None),
        "blk.0.attn_q.scale": (np.float32([0.25]), None),
    }
    write(tmp_path / "model.gguf", tensors, split_max_tensors=2, small_first_shard=True)
    model = nybble.load(min(tmp_path.iterdir()))
    check(model["blk.0.attn_q.weight"], 0.25 * dequantize(blocks, Type.NVFP4))
    np.testing.assert_array_equal(model.float_weight("token_embd.weight"), floats)
    for kind in others:
        with pytest.raises(nybble.Error, match=kind.name.lower()):
            model[f"{kind.name}.weight"]


def test_big_endian_is_refused_by_name(tmp_path):
    tensors = {"w": (np.ones((2, 2), np.float32), None)}
    write(tmp_path / "model.gguf", tensors, endianess=gguf.GGUFEndian.BIG)
    with pytest.raises(nybble.Error, match="big-endian"):
        nybble.load(tmp_path)


@pytest.mark.parametrize("name", ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0"])
@pytest.mark.parametrize("coarse", [False, True])
def test_quantizers_round_as_ggml_does(name, coarse):
    w = gaussian(64, 1024).numpy()
    if coarse:  # Ties, and peaks of both signs.
        w = np.round(w * 64) / 64
    w[1] = 0
    check(nybble.quantize(w, name), dequantize(quantize(w, Type[name]), Type[name]))
