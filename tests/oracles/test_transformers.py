"""What `nybble quantize` writes runs in transformers, and what transformers decodes, we do."""

import json
import signal
import subprocess

import pytest
import torch
from checks import check, gaussian, projections, save_layer, save_model, tiny_llama
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config, GPT2LMHeadModel
from transformers.integrations.finegrained_fp8 import _dequantize_fp8_weight
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import nybble


def quantize(source, destination, *options):
    command = ["nybble", "quantize", source, destination, "--json", *options]
    return json.loads(subprocess.run(command, check=True, capture_output=True).stdout)


def load_whole(folder, dtype="auto"):
    model, report = AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, output_loading_info=True
    )
    assert not any(report.values())
    return model


@pytest.fixture(scope="module")
def real_model():
    return snapshot_download(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        allow_patterns=["*.json", "*.txt", "model.safetensors"],
    )


@pytest.mark.parametrize(
    "options",
    [
        *("int2-g32-zp", "int3-g64", "int4-g256", "int4-g32-zp", "int5", "int6-zp", "int8"),
        *("nvfp4", "mxfp4", "mxfp6-e2m3", "mxfp8", "fp8", "fp8-block"),
        "int4-g32 --scale-rule least-error --keep-float o_proj",
    ],
)
def test_its_library_reads_back_the_same_values(tmp_path, options):
    tiny_llama(torch.bfloat16).save_pretrained(tmp_path / "float", max_shard_size="150KB")
    report = quantize(tmp_path / "float", tmp_path / "out", "--format", *options.split())
    model = load_whole(tmp_path / "out")
    model(torch.arange(8)[None])  # This decompresses it.
    loaded = nybble.load(tmp_path / "out")
    assert set(loaded) == {layer["name"] for layer in report["layers"] if layer["format"]}
    assert len(loaded) == (6 if "o_proj" in options else 7)
    for name, q in loaded.items():
        # It decodes to the model's type.
        check(q, projections(model)[name].weight, 2**-8)


def test_real_model_still_answers(tmp_path, real_model):
    quantize(real_model, tmp_path / "out", "--format", "int4-g32-zp")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "out")
    question = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(
        question, add_generation_prompt=True, return_tensors="pt"
    )
    tokens = load_whole(tmp_path / "out", torch.float32).generate(
        **prompt, max_new_tokens=8, do_sample=False
    )
    assert "Paris" in tokenizer.decode(tokens[0])


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_interrupted_job_leaves_nothing(tmp_path, real_model, number):
    command = ["nybble", "quantize", real_model, tmp_path / "out", "--scale-rule", "least-error"]
    # A job started in the background would inherit that SIGINT is ignored.
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, preexec_fn=lambda: signal.signal(number, signal.SIG_DFL)
    ) as job:
        assert b"%" in job.stderr.readline()
        assert any(tmp_path.iterdir())
        job.send_signal(number)
        assert job.wait() == -number
    assert not any(tmp_path.iterdir())


def test_gpt_oss_experts(tmp_path):
    blocks = torch.randint(256, (3, 40, 5, 16), dtype=torch.uint8)
    scales = torch.randint(118, 126, (3, 40, 5), dtype=torch.uint8)
    bias = gaussian(3, 40).bfloat16()
    name = "model.layers.0.mlp.experts.down_proj"
    tensors = {f"{name}_blocks": blocks, f"{name}_scales": scales, f"{name}_bias": bias}
    model = save_model(tmp_path, tensors, {"quant_method": "mxfp4"})
    assert list(model.layers) == [name]
    for expert, weight in enumerate(convert_moe_packed_tensors(blocks, scales)):
        check(model[f"{name}[{expert}]"], weight.T)
        assert model.bias(f"{name}[{expert}]").tolist() == bias[expert].tolist()


@pytest.mark.parametrize("scale_type", [torch.float32, torch.bfloat16, torch.float8_e8m0fnu])
def test_block_fp8_with_partial_blocks(tmp_path, scale_type):
    weight = (5000 * gaussian(200, 576)).clamp(-448, 448).to(torch.float8_e4m3fn)
    scales = (1e-3 * (0.1 + torch.rand(2, 5))).to(scale_type)
    config = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    q = save_layer(tmp_path, {"weight": weight, "weight_scale_inv": scales}, config)
    check(q, _dequantize_fp8_weight(weight, scales, [128, 128], torch.float32))


def test_gpt2_weights_are_turned_around(tmp_path):
    model = GPT2LMHeadModel(GPT2Config(n_embd=32, n_layer=1, n_head=2))
    model.save_pretrained(tmp_path)
    weight = nybble.load(tmp_path).float_weight("transformer.h.0.attn.c_proj")
    module, x = model.transformer.h[0].attn.c_proj, gaussian(3, 32)
    torch.testing.assert_close(x @ torch.tensor(weight).T + module.bias, module(x))
