"""The check that keeps `pip install` from leaving a GPU idle."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

CHECK = Path(__file__).parents[2] / "python" / "refuse_idle_gpu.cmake"


@pytest.mark.parametrize(
    ("wanted", "has_toolkit", "refused"),
    [("AUTO", False, True), ("AUTO", True, False), ("OFF", False, False)],
)
def test_a_gpu_without_a_toolkit_stops_the_build(tmp_path, wanted, has_toolkit, refused):
    mock = tmp_path / "nvidia-smi"
    mock.write_text("#!/bin/sh\necho 'GPU 0: NVIDIA H100'\n")
    mock.chmod(0o755)
    options = [f"-DNYBBLE_CUDA={wanted}", f"-DNYBBLE_HAS_CUDA={has_toolkit}"]
    result = subprocess.run(
        [shutil.which("cmake") or pytest.skip("no cmake"), *options, "-P", CHECK],
        env={**os.environ, "PATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert (result.returncode != 0) == refused
    assert ("NYBBLE_CUDA=OFF" in result.stderr) == refused
