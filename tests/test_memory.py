"""The supervisor's memory does not grow with the work that it has finished."""

import json
import sys

import pytest
from support import outside

CODE = """
import nsbox, psutil
def peak():
    (supervisor,) = psutil.Process().children()
    with open(f"/proc/{supervisor.pid}/status") as status:
        return int(status.read().split("VmHWM:")[1].split()[0]) >> 10
run, big = %s, bytes(2 << 20)
assert run(["cat"], input=big, max_output="2m").stdout == big
first = peak()
assert all(run(["cat"], input=big, max_output="2m").ok for _ in range(30))
print(peak() - first)
"""


@pytest.mark.parametrize("run", ["nsbox.run", "nsbox.Sandbox().run"])
def test_input_and_output_are_let_go(run):
    """120 MiB pass through it."""
    assert json.loads(outside([sys.executable, "-c", CODE % run])) < 24
