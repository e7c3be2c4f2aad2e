"""Runs the MatMulNBits nodes of an ONNX model on nybble's CPU kernels, in stock ONNX Runtime.

>>> session = nybble.onnxruntime.session("model.onnx")
>>> outputs = session.run(None, inputs)
"""

from __future__ import annotations

import os
import threading
from pathlib import Path
from typing import TYPE_CHECKING

from . import _core
from ._error import Error

if TYPE_CHECKING:
    from onnxruntime import InferenceSession, SessionOptions

__all__ = ["PROVIDER", "library_path", "session"]

PROVIDER = "NybbleExecutionProvider"

_registering = threading.Lock()


def library_path() -> str:
    """The plugin, for `register_execution_provider_library(PROVIDER, library_path())`."""
    for library in (Path(_core.__file__).parent / "lib").glob("*nybble_onnxruntime.*"):
        return str(library)
    raise Error(
        "this build of nybble has no ONNX Runtime plugin, which needs ONNX Runtime's headers. "
        "Install nybble again with `pip install --force-reinstall --no-cache-dir "
        "-C cmake.define.NYBBLE_ONNXRUNTIME=ON .`, which downloads them. With no network, add "
        "`-C cmake.define.ONNXRUNTIME_INCLUDE_DIR=FOLDER`, naming the folder that holds "
        "onnxruntime_c_api.h of version 1.24 or later.",
        "unsupported",
    )


def session(
    path: str | os.PathLike[str] | bytes,
    sess_options: SessionOptions | None = None,
    *,
    force: bool = False,
) -> InferenceSession:
    """A session on the CPU in which nybble computes MatMulNBits, and the runtime all else.

    `path` is a model's file or its bytes. On processors where nybble's speed is unmeasured, such
    as Arm's, it takes nodes only with `force`.
    """
    import onnxruntime

    def our_devices() -> list[onnxruntime.OrtEpDevice]:
        return [device for device in onnxruntime.get_ep_devices() if device.ep_name == PROVIDER]

    with _registering:
        if not our_devices():
            onnxruntime.register_execution_provider_library(PROVIDER, library_path())
    options = sess_options or onnxruntime.SessionOptions()
    settings = {"threads": str(options.intra_op_num_threads), "force": str(int(force))}
    providers = None
    if PROVIDER in onnxruntime.get_available_providers():
        providers = [(PROVIDER, settings), "CPUExecutionProvider"]
    elif not _has_plugin(options):
        # 1.24 takes a plugin only through the options, which then keep it.
        options.add_provider_for_devices(our_devices(), settings)
    # With a fallback, the runtime would answer an error by going on without the plugin.
    return onnxruntime.InferenceSession(path, options, providers, enable_fallback=False)


def _has_plugin(options: SessionOptions) -> bool:
    try:
        options.get_session_config_entry(f"ep.{PROVIDER.lower()}.threads")
    except RuntimeError:
        return False
    return True
