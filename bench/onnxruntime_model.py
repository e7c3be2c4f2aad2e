"""Times a language model in ONNX Runtime, without the plugin and with it.

The model is a decoder as onnxruntime-genai's builder writes it for the CPU. The two take turns,
and each figure is a median. The time in MatMulNBits is from the runtime's profiler, which runs in
separate sessions.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import onnxruntime

import nybble

Inputs = dict[str, Any]

CONTENDERS: dict[str, Callable[..., onnxruntime.InferenceSession]] = {
    "stock": partial(onnxruntime.InferenceSession, providers=["CPUExecutionProvider"]),
    "nybble": partial(nybble.onnxruntime.session, force=True),
}


def session_options(threads: int, profile: Path | None = None) -> onnxruntime.SessionOptions:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # Otherwise one session's idle threads would spin during the other's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if profile:
        options.enable_profiling = True
        options.profile_file_prefix = str(profile)
    return options


def step_inputs(decoder: dict[str, Any], tokens: int, context: int) -> Inputs:
    """Random tokens, after a random cache."""
    random = np.random.default_rng(0)
    inputs: Inputs = {
        "input_ids": random.integers(1000, size=(1, tokens)),
        "attention_mask": np.ones((1, context + tokens), np.int64),
    }
    shape = (1, decoder["num_key_value_heads"], context, decoder["head_size"])
    for layer in range(decoder["num_hidden_layers"]):
        for names in "past_key_names", "past_value_names":
            inputs[decoder["inputs"][names] % layer] = random.standard_normal(shape, np.float32)
    return inputs


def milliseconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return 1e3 * (time.perf_counter() - start)


def take_turns(calls: list[Callable[[], object]], turns: int) -> list[float]:
    times = [[milliseconds(call) for call in calls] for _ in range(1 + turns)]
    return [median(column) for column in zip(*times[1:], strict=True)]


def product_milliseconds(profile: Path) -> float:
    """A run's time in MatMulNBits, under either provider."""
    runs = [0]
    for event in json.loads(profile.read_text()):
        node = event.get("args", {})
        if event["name"] == "model_run":
            runs.append(0)
        elif node.get("op_name", "").startswith(("MatMulNBits", nybble.onnxruntime.PROVIDER)):
            runs[-1] += event["dur"]
    return median(runs[1:-1]) / 1e3


def time_whole_model(model: Path, threads: int, inputs: Inputs, turns: int) -> list[float]:
    sessions = [load(model, session_options(threads)) for load in CONTENDERS.values()]
    return take_turns([partial(session.run, ["logits"], inputs) for session in sessions], turns)


def time_products(model: Path, threads: int, inputs: Inputs, turns: int) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        sessions = [
            load(model, session_options(threads, Path(folder, name)))
            for name, load in CONTENDERS.items()
        ]
        take_turns([partial(session.run, ["logits"], inputs) for session in sessions], turns)
        return [product_milliseconds(Path(session.end_profiling())) for session in sessions]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="with genai_config.json")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=256, help="in the prompt")
    parser.add_argument("--turns", type=int, default=7, help="for the prompt; decoding has 8 times")
    arguments = parser.parse_args()
    decoder = json.loads((arguments.folder / "genai_config.json").read_text())["model"]["decoder"]
    model, threads = arguments.folder / decoder["filename"], arguments.threads

    def report(name: str, times: list[float]) -> None:
        print(f"{name:24}{times[0]:10.2f}{times[1]:10.2f}{times[0] / times[1]:8.2f}", flush=True)

    print(
        f"ONNX Runtime {onnxruntime.__version__}, {threads} threads of {nybble.devices()[0].model}"
    )
    print(f"{'ms':24}{'stock':>10}{'nybble':>10}{'ratio':>8}")
    loads = [partial(load, model, session_options(threads)) for load in CONTENDERS.values()]
    report("loading", take_turns([*loads], 3))
    for step, tokens, context, turns in (
        ("prompt", arguments.tokens, 0, arguments.turns),
        ("decoding", 1, arguments.tokens, 8 * arguments.turns),
    ):
        inputs = step_inputs(decoder, tokens, context)
        report(f"{step}, MatMulNBits", time_products(model, threads, inputs, turns))
        report(f"{step}, whole model", time_whole_model(model, threads, inputs, turns))


if __name__ == "__main__":
    main()
