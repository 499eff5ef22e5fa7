"""`image build`: the packages or the image that a recipe starts from, then its steps."""

from __future__ import annotations

import hashlib
import os
import shlex
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import msgspec

import nsbox
from nsbox.errors import PolicyError, SetupError
from nsbox.image_build import bootstrap
from nsbox.image_build.recipes import Recipe, Step
from nsbox.images import drafts, etc, importing, listing
from nsbox.images.drafts import Draft, Origin
from nsbox.images.progress import Progress
from nsbox.images.store import Image, Store, Version, check_name, digest_of
from nsbox.images.writer import Limits, Writer
from nsbox.policy import layers
from nsbox.system.folder_handle import Folder, is_dir

# Every sandbox has its own. /home is shown whole, with the sandbox's own folder mounted within.
_NOT_KEPT = "dev", "proc", "sys", "tmp", "run", "recipe"
_MOUNT_POINTS = "home/sandbox", "var/tmp"


def build(
    recipe: Recipe, sources: Sequence[str], force: bool, limits: Limits, progress: Progress
) -> Version:
    """`sources` are files of apt's, to use in place of the host's."""
    store, name = Store(), check_name(recipe.name)
    with ExitStack() as stack:
        start = stack.enter_context(store.open(recipe.image)) if recipe.image else None
        key = _key(recipe, start, sources)
        if not force and (known := store.versions(name)) and known[-1].recipe == key:
            progress.note(f"{name} is already built from this recipe; --force builds it again")
            return known[-1]
        if recipe.steps and layers.resolve({}).policy.images.require_signed:
            raise PolicyError("signed images are required here, so no step can run in a new one")
        env = (start.description.env if start else {}) | recipe.env
        cwd = recipe.cwd or (start.description.cwd if start else None)
        draft = stack.enter_context(drafts.new(store))
        root = f"{draft.scratch()}/root" if recipe.steps else draft.rootfs
        with Writer(root, limits, progress) as writer:
            if start:
                progress.begin(f"copying {start.name}")
                with Folder(os.path.realpath(start.rootfs)) as folder:
                    importing.copy(folder, writer)
            else:
                bootstrap.install(recipe.packages, sources, draft, writer)
            for path in _MOUNT_POINTS if recipe.steps else ():
                writer.ensure_folder(path)
            importing.finish(writer, cwd)
        if recipe.steps:
            _run_steps(recipe, root, {"env": env, "cwd": cwd or "/", **recipe.limits}, progress)
            _collect(root, draft, limits, progress)
        return draft.publish(name, Origin(recipe.source, env, cwd, recipe=key), progress)


def _key(recipe: Recipe, start: Image | None, sources: Sequence[str]) -> str:
    """Changes when anything does that nsbox can see. Newer packages it cannot."""
    shown = [path for step in recipe.steps for path in step.files.values()]
    contents = [_state_of(path) for path in [*sources, *shown]]
    steps = [(step.command, list(step.files), step.allow_hosts) for step in recipe.steps]
    parts = start and start.version.digest, recipe.packages, steps, recipe.env, recipe.cwd
    return digest_of(ascii([*parts, *contents]).encode())


def _state_of(path: str) -> str | None:
    try:
        if os.path.isdir(path):
            return digest_of(listing.encode(listing.scan(path, Progress())))
        if not os.path.isfile(path):
            return None
        with open(path, "rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
            return f"{os.fstat(file.fileno()).st_mode:o} {digest}"
    except OSError as error:
        raise PolicyError(f"cannot read {path}: {error}") from None


def _run_steps(recipe: Recipe, root: str, settings: dict[str, Any], progress: Progress) -> None:
    with Folder(root) as folder:
        kept = [n for n, info in folder.entries("").items() if is_dir(info) and n not in _NOT_KEPT]
    if "etc" in kept:  # shown whole, it covers the files that a sandbox would be given
        etc.furnish(f"{root}/etc")
    # Pairs, as a name may hold a colon. A mount point cannot be swapped for a link by a step.
    settings |= {"rootfs": root, "read_write": [(f"{root}/{name}", f"/{name}") for name in kept]}
    # Whatever defaults the configuration has for ordinary runs.
    settings |= dict.fromkeys(["workspace", "python", "max_total_size", "max_inodes"])
    settings |= {"policy": "build", "env_mode": "clean"}
    umask = os.umask(0o022)  # a sandbox inherits it, and the image must not depend on it
    try:
        for number, step in enumerate(recipe.steps, 1):
            _run_step(step, f"step {number} of {len(recipe.steps)}", settings, progress)
    finally:
        os.umask(umask)


def _run_step(step: Step, label: str, settings: dict[str, Any], progress: Progress) -> None:
    words = step.command if isinstance(step.command, str) else shlex.join(step.command)
    progress.begin(f"{label}: {words[:200]}")
    if step.allow_hosts:
        progress.note(f"it may reach {', '.join(step.allow_hosts)}")
    shown = [(path, os.path.normpath(f"/recipe/{name}")) for name, path in step.files.items()]
    network: dict[str, Any] = {"allow_hosts": step.allow_hosts} if step.allow_hosts else {}
    try:
        result = nsbox.run(step.command, read_only=shown, **settings, **network)
    except nsbox.Error as error:
        raise SetupError(f"{label} cannot run: {error}") from error
    if not result.ok:
        for output in result.stdout, result.stderr:
            for line in output.decode(errors="replace").splitlines()[-20:]:
                progress.note(f"| {line[:500]}")
        for violation in result.violations[:5]:
            progress.note(f"{violation.description}; {violation.hint}")
        why = nsbox.CommandError(msgspec.structs.replace(result, stderr=b""))  # it was just shown
        raise PolicyError(f"{label} failed: {why}")


def _collect(root: str, draft: Draft, limits: Limits, progress: Progress) -> None:
    """What the steps left is as untrusted as any import."""
    progress.begin("collecting the files")
    with Folder(root) as folder, Writer(draft.rootfs, limits, progress) as writer:
        importing.copy(folder, writer)
        importing.finish(writer)
