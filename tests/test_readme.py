import re
from pathlib import Path

from tests.helpers import run_python


def test_the_example_runs():
    (example,) = re.findall(r"```python\n(.*?)```", (Path(__file__).parents[1] / "README.md").read_text(), re.DOTALL)
    assert "Chosen: " in run_python(example)
