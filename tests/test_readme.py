import re
from pathlib import Path

import pytest

from tests.helpers import run_python


@pytest.mark.parametrize(
    ("page", "printed"),
    [("README.md", "Chosen: "), ("docs/einsum.md", "Constants: 2, held as 1"), ("docs/pytorch.md", "[110000]")],
)
def test_the_example_runs(page, printed):
    if "pytorch" in page:
        pytest.importorskip("torch")
    (example,) = re.findall(r"```python\n(.*?)```", (Path(__file__).parents[1] / page).read_text(), re.DOTALL)
    assert printed in run_python(example)
