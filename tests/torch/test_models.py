"""Whole models, against transformers' own run of the dequantized weights."""

import copy
import json
import re
import runpy
import subprocess
import sys
from collections import Counter
from contextlib import contextmanager

import pytest
import torch
import transformers
from accelerate.hooks import AlignDevicesHook, add_hook_to_module, remove_hook_from_module
from huggingface_hub import snapshot_download
from peft import LoraConfig, PromptEncoderConfig, get_peft_model
from safetensors.torch import load_file
from samples import AWQ, GPTQ, ROOT, awq, code_in, error, gptq, mxfp4_stack, save
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import nybble
from nybble.torch import Experts, GatedMLP, Linear, PackedWeight, from_pretrained, quantize_

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = (
    "The lighthouse keeper climbed the stairs every evening, trimmed the wick and wrote the "
    "weather in his log. Ships passed far out at sea, and he never learned their names. When the "
    "lamp was made automatic in 1962, he moved to the village and took up gardening."
)
TOKENS = torch.arange(48).reshape(2, 24) * 7 % 96
TINY = {
    "vocab_size": 96,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "pad_token_id": None,
}


def tiny(folder, model_type, **changes):
    """Saves a random float model, and returns its tensors and its config. `...` omits a field."""
    fields = {name: value for name, value in (TINY | changes).items() if value is not ...}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **fields))
    for name, parameter in model.named_parameters():
        if "norm" not in name:
            parameter.data.normal_(0, 1 if "embed" in name else 0.15)
    model.save_pretrained(folder)
    return load_file(folder / "model.safetensors"), json.loads((folder / "config.json").read_text())


def rewritten(tmp_path, model_type, method, make, **changes):
    """A checkpoint whose projections `make` has replaced, and the same one in floats."""
    floats, config = tiny(tmp_path / "original", model_type, **changes)
    stored = dict(floats)
    for key in floats:
        if key.endswith(("_proj.weight", ".w1.weight", ".w2.weight", ".w3.weight")):
            parts, floats[key] = make(*stored.pop(key).shape)
            stored |= {key.replace("weight", name): part for name, part in parts.items()}
    quantized = save(tmp_path / "quantized", stored, config | {"quantization_config": method})
    return quantized, save(tmp_path / "float", floats, config)


@torch.no_grad()
def logits(model, tokens=TOKENS):
    return model(tokens.to(model.device)).logits


def load_float(folder, dtype=torch.float32):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)


def assert_same_logits(load, load_reference, tokens=TOKENS):
    """Returns the model in float32."""
    expected, model = logits(load_reference(dtype=torch.float32), tokens), load(dtype=torch.float32)
    narrow = load(dtype=torch.bfloat16), load_reference(dtype=torch.bfloat16)
    in_f32, in_bf16, dense_bf16 = (error(logits(m, tokens), expected) for m in (model, *narrow))
    print(f"f32 {in_f32:.1e}, bf16 {in_bf16:.1e}, dense bf16 {dense_bf16:.1e}")
    assert in_f32 <= 1e-4
    assert in_bf16 <= 2 * dense_bf16
    return model


def assert_loads_as(quantized, floats, device="cpu", **options):
    return assert_same_logits(
        lambda dtype: from_pretrained(quantized, device, dtype=dtype, **options),
        lambda dtype: load_float(floats, dtype).to(device),
    )


class Operators(TorchDispatchMode):
    """Counts nybble's operators, and notes the shape of every tensor that takes memory."""

    def __init__(self):
        super().__init__()
        self.calls, self.shapes = Counter(), set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if operator.namespace == "nybble":
            self.calls[operator._opname] += 1
        if isinstance(result, torch.Tensor) and not result.is_meta and 0 not in result.stride():
            self.shapes.add(tuple(result.shape))
        return result


def calls_of(model):
    with Operators() as operators:
        logits(model)
    return dict(operators.calls)


def write_with_the_command(source, destination, format):
    command = ["nybble", "quantize", source, destination, "--format", format]
    subprocess.run(command, check=True, capture_output=True)
    return {
        f"{name}.weight": torch.tensor(q.dequantize())
        for name, q in nybble.load(destination).items()
    }


@pytest.fixture(scope="module")
def real_model():
    return snapshot_download(REAL_MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])


@pytest.mark.parametrize("format", ["int4-g32", "nvfp4", "nf4"])
def test_real_model(tmp_path, real_model, device, format):
    weights = load_file(f"{real_model}/model.safetensors")
    if format == "nf4":  # compressed-tensors does not have it, so it is rounded as it loads.
        source, options = real_model, {"format": format}
        for key in [key for key in weights if "_proj" in key]:
            weights[key] = torch.tensor(nybble.quantize(weights[key], format).dequantize())
    else:
        source, options = tmp_path / "out", {}
        weights |= write_with_the_command(real_model, source, format)

    config = AutoConfig.from_pretrained(real_model)
    model = assert_same_logits(
        lambda dtype: from_pretrained(source, device, dtype=dtype, **options),
        lambda dtype: transformers.LlamaForCausalLM.from_pretrained(
            None, config=config, state_dict=weights, dtype=dtype
        ).to(device),
        AutoTokenizer.from_pretrained(real_model)(TEXT, return_tensors="pt").input_ids,
    )
    assert sum(isinstance(module, PackedWeight) for module in model.modules()) == 4 * 30


@pytest.mark.parametrize(("fuse", "products"), [(True, 8), (False, 14)])
def test_gptq_with_act_order(tmp_path, device, fuse, products):
    model = assert_loads_as(*rewritten(tmp_path, "llama", GPTQ, gptq), device, fuse=fuse)
    assert calls_of(model) == {"linear": products}


def test_unlike_act_orders_stay_apart(tmp_path):
    seeds = iter(range(99))
    folders = rewritten(tmp_path, "llama", GPTQ, lambda n, k: gptq(n, k, next(seeds)))
    assert calls_of(assert_loads_as(*folders)) == {"linear": 14}


@pytest.mark.parametrize(
    ("model_type", "changes", "calls"),
    [
        ("qwen2", {"tie_word_embeddings": True}, {"linear": 8}),  # Biases on q, k and v.
        ("llama", {"mlp_bias": True, "hidden_act": "gelu_pytorch_tanh"}, {"linear": 8}),
        ("llama", {"hidden_act": "gelu_10"}, {"linear": 10}),  # The kernels' GELU has no clamp.
        ("bitnet", {"hidden_act": "silu"}, {"linear": 10}),  # A norm inside its MLP.
        ("mixtral", {"num_local_experts": 4}, {"linear": 4, "experts": 2}),
        (
            "qwen3_moe",
            {"num_experts": 12, "moe_intermediate_size": 32},
            {"linear": 4, "experts": 2},
        ),
    ],
)
def test_awq_in_other_architectures(tmp_path, device, model_type, changes, calls):
    model = assert_loads_as(*rewritten(tmp_path, model_type, AWQ, awq, **changes), device)
    assert calls_of(model) == calls


def test_experts_whose_activation_the_kernels_lack(tmp_path):
    folders = rewritten(tmp_path, "mixtral", AWQ, awq, num_local_experts=3, hidden_act="mish")
    assert "experts" not in calls_of(assert_loads_as(*folders))


def test_mxfp4_experts(tmp_path, device):
    changes = {"num_local_experts": 5, "num_experts_per_tok": 2, "swiglu_limit": 3.0}
    floats, config = tiny(tmp_path / "original", "gpt_oss", **changes)
    stored = dict(floats)
    for key in [
        key for key in floats if key.endswith(("experts.gate_up_proj", "experts.down_proj"))
    ]:
        parts, weight = mxfp4_stack(*stored.pop(key).mT.shape)
        floats[key] = weight.mT
        stored |= {f"{key}_{name}": part for name, part in parts.items()}
    method = {"quantization_config": {"quant_method": "mxfp4"}}
    folders = save(tmp_path / "q", stored, config | method), save(tmp_path / "f", floats, config)
    assert calls_of(assert_loads_as(*folders, device)) == {"experts": 2}


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("gpt2", {}),
        ("falcon", {"head_dim": ...}),
        ("mamba", {}),
        ("mixtral", {"num_local_experts": 3}),
        ("gpt_oss", {"num_local_experts": 4}),
    ],
)
def test_rounding_at_load_is_rounding_in_place(tmp_path, model_type, changes):
    tiny(tmp_path, model_type, **changes)
    loaded = from_pretrained(tmp_path, format="int8-g32")
    swapped = quantize_(load_float(tmp_path), "int8-g32", fuse=True)
    assert torch.equal(logits(loaded), logits(swapped))
    assert 0 < error(logits(loaded), logits(load_float(tmp_path))) < 0.1
    may_stay = r"bias|embed|wte|wpe|head|router|gate\.|A_log|conv1d"
    assert all(p.ndim == 1 or re.search(may_stay, name) for name, p in loaded.named_parameters())


@pytest.fixture
def llama(tmp_path):
    return rewritten(tmp_path, "llama", GPTQ, gptq, vocab_size=100)


def test_loading_makes_no_dense_weight_and_shows_progress(llama, capsys):
    with Operators() as operators:
        from_pretrained(llama[0], dtype=torch.bfloat16)
    assert {shape for shape in operators.shapes if len(shape) > 1 and shape[0] > 16} == {(100, 64)}
    assert "Packing weights: 100%" in capsys.readouterr().err


def test_generates_and_compiles(llama, device):
    model, reference = from_pretrained(llama[0], device), load_float(llama[1]).to(device)
    options = {"inputs": TOKENS.to(device), "max_new_tokens": 6, "do_sample": False}
    assert torch.equal(model.generate(**options), reference.generate(**options))
    products = []

    def backend(graph, inputs):
        products.extend(node for node in graph.graph.nodes if "nybble" in str(node.target))
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    compiled = torch.compile(model, fullgraph=True, backend=backend)
    assert error(logits(compiled), logits(reference)) <= 1e-4
    assert len(products) == 8  # q, k and v still share one.


def test_cuda_generation_compiles_itself_with_a_static_cache(llama, cuda):
    model = from_pretrained(llama[0], cuda)
    options = {"inputs": TOKENS.to(cuda), "max_new_tokens": 6, "do_sample": False}
    expected = model.generate(**options)
    with torch._inductor.config.patch({"triton.cudagraph_or_error": True}):
        assert torch.equal(model.generate(**options, cache_implementation="static"), expected)
    assert hasattr(model, "_compiled_call")


def test_a_model_survives_copies(llama, device):
    model = from_pretrained(llama[0], device)
    other = quantize_(load_float(llama[1]), "nf4", fuse=True).to(device)
    expected = logits(model)
    duplicate = copy.deepcopy(other)
    duplicate.load_state_dict(model.state_dict())
    assert torch.equal(logits(duplicate), expected)
    assert not torch.equal(logits(other), expected)
    for each in (model, other):
        with pytest.raises(ValueError, match="not serializable"):
            each.save_pretrained(llama[0] / "copy")


def test_a_projection_called_alone_sees_a_changed_input(llama):
    attention, x = from_pretrained(llama[0]).model.layers[0].self_attn, torch.randn(3, 64)
    keys = attention.k_proj(x)
    attention.q_proj(x)
    assert torch.equal(attention.k_proj(x.mul_(2)), 2 * keys)


@pytest.mark.parametrize("targets", ["all-linear", ["q_proj", "v_proj"]])
def test_lora_trains_as_on_the_dense_model(llama, device, targets):
    gradients = []
    for model in (from_pretrained(llama[0], device), load_float(llama[1]).to(device)):
        torch.manual_seed(0)
        adapted = get_peft_model(model, LoraConfig(target_modules=targets, init_lora_weights=False))
        trained = {name: p for name, p in sorted(adapted.named_parameters()) if p.requires_grad}
        for parameter in trained.values():
            parameter.data = (
                torch.linspace(-9, 9, parameter.numel()).sin().view_as(parameter).to(device) / 9
            )
        adapted(TOKENS.to(device), labels=TOKENS.to(device)).loss.backward()
        gradients.append({name: parameter.grad for name, parameter in trained.items()})
    found, expected = gradients
    assert found.keys() == expected.keys()
    assert max(error(found[name], expected[name]) for name in found) <= 1e-4


@contextmanager
def editing(*folders):
    """Gives each checkpoint's tensors, and then saves them."""
    states = [copy.deepcopy(load_file(folder / "model.safetensors")) for folder in folders]
    yield states
    for folder, state in zip(folders, states, strict=True):
        save(folder, state, json.loads((folder / "config.json").read_text()))


def put_awq_layer(stored, name, shape):
    """Returns the weight that it stands for."""
    parts, weight = awq(*shape)
    stored |= {f"{name}.{part}": tensor for part, tensor in parts.items()}
    return weight


def test_a_quantized_embedding_is_decoded(tmp_path):
    folders = rewritten(tmp_path, "llama", AWQ, awq)
    with editing(*folders) as (stored, dense):
        for name in ("model.embed_tokens", "lm_head"):
            key = f"{name}.weight"
            dense[key] = put_awq_layer(stored, name, stored.pop(key).shape)
    with pytest.warns(UserWarning, match="1 quantized matrices, such as 'model.embed_tokens'"):
        assert calls_of(assert_loads_as(*folders)) == {"linear": 9}


def test_a_quantized_weight_serves_the_absent_one_that_is_tied_to_it(tmp_path):
    folders = rewritten(tmp_path, "llama", AWQ, awq, tie_word_embeddings=True)
    with editing(*folders) as (stored, dense):
        key = "model.embed_tokens.weight"
        dense[key] = put_awq_layer(stored, "lm_head", stored.pop(key).shape)
    with pytest.warns(UserWarning, match="1 quantized matrices, such as 'lm_head'"):
        assert calls_of(assert_loads_as(*folders)) == {"linear": 8}


@pytest.mark.parametrize(
    ("model_type", "activation", "layer"),
    [
        ("starcoder2", "model.layers.1.mlp.act", "c_proj"),
        ("bloom", "transformer.h.1.mlp.gelu_impl", "dense_4h_to_h"),
    ],
)
def test_awq_divides_an_activation_by_its_scales(tmp_path, model_type, activation, layer):
    folders = rewritten(tmp_path, model_type, AWQ, awq)
    with editing(*folders) as (stored, dense):
        name = f"{activation.rpartition('.')[0]}.{layer}"
        stored.pop(f"{name}.weight", None)
        weight = put_awq_layer(stored, name, dense[f"{name}.weight"].shape)
        scales = stored[f"{activation}.scales"] = (0.5 + torch.rand(weight.shape[1])).half()
        dense[f"{name}.weight"] = weight / scales
    assert_loads_as(*folders)


@pytest.mark.parametrize("way", ["checkpoint", "at load", "in place"])
@torch.no_grad()
def test_t5_keeps_in_float32_what_overflows_float16(tmp_path, way):
    sizes = {"vocab_size": 96, "d_model": 64, "d_kv": 16, "d_ff": 96, "num_layers": 1}
    dense = transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes)).eval()
    dense.encoder.block[0].layer[1].DenseReluDense.wo.weight *= 1e6
    dense.save_pretrained(floats := tmp_path / "float")
    if way == "checkpoint":
        write_with_the_command(floats, tmp_path / "out", "int8-g32")
        model = from_pretrained(tmp_path / "out", dtype=torch.float16)
    elif way == "at load":
        model = from_pretrained(floats, dtype=torch.float16, format="int8-g32")
    else:
        model = quantize_(type(dense).from_pretrained(floats, dtype=torch.float16), "int8-g32")
    assert error(*(m(TOKENS, decoder_input_ids=TOKENS).logits for m in (model, dense))) < 0.02


def test_a_classifier_keeps_its_output_layer():
    model = transformers.LlamaForSequenceClassification(transformers.LlamaConfig(**TINY))
    quantize_(model, "int4-g32")
    assert [name for name, m in model.named_modules() if type(m) is torch.nn.Linear] == ["score"]


@pytest.mark.parametrize(
    "adapter",
    [
        LoraConfig(target_modules=["q_proj", "up_proj"], init_lora_weights=False),
        PromptEncoderConfig(task_type="CAUSAL_LM", num_virtual_tokens=2, encoder_hidden_size=32),
    ],
)
def test_adapters_stay_trainable(tmp_path, llama, adapter):
    model = get_peft_model(load_float(llama[1]), adapter).eval()
    expected, trainable = logits(model), model.get_nb_trainable_parameters()[0]
    quantize_(model, "int8-g32", fuse=True)
    assert model.get_nb_trainable_parameters()[0] == trainable
    assert 0 < error(logits(model), expected) < 0.05
    model.save_pretrained(tmp_path / "adapter")


def test_keep_float_may_be_a_generator(llama):
    model = from_pretrained(llama[1], format="int8", keep_float=iter(["o_proj"]))
    assert type(model.model.layers[0].self_attn.o_proj) is torch.nn.Linear


@pytest.mark.parametrize("part", ["mlp", "mlp.act_fn"])
def test_an_mlp_with_a_hook_is_not_fused(llama, part):
    model, calls = load_float(llama[1]), []
    model(TOKENS, output_hidden_states=True)  # transformers installs hooks of its own.
    model.model.layers[0].get_submodule(part).register_forward_hook(lambda *_: calls.append(part))
    quantize_(model, "int8", fuse=True)
    assert [isinstance(layer.mlp, GatedMLP) for layer in model.model.layers] == [False, True]
    assert len(model(TOKENS, output_hidden_states=True).hidden_states) == 3
    assert calls == [part]


def test_a_hook_on_the_activation_of_experts_is_kept(tmp_path):
    tiny(tmp_path, "mixtral", num_local_experts=3)
    model, calls = load_float(tmp_path), []
    model.model.layers[0].mlp.experts.act_fn.register_forward_hook(lambda *_: calls.append(1))
    quantize_(model, "int8")
    assert not calls
    logits(model)
    assert calls


def test_hooks_of_accelerate_are_refused_until_they_are_removed(llama):
    model = load_float(llama[1])
    mlp = model.model.layers[0].mlp
    add_hook_to_module(mlp.up_proj, AlignDevicesHook("cpu"))
    with pytest.raises(nybble.Error, match=r"0\.mlp\.up_proj' has a hook of accelerate's"):
        quantize_(model, "int8")
    remove_hook_from_module(model, recurse=True)
    quantize_(model, "int8")
    assert type(mlp.up_proj) is Linear


def test_a_fused_mlp_takes_its_input_by_the_name_that_it_had():
    class MLP(transformers.models.llama.modeling_llama.LlamaMLP):
        def forward(self, hidden_states):
            return super().forward(hidden_states)

    parent = torch.nn.Sequential(MLP(transformers.LlamaConfig(**TINY)))
    (mlp,), x = quantize_(parent, "int8", fuse=True), torch.randn(3, 64)
    assert isinstance(mlp, GatedMLP)
    assert torch.equal(mlp(hidden_states=x), mlp(x))


def test_a_model_that_changes_its_weights_is_told_of_keep_float(tmp_path):
    tiny(tmp_path, "rwkv")
    with pytest.raises(AttributeError, match=r"is no tensor, and has no div_.*keep_float"):
        logits(from_pretrained(tmp_path, format="int8"))
    changed = ["attention.output", "feed_forward.value"]
    for remedy in ({"keep_float": changed}, {"rescale_every": 0}):
        model = from_pretrained(tmp_path, format="int8", **remedy)
        assert error(logits(model), logits(load_float(tmp_path))) < 0.05


def without(tensors, part):
    return {name: t for name, t in tensors.items() if part not in name}


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda t, c: (without(t, "1.mlp.up_proj"), c), "no weights for 1 .*1.mlp.up_proj.weight"),
        (
            lambda t, c: (t, c | {"intermediate_size": 32}),
            r"gate_proj.weight: its shape is \(96, 64\)",
        ),
        (
            lambda t, c: (t | {"model.layers.0.mlp.up_proj.bias": torch.ones(96)}, c),
            "up_proj.bias' is not zero, but the model has no such bias",
        ),
        (
            lambda t, c: (t | {"model.layers.0.mlp.act.scales": torch.ones(96)}, c),
            "act.scales' scales an activation that the model lacks",
        ),
        (
            lambda t, c: (t, c | {"quantization_config": {"quant_method": "hqq"}}),
            r"layer 'model.layers.0.* \(hqq\)",
        ),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused(tmp_path, llama, damage, message):
    config = json.loads((llama[0] / "config.json").read_text())
    folder = save(tmp_path / "damaged", *damage(load_file(llama[0] / "model.safetensors"), config))
    with pytest.raises(nybble.Error, match=message):
        from_pretrained(folder)


def test_bad_arguments_are_named(tmp_path, llama):
    quantized, floats = llama
    for path, options, message in [
        (floats, {}, "has no quantized layer; expected one, or a format"),
        (quantized, {"format": "nf4"}, "is quantized already"),
        (quantized, {"keep_float": ["o_proj"]}, "keep_float is .* is quantized already"),
        (quantized, {"dtype": torch.float64}, "dtype is torch.float64"),
        (floats, {"format": "nf4", "keep_float": ["proj"]}, "no linear layer that nybble can take"),
        (quantized, {"device_map": "auto"}, "device_map is 'auto'; expected device in its place"),
        (tmp_path / "absent", {}, "absent"),
    ]:
        with pytest.raises(nybble.Error, match=message):
            from_pretrained(path, **options)


def test_cuda_memory_peaks_at_the_packed_size(real_model, cuda):
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    model = from_pretrained(real_model, cuda, format="int4-g32")
    parts = [*model.parameters(), *(m for m in model.modules() if isinstance(m, PackedWeight))]
    assert torch.cuda.max_memory_allocated() - before <= 1.15 * sum(part.nbytes for part in parts)


def run_script(path, *arguments, monkeypatch):
    monkeypatch.setattr(sys, "argv", [path, *map(str, arguments)])
    runpy.run_path(str(ROOT / path), run_name="__main__")


def test_the_example(monkeypatch, capsys):
    run_script("examples/generate.py", monkeypatch=monkeypatch)
    assert "Paris" in capsys.readouterr().out


def test_the_page(capsys):
    names = {}
    for code in code_in("torch.md"):
        exec(code, names)
    assert isinstance(names["model"].model.layers[0].mlp, GatedMLP)
    assert isinstance(names["experts"], Experts)


def test_the_benchmarks_run(monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "bench")
    arguments = "--shape=tiny", "--rounds=1", "--no-compile"
    run_script("bench/decode.py", *arguments, monkeypatch=monkeypatch)
    assert capsys.readouterr().out.count("\nnybble ") == 3
    arguments = "tiny", "--rounds=1", "--tokens=2"
    run_script("bench/decode_transformers.py", *arguments, monkeypatch=monkeypatch)
    transformers.logging.enable_progress_bar()
    assert capsys.readouterr().out.count("\nnybble ") == 1
