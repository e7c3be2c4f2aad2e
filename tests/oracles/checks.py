"""What the oracle tests share."""

import json

import numpy as np
import torch
from safetensors.torch import save_file

import nybble


def gaussian(*shape):
    return 0.02 * torch.randn(*shape)


def check(q, expected, rtol=0.0):
    """The matrix decodes to the library's values, and the CPU multiplies by them."""
    if isinstance(expected, torch.Tensor):
        expected = expected.detach().float().numpy()
    w = q.dequantize()
    assert np.abs(expected).max() > 0
    np.testing.assert_allclose(w, expected, rtol=rtol, atol=0, equal_nan=False)
    x = np.random.default_rng(0).standard_normal((9, w.shape[1]), np.float32)
    reference = x.astype(np.float64) @ w.astype(np.float64).T
    error = nybble.matmul(x, nybble.pack(q)) - reference
    assert np.linalg.norm(error) <= 1e-5 * np.linalg.norm(reference)


def save_model(folder, tensors, config):
    save_file({name: t.contiguous() for name, t in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"quantization_config": config}))
    return nybble.load(folder)


def save_layer(folder, parts, config):
    return save_model(folder, {f"layer.{name}": t for name, t in parts.items()}, config)["layer"]


def tiny_llama(dtype=torch.float32):
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=64,
        hidden_size=128,
        intermediate_size=384,
        num_hidden_layers=1,
        num_attention_heads=4,
        num_key_value_heads=1,
        architectures=["LlamaForCausalLM"],
    )
    return LlamaForCausalLM(config).to(dtype)


@torch.no_grad()
def check_logits(folder, model):
    """A `tiny_llama` that a library quantized and saved runs as its decoded weights do."""
    reference, tokens = tiny_llama(), torch.arange(8)[None]
    decoded = {f"{n}.weight": torch.tensor(q.dequantize()) for n, q in nybble.load(folder).items()}
    state = model.state_dict() | decoded
    reference.load_state_dict({name: state[name] for name in reference.state_dict()})
    loaded, expected = nybble.torch.from_pretrained(folder, dtype="float32"), reference(tokens)[0]
    assert not any("_proj" in name for name, _ in loaded.named_parameters())
    assert (loaded(tokens).logits - expected).norm() <= 1e-4 * expected.norm()


def projections(model):
    return {name: module for name, module in model.named_modules() if name.endswith("_proj")}
