"""What this machine and this build hold."""

from typing import Any, NamedTuple

from . import _core


class Device(NamedTuple):
    name: str  #: "cpu", "cuda:0"
    model: str
    path: str  #: The kernels in use: "avx512", "sm_90".
    cores: int

    def __str__(self) -> str:
        return self.name


class BuildInfo(NamedTuple):
    version: str
    cpu_paths: list[str]
    cuda_architectures: list[str]  #: Empty in a build without CUDA.
    tuned_gpu_kernels: bool
    xe_architectures: list[str]  #: Empty in a build without Xe.


def devices() -> list[Device]:
    """The devices that are present, the CPU first."""
    return [Device(*fields) for fields in _core.devices()]


def copy_to(array: Any, device: object) -> Any:
    """A contiguous copy: a NumPy array on the CPU, and elsewhere one that speaks DLPack."""
    return _core.copy_to(array, str(device))


def build_info() -> BuildInfo:
    """The version, and the kernels that this build holds."""
    return BuildInfo(*_core.build_info())
