import pytest
import torch
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from checks import check, check_logits, gaussian, projections, save_layer, tiny_llama
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import nybble


def decoded(packed, state):
    state.dtype = torch.float32
    return dequantize_4bit(packed, state)


@pytest.mark.parametrize("kind", ["nf4", "fp4"])
@pytest.mark.parametrize("double", [False, True])
@pytest.mark.parametrize(
    ("shape", "blocksize", "storage"),
    [
        ((150, 256), 64, torch.uint8),
        ((16, 512), 128, torch.bfloat16),
        # Blocks that cross rows, and rows that start within a byte.
        ((300, 96), 64, torch.uint8),
        ((32, 64), 256, torch.uint8),
        ((64, 35), 64, torch.uint8),
    ],
)
def test_layers(tmp_path, kind, double, shape, blocksize, storage):
    packed, state = quantize_4bit(
        gaussian(*shape),
        blocksize=blocksize,
        compress_statistics=double,
        quant_type=kind,
        quant_storage=storage,
    )
    parts = {f"weight.{name}": part for name, part in state.as_dict(packed=True).items()}
    q = save_layer(tmp_path, {"weight": packed, **parts}, {"quant_method": "bitsandbytes"})
    check(q, decoded(packed, state))


def test_model_saved_by_transformers(tmp_path):
    tiny_llama(torch.bfloat16).save_pretrained(tmp_path / "float")
    config = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    )
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "float", quantization_config=config)
    model.save_pretrained(tmp_path / "nf4", max_shard_size="40KB")
    loaded = nybble.load(tmp_path / "nf4")
    assert set(loaded) == set(projections(model))
    assert loaded.layers["lm_head"].kind == "float"
    for name, module in projections(model).items():
        assert loaded[name].format == "nf4-dq"
        check(loaded[name], decoded(module.weight.data, module.weight.quant_state))
    check_logits(tmp_path / "nf4", model)


def test_nf4_quantizer():
    w = gaussian(64, 256)
    check(nybble.quantize(w, "nf4"), decoded(*quantize_4bit(w, blocksize=64, quant_type="nf4")))
