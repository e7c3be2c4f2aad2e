import os

import pytest

import nybble


@pytest.fixture(scope="session")
def torch():
    return pytest.importorskip("torch")


@pytest.fixture(scope="session")
def cuda():
    if nybble.best_device() == "cpu":
        (pytest.fail if os.environ.get("NYBBLE_REQUIRE_GPU") else pytest.skip)("no GPU")
    if not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("this torch has no CUDA")
    return "cuda:0"


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    return "cpu" if request.param == "cpu" else request.getfixturevalue("cuda")


@pytest.fixture(scope="session")
def q():
    return nybble.random_matrix("int4-g32", (96, 256))


@pytest.fixture(scope="session")
def p(q):
    return nybble.pack(q)
