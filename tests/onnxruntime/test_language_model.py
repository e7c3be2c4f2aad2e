"""A real model, quantized by ONNX Runtime's own tool: logits, the page's code and the benchmark."""

import json
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import onnxruntime_genai
import pytest
from graphs import error, session, taken
from huggingface_hub import snapshot_download

import nybble

ROOT = Path(__file__).parents[2]
PACKAGE = Path(nybble.__file__).absolute().parents[1]
TEXT = "A matrix is a rectangular array of numbers, arranged in rows and columns. " * 3
CPP_MAIN = """
int main(int, char** argv) {
  Ort::Env env(ORT_LOGGING_LEVEL_VERBOSE);
  open_with_nybble(env, argv[1], argv[2]);
}
"""

measured = pytest.mark.skipif(
    nybble.devices()[0].path in ("generic", "neon", "dotprod"), reason="the page does not force"
)


def run_script(path, *arguments):
    """In this process, where torch may be loaded already."""
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(path.parent)
        patch.setattr(sys, "argv", [str(path), *map(str, arguments)])
        runpy.run_path(str(path), run_name="__main__")


def snippets(language):
    page = (ROOT / "docs" / "onnxruntime.md").read_text()
    return re.findall(f"```{language}\n(.*?)```", page, re.DOTALL)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    source = snapshot_download(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        allow_patterns=["*.json", "*.txt", "model.safetensors"],
    )
    root = tmp_path_factory.mktemp("genai")
    builder = Path(onnxruntime_genai.__file__).parent / "models" / "builder.py"
    run_script(builder, "-i", source, "-o", root / "model", "-c", root, "-p", "int4", "-e", "cpu")
    return root / "model"


@pytest.fixture(scope="module")
def logits(folder):
    """By accuracy level: without the plugin, and with it."""
    tokens = onnxruntime_genai.Tokenizer(str(folder)).encode(TEXT).astype(np.int64)[None]
    model = onnx.load(folder / "model.onnx", load_external_data=False)
    products = [node for node in model.graph.node if node.op_type == "MatMulNBits"]
    inputs = {cache.name: np.zeros((1, 3, 0, 64), np.float32) for cache in model.graph.input}
    inputs |= {"input_ids": tokens, "attention_mask": np.ones_like(tokens)}

    def at_level(level):
        for node in products:
            next(field for field in node.attribute if field.name == "accuracy_level").i = level
        path = folder / f"level{level}.onnx"
        onnx.save(model, path)
        stock, plugin = onnxruntime.InferenceSession(path), session(path)
        assert len(taken(plugin)) == len(products) == 151
        return [each.run(["logits"], inputs)[0] for each in (stock, plugin)]

    return {level: at_level(level) for level in (0, 4)}


def test_level_0_gives_the_runtimes_logits(logits):
    stock, plugin = logits[0]
    assert error(plugin, stock) < 1e-4
    assert np.abs(plugin - stock).max() < 1e-4 * np.abs(stock).max()


def test_level_4_is_as_close_to_level_0_as_the_runtimes(logits):
    stock, plugin = (error(fast, logits[0][0]) for fast in logits[4])
    assert plugin < 1.25 * stock


@measured
def test_the_pages_python(folder):
    """In one process, where each of the two packages loads a runtime of its own."""
    again = "nybble.onnxruntime.session('model/model.onnx')"
    result = subprocess.run(
        [sys.executable, "-c", "\n".join([*snippets("python"), again])],
        cwd=folder.parent,
        env=os.environ | {"NYBBLE_VERBOSE": "1", "PYTHONPATH": str(PACKAGE)},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    assert nybble.onnxruntime.PROVIDER in result.stdout
    assert "The capital of France is Paris" in result.stdout
    # With the f32 scales that the file has, the name would be int4-g32-f32.
    assert re.search(r"int4-g32 M=1 N=49152 K=576: cpu/\w+/few_rows/int8", result.stderr)


@measured
def test_the_pages_cpp(folder, tmp_path):
    plugin = Path(nybble.onnxruntime.library_path()).resolve()
    commands = json.loads((plugin.parents[1] / "compile_commands.json").read_text())
    command = next(each["command"] for each in commands if "/integrations/onnx" in each["file"])
    headers = [f"-I{path}" for path in re.findall(r"-isystem (\S+)", command)]
    (runtime,) = Path(onnxruntime.__file__).parent.glob("capi/libonnxruntime.so*")
    (tmp_path / "libonnxruntime.so.1").symlink_to(runtime)
    (tmp_path / "main.cpp").write_text(snippets("cpp")[0] + CPP_MAIN)
    build = ["c++", "main.cpp", *headers, runtime, "-Wl,-rpath,$ORIGIN"]
    subprocess.run(build, cwd=tmp_path, check=True)
    command = [tmp_path / "a.out", plugin, folder / "model.onnx"]
    log = subprocess.run(command, check=True, capture_output=True, text=True).stderr
    assert "placed on [NybbleExecutionProvider]. Number of nodes: 151" in log


def test_the_benchmark(folder, capsys):
    run_script(ROOT / "bench" / "onnxruntime_model.py", folder, "--tokens=4", "--turns=1")
    rows = [line.split()[-3:] for line in capsys.readouterr().out.splitlines()[2:]]
    assert len(rows) == 5
    assert np.array(rows, float).min() > 0
