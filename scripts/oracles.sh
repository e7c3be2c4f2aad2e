#!/usr/bin/env bash
# Compares each format with its own library, and tests nybble in PyTorch and ONNX Runtime:
#   oracles.sh BUILD_FOLDER [PYTEST_ARGUMENT...]
# The folder must hold the command and the Python package, as `make test` leaves it. The libraries
# take several GB, so they get an environment of their own, which uv fills much faster than pip.
set -euo pipefail
cd "$(dirname "$0")/.."

build=$(realpath "$1")
environment=$PWD/.venv/oracles
if [[ ! -x $environment/bin/uv ]]; then
  python3 -m venv "$environment"
  "$environment/bin/pip" install --quiet --disable-pip-version-check uv
fi
"$environment/bin/uv" pip install --quiet --python "$environment" -r tests/oracles/requirements.txt

cmake -B "$build" --log-level=WARNING -DNYBBLE_ONNXRUNTIME=ON > /dev/null
cmake --build "$build" -j "$(nproc)" --target nybble_onnxruntime

# The hub's client overflows on a timeout of more than 24 days, which some mirrors ask for.
((${HF_HUB_ETAG_TIMEOUT:-0} <= 86400)) || export HF_HUB_ETAG_TIMEOUT=86400

# uv installs no bytecode. Without it, each of the tests' processes would compile torch anew.
unset PYTHONDONTWRITEBYTECODE
export PATH=$build/bin:$PATH PYTHONPATH=$build/python
pytest=("$environment/bin/python" -m pytest -q -p no:cacheprovider --disable-warnings "${@:2}")

# In two processes, as the tests of nybble.torch hide the other libraries and need torch.compile.
# They run at once, so their idle threads must not spin.
export OMP_WAIT_POLICY=passive
"${pytest[@]}" tests/torch > "$build/torch_tests.log" 2>&1 &
status=0
"${pytest[@]}" tests/oracles tests/onnxruntime tests/python/test_torch.py || status=1
wait $! || status=1
cat "$build/torch_tests.log"
exit "$status"
