"""Running mmdebstrap, whose archive of a new system goes straight into a `Writer`."""

from __future__ import annotations

import os
import pwd
import re
import signal
import subprocess
import threading
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO

from nsbox.errors import PolicyError, SetupError
from nsbox.image_build import apt
from nsbox.images import archive, programs
from nsbox.images.drafts import Draft
from nsbox.images.progress import Progress
from nsbox.images.writer import Writer
from nsbox.system.linux.process import die_with_parent

_SLIM = (
    *(f"path-exclude=/usr/share/{name}/*" for name in ("doc", "info", "locale", "man")),
    "path-include=/usr/share/doc/*/copyright",
    "path-include=/usr/share/man/man[1-9]",  # some packages put links there
)
# These come from the host, and can name its network or hold its passwords. The hook runs
# outside the chroot, where a package's link (resolv.conf often is one) would lead to a host's file.
_FORGET = (
    'cd "$1/etc" && rm -rf apt/sources.list apt/sources.list.d/* apt/apt.conf.d/99mmdebstrap'
    " resolv.conf hostname && : >resolv.conf && : >hostname"
)
# The packages' scripts would see any other variable too, and PYTHONPATH, say, would mislead them.
_INHERITED = re.compile(r"(?i:(https?|ftp|no)_proxy)|APT_CONFIG|SOURCE_DATE_EPOCH")
_PATH = "/usr/sbin:/usr/bin:/sbin:/bin"
_FILE_MIRRORS = "/usr/share/mmdebstrap/hooks/file-mirror-automount"
_TASKS = re.compile(rb"I: (running apt-get update|downloading|extracting|installing|creating tar)")


def _launcher() -> list[str]:
    """mmdebstrap mounts, so either way it runs in a mount namespace of its own."""
    mmdebstrap = programs.find("mmdebstrap")
    if os.geteuid() == 0:
        private = "--mount", "--propagation=private", "--pid", "--mount-proc", "--kill-child"
        return [programs.find("unshare"), *private, mmdebstrap, "--mode=root"]
    programs.find("newuidmap")
    otherwise = "or build as root, or import an image"
    try:
        user = pwd.getpwuid(os.geteuid()).pw_name
    except KeyError:
        why = f"user {os.geteuid()} has no account, so no subordinate ids"
        raise SetupError(f"cannot install packages: {why}; get one, {otherwise}") from None
    for path in Path("/etc/subuid"), Path("/etc/subgid"):
        if not (path.exists() and f"\n{user}:" in "\n" + path.read_text()):
            remedy = f"sudo usermod --add-subuids FIRST-LAST --add-subgids FIRST-LAST {user}"
            why = f"{path} has no ids for {user}"
            raise SetupError(f"cannot install packages: {why}; add 65536 ({remedy}), {otherwise}")
    # Should nsbox be killed, `timeout` hands the signal to all of mmdebstrap's processes.
    guard = programs.find("setpriv"), "--pdeathsig=TERM", "timeout", "--kill-after=30", "0"
    return [*guard, mmdebstrap, "--mode=unshare"]


def install(packages: Sequence[str], sources: Sequence[str], draft: Draft, writer: Writer) -> None:
    command = [*_launcher(), "--variant=essential", "--format=tar", "--skip=check/signed-by"]
    lists = apt.sources(sources, f"{draft.path}/sources")
    command += [f"--include={','.join(packages)}", *(f"--dpkgopt={option}" for option in _SLIM)]
    if any(b"file:" in Path(path).read_bytes() for path in lists):
        command.append(f"--hook-dir={_FILE_MIRRORS}")
    with open(settings := f"{(scratch := draft.scratch())}/apt.conf", "x") as file:
        os.fchmod(file.fileno(), 0o600 if os.geteuid() == 0 else 0o644)
        file.write(apt.settings())
    _let_in(scratch)
    command += [f"--aptopt={settings}", f"--customize-hook={_FORGET}", "--", "", "-", *lists]
    env = {name: value for name, value in os.environ.items() if _INHERITED.fullmatch(name)}
    _run(command, {**env, "PATH": _PATH, "TMPDIR": scratch, "LC_ALL": "C.UTF-8"}, writer)


def _let_in(scratch: str) -> None:
    """The users who work below it: the subordinate ones, or for root the one that apt becomes."""
    if os.geteuid():
        os.chmod(scratch, 0o1733)
        return
    with suppress(KeyError):
        os.chown(scratch, 0, pwd.getpwnam("_apt").pw_gid)
        os.chmod(scratch, 0o710)


def _run(command: list[str], env: dict[str, str], writer: Writer) -> None:
    as_root = os.geteuid() == 0
    said: deque[bytes] = deque(maxlen=200)
    with subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        env=env,
        cwd="/",
        umask=0o022,
        start_new_session=True,
        preexec_fn=die_with_parent if as_root else None,
    ) as child:
        assert child.stdout and child.stderr
        listener = threading.Thread(target=_listen, args=(child.stderr, said, writer.progress))
        listener.start()
        failure = None
        try:
            archive.unpack(child.stdout, "mmdebstrap's archive", writer)
        except BaseException as error:
            if not isinstance(error, PolicyError) or child.stdout.read(1):  # it is still at work
                # Root's is a PID namespace that goes at once. The other has to wind up.
                with suppress(ProcessLookupError):
                    os.killpg(child.pid, signal.SIGKILL if as_root else signal.SIGTERM)
                raise
            failure = error
        finally:
            child.stdout.close()
            listener.join()
    if child.returncode:
        errors = [line for line in said if line.startswith((b"E:", b"Err:", b"dpkg:", b" "))]
        cause = programs.complaint(b"".join(errors[:6] or said), 6)
        raise SetupError(f"mmdebstrap failed: {cause}")
    if failure:
        raise failure


def _listen(stderr: IO[bytes], said: deque[bytes], progress: Progress) -> None:
    for line in stderr:
        said.append(line)
        if _TASKS.match(line):
            progress.begin(line[3:].decode(errors="replace").strip().removesuffix("..."))
