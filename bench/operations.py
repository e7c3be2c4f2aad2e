"""What `corners.py` times. Each operation returns microseconds, or raises `nybble.Error`."""

import json
import struct
import subprocess
import sys
import tempfile
import timeit
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import nybble
from sources import sources

GROUP = 4
EXPERTS, TOP_K = 8, 2


class Case(NamedTuple):
    format: str
    m: int
    n: int
    k: int


def least_microseconds(call: Callable[[], object]) -> float:
    first = timeit.timeit(call, number=1)
    calls = max(1, int(2e-3 / first))
    return 1e6 * min(timeit.repeat(call, number=calls, repeat=3)) / calls


def gaussian(rows: int, cols: int, dtype: type = np.float32) -> Any:
    values = np.random.default_rng(0).standard_normal(65521, np.float32)
    return np.resize(values.astype(dtype), (rows, cols))


def weights(case: Case) -> nybble.QuantizedMatrix:
    return nybble.random_matrix(case.format, (case.n, case.k))


def write_float_model(folder: Path, w: Any) -> None:
    tensor = {"dtype": "F16", "shape": w.shape, "data_offsets": [0, w.nbytes]}
    header = json.dumps({"model.layers.0.mlp.down_proj.weight": tensor}).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.writelines((struct.pack("<Q", len(header)), header, w.data))
    (folder / "config.json").write_text("{}")


@dataclass(frozen=True)
class Operations:
    command: Path
    device: str

    def run(self, *arguments: object) -> Any:
        command = [str(each) for each in (self.command, *arguments, "--json")]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        if result.returncode == 2:
            raise nybble.Error(result.stderr.strip())
        if result.returncode != 0:
            sys.exit(f"{' '.join(command)} ended with status {result.returncode}\n{result.stderr}")
        return json.loads(result.stdout)

    def gemm(self, case: Case, *flags: str) -> float:
        sizes = (f"--b={case.format}", f"--m={case.m}", f"--n={case.n}", f"--k={case.k}")
        method = (f"--device={self.device}", "--iterations=3", "--rotate=0")
        return float(self.run("gemm", *sizes, *method, *flags)["us"])

    def activations(self, rows: int, cols: int) -> Any:
        x = gaussian(rows, cols, np.float32 if self.device == "cpu" else np.float16)
        return nybble.copy_to(x, self.device)

    def matmul(self, case: Case) -> float:
        return self.gemm(case)

    def fast(self, case: Case) -> float:
        return self.gemm(case, "--precision=fast")

    def groups(self, case: Case) -> float:
        return self.gemm(case._replace(n=-(-case.n // GROUP)), f"--groups={GROUP}")

    def python(self, case: Case) -> float:
        """On a GPU, a call on arrays that are not torch's waits for its result."""
        x, p = self.activations(case.m, case.k), nybble.pack(weights(case), self.device)
        return least_microseconds(lambda: nybble.matmul(x, p))

    def torch(self, case: Case) -> float:
        import torch

        layer = nybble.torch.Linear(weights(case), device=self.device)
        x = torch.from_dlpack(self.activations(case.m, case.k))
        return least_microseconds(lambda: layer(x)[0, 0].item())

    def experts(self, case: Case) -> float:
        """A layer with about as many weights in all as the case."""
        inner = -(-case.n // (3 * EXPERTS))
        gate_up, down = (
            nybble.pack_experts([weights(case._replace(n=n, k=k))] * EXPERTS, self.device)
            for n, k in ((2 * inner, case.k), (case.k, inner))
        )
        ids = np.random.default_rng(0).integers(EXPERTS, size=(case.m, TOP_K), dtype=np.int32)
        routing = (nybble.copy_to(ids, self.device), self.activations(case.m, TOP_K))
        x = self.activations(case.m, case.k)
        return least_microseconds(lambda: nybble.mixture_of_experts(x, *routing, gate_up, down))

    def quantize(self, case: Case) -> float:
        w = gaussian(case.n, case.k, np.float16)
        return least_microseconds(lambda: nybble.quantize(w, case.format))

    def dequantize(self, case: Case) -> float:
        return least_microseconds(weights(case).dequantize)

    def from_tensors(self, case: Case) -> float:
        parts = sources(case.n, case.k)[case.format]()
        return least_microseconds(lambda: nybble.from_tensors(case.format.split()[0], **parts))

    def pack(self, case: Case) -> float:
        q = weights(case)
        return least_microseconds(lambda: nybble.pack(q, self.device))

    def load(self, case: Case) -> float:
        with tempfile.TemporaryDirectory() as name:
            source, result = Path(name), Path(name) / "quantized"
            write_float_model(source, gaussian(case.n, case.k, np.float16))
            self.run("quantize", source / "model.safetensors", result, f"--format={case.format}")
            if not nybble.load(result):
                raise nybble.Error(f"{case.format} leaves a layer with K = {case.k} float")
            return least_microseconds(lambda: list(nybble.load(result).values()))

    def start(self, case: Case) -> float:
        """A new process, up to its first result."""
        program = (
            "import numpy, nybble\n"
            f"q = nybble.random_matrix({case.format!r}, ({case.n}, {case.k}))\n"
            f"x = nybble.copy_to(numpy.ones((1, {case.k}), 'float16'), {self.device!r})\n"
            f"nybble.matmul(x, nybble.pack(q, {self.device!r}))"
        )
        command = [sys.executable, "-c", program]
        return 1e6 * timeit.timeit(lambda: subprocess.run(command, check=True), number=1)
