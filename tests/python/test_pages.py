"""The code of the pages that need no file and no other package."""

import re
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("page", "shape"),
    [("README.md", (8, 4096)), ("docs/scaled.md", (16, 1024)), ("docs/groups.md", (3, 512))],
)
def test_a_page_computes_y(page, shape):
    names = {}
    for code in re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL):
        exec(code, names)
    assert names["y"].shape == shape
    assert np.isfinite(names["y"]).all()
    assert names["y"].any()
