"""The host's programs that nsbox starts without being asked to by name.

Not from PATH, where an activated virtualenv puts a folder that a sandbox may have written.
"""

import os
import subprocess
from collections.abc import Sequence

SYSTEM_PATH = "/usr/bin:/bin:/usr/sbin:/sbin:/usr/local/bin:/run/current-system/sw/bin"


def find(name: str) -> str | None:
    paths = (f"{folder}/{name}" for folder in SYSTEM_PATH.split(":"))
    return next((path for path in paths if os.access(path, os.X_OK)), None)


def run(argv: Sequence[str], *kept: str) -> subprocess.CompletedProcess[bytes]:
    """With only the `kept` variables, as others could name a library or a configuration there."""
    env = {name: os.environ[name] for name in kept if name in os.environ} | {"PATH": SYSTEM_PATH}
    return subprocess.run(argv, env=env, input=b"", capture_output=True, check=False)
