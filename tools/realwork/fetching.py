"""Getting what the cases need, on the host and with each registry's own client."""

import hashlib
import os
import re
import shutil
import subprocess
import sys

PIP = "/usr/bin/python3", "-m", "pip", "download", "--quiet", "--disable-pip-version-check"


def _run(*words, **options):
    return subprocess.run(words, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def _is_installed(package):
    query = ["dpkg-query", "-W", "-f", "${db:Status-Status}", package]
    return subprocess.run(query, capture_output=True).stdout == b"installed"


def install(chosen):
    wanted = {"iproute2", "python3-pip", *(package for case in chosen for package in case.apt)}
    if any(case.npm for case in chosen) and not shutil.which("npm"):
        wanted.add("npm")
    if missing := sorted(package for package in wanted if not _is_installed(package)):
        print("installing", *missing, file=sys.stderr)
        env = os.environ | {"DEBIAN_FRONTEND": "noninteractive"}
        _run("apt-get", "-qq", "update")
        _run("apt-get", "-qq", "install", "-y", "--no-install-recommends", *missing, env=env)


def seed(case, cache):
    """The folder of a case's downloads, which cases with the same ones share."""
    wanted = case.debian_source, case.sdist, case.wheels, case.npm
    folder = cache / hashlib.sha256(repr(wanted).encode()).hexdigest()[:16]
    if not folder.exists():
        draft = folder.with_suffix(".part")
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
        _download(case, draft, cache)
        draft.rename(folder)
    return folder


def _download(case, folder, cache):
    if case.debian_source:
        _debian_source(case.debian_source, folder, cache / "apt")
    if case.sdist:
        _run(*PIP, "--no-deps", "--no-binary", case.sdist.split("=")[0], "-d", folder, case.sdist)
        (archive,) = folder.iterdir()
        archive.rename(folder / "source.tar")
    if case.wheels:
        _run(*PIP, "--only-binary", ":all:", "-d", folder / "wheels", *case.wheels)
    if case.npm:
        (folder / "package.json").write_text('{"private": true}\n')
        quiet = "--no-audit", "--no-fund", "--loglevel=error"
        _run("npm", "install", "--save-exact", "--ignore-scripts", *quiet, *case.npm, cwd=folder)


def _debian_source(wanted, folder, apt):
    """Only the upstream version is pinned: the archive drops a revision when it gets a new one."""
    name, version = wanted.split("=")
    _run(*_apt_for_sources(apt), "source", "--download-only", "--only-source", name, cwd=folder)
    upstream = re.compile(rf"{re.escape(f'{name}_{version}')}\.orig\.tar\.\w+")
    for path in list(folder.iterdir()):
        if upstream.fullmatch(path.name):
            path.rename(folder / "source.tar")
        elif ".debian.tar." in path.name:
            path.rename(folder / "debian.tar")
        else:
            path.unlink()
    if not (folder / "source.tar").exists():
        sys.exit(f"this release of Debian does not have {name} {version}")


def _apt_for_sources(folder):
    """apt-get with lists of its own, for the sources of the host's Debian archives."""
    parts, lists = folder / "sources.list.d", folder / "lists"
    for path in parts, lists / "partial":
        path.mkdir(parents=True, exist_ok=True)
    form = "deb-src $(REPO_URI) $(RELEASE) main\n"
    lines = _run("apt-get", "indextargets", "--format", form, "Origin: Debian").splitlines(True)
    (parts / "debian.list").write_text("".join(sorted(set(lines))))
    settings = {"Dir::Etc::SourceList": os.devnull, "Dir::Etc::SourceParts": parts}
    settings |= {"Dir::State::Lists": lists, "Dir::Cache": folder, "APT::Sandbox::User": "root"}
    apt = ["apt-get", "-qq", *(f"-o{key}={value}" for key, value in settings.items())]
    _run(*apt, "update")
    return apt
