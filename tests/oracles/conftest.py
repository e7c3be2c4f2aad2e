import pytest
import torch

# Some of the libraries would spend minutes in torch.compile.
torch.compiler.set_stance("force_eager")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
