import os
import sys

import pytest
import torch

import nybble

# The oracles share this environment, but nybble.torch must need no other quantization package.
OTHERS = ("awq", "bitsandbytes", "compressed_tensors", "gptqmodel", "modelopt", "torchao")
sys.modules.update(dict.fromkeys(OTHERS))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def cuda():
    if "cuda:0" not in map(str, nybble.devices()) or not torch.cuda.is_available():
        (pytest.fail if os.environ.get("NYBBLE_REQUIRE_GPU") else pytest.skip)("no GPU")
    return torch.device("cuda:0")


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    return torch.device("cpu") if request.param == "cpu" else request.getfixturevalue("cuda")
