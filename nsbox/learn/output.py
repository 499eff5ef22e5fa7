"""The file that a learned policy goes to, which may lie in a folder that the command can write."""

from __future__ import annotations

import errno
import json
import os
from contextlib import suppress
from typing import Any

from nsbox.errors import PolicyError, SetupError
from nsbox.policy import host_paths
from nsbox.system.linux.paths import open_exact


class Output:
    """Checked before the run, and replaced whole after it. Until then it stays as it was."""

    def __init__(self, path: str, untrusted: list[str]) -> None:
        self._given = path
        real = host_paths.resolve("-o", path, untrusted, writing=True).real
        self.folder, self._name = os.path.split(real)
        if not path or (os.path.exists(path) and not os.path.isfile(real)):
            raise PolicyError(f"-o {path}: Not a regular file")
        if path.lower().endswith(".toml"):
            raise PolicyError(f"-o {path}: a learned policy is JSON")
        try:
            os.close(self._open_folder())
            if not os.access(self.folder, os.W_OK):
                raise OSError(errno.EACCES, os.strerror(errno.EACCES))
        except OSError as error:
            raise PolicyError(f"-o {path}: {error.strerror}") from None

    def _open_folder(self) -> int:
        return open_exact(os.fsencode(self.folder), os.O_PATH | os.O_DIRECTORY)

    def write(self, document: dict[str, Any]) -> None:
        try:
            folder = self._open_folder()
            try:
                self._replace(folder, json.dumps(document, indent=2) + "\n")
            finally:
                os.close(folder)
        except OSError as error:
            lost = f"the policy is {json.dumps(document)}"
            raise SetupError(f"cannot write {self._given}: {error.strerror}; {lost}") from None

    def _replace(self, folder: int, text: str) -> None:
        """A rename replaces a link that the command has planted, where a write would follow it."""
        draft = f".nsbox-{os.urandom(8).hex()}"
        fd = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666, dir_fd=folder)
        try:
            with open(fd, "w") as file:
                file.write(text)
            os.replace(draft, self._name, src_dir_fd=folder, dst_dir_fd=folder)
        finally:
            with suppress(FileNotFoundError):
                os.unlink(draft, dir_fd=folder)
