"""The presets of the languages' package managers. Each raises ValueError or OSError."""

from __future__ import annotations

import ast
import html
import json
import re
import sys
import sysconfig
import tempfile
from typing import Any
from urllib.parse import urljoin

from nsbox.network.presets.asking import Asker
from nsbox.network.presets.index import Survey, is_http


def _pip(asker: Asker, survey: Survey) -> None:
    asker.rely_on("~/.config/pip/pip.conf", "~/.pip/pip.conf", "~/.local/lib", "/etc/pip.conf")
    program = asker.find("pip", "pip3")
    if not program:
        asker.rely_on(sysconfig.get_path("purelib"))
    argv = [program] if program else [sys.executable, "-I", "-m", "pip"]
    listed = re.findall(r"(?m)^(\S+?)\.([\w-]+)=(.*)", asker.output([*argv, "config", "list"]))
    config = {
        key: ast.literal_eval(value)
        for wanted in ("global", "install", ":env:")  # the last wins
        for section, key, value in listed
        if section == wanted
    }
    if "index-url" not in config:
        usage = asker.output([*argv, "install", "--help"])
        if not (default := re.search(r"--index-url[^(]*\(default\s+(\S+)\)", usage)):
            raise ValueError("pip names no index; set its index-url")
        config["index-url"] = default[1]
    env = survey.found.env
    bundles = (asker.env.get(name) for name in ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"))
    if bundle := survey.authorities(config.get("cert"), *bundles):
        env["PIP_CERT"] = bundle
    if "trusted-host" in config:
        env["PIP_TRUSTED_HOST"] = " ".join(config["trusted-host"].split())
    for key in "index-url", "extra-index-url", "find-links":
        if urls := [url for url in config.get(key, "").split() if is_http(url)]:
            name = key.upper().replace("-", "_")
            env[f"PIP_{name}"] = " ".join(map(survey.source, urls))
            env |= {} if key == "find-links" else {f"UV_{name}": env[f"PIP_{name}"]}
        for url in urls if key != "find-links" else ():
            with survey.learning(url):
                _follow_simple_index(survey, url.partition("?")[0].rstrip("/") + "/")


def _follow_simple_index(survey: Survey, index: str) -> None:
    def links(url: str) -> list[str]:
        base, page = survey.visit(url)
        tags = re.findall(r"(?i)<a\s[^>]*", page)  # apart, as one pattern would take quadratic time
        found = (re.search(r"""(?i)href=["']([^"'#]+)""", tag) for tag in tags)
        return [urljoin(base, html.unescape(link[1])) for link in found if link]

    # A private index may lack pip itself, and then its list of projects is short.
    files = links(index + "pip/") or [f for project in links(index)[-1:] for f in links(project)]
    for url in files[-1:]:
        survey.visit(url, read=False)


def _npm(asker: Asker, survey: Survey) -> None:
    asker.rely_on("~/.npmrc")
    argv = [asker.program("npm"), "config", "list", "--json"]
    config = json.loads(asker.output(argv, npm_config_update_notifier="false"))
    inline = config.get("ca") or []
    text = inline if isinstance(inline, str) else "\n".join(inline)
    paths = config.get("cafile"), asker.env.get("NODE_EXTRA_CA_CERTS")
    if bundle := survey.authorities(*paths, text=text):
        survey.found.env["NODE_EXTRA_CA_CERTS"] = bundle
    keys = [key for key in config if re.fullmatch(r"(@[\w.-]+:)?registry", key)]
    registries = {key: config[key] for key in keys if is_http(str(config[key]))}
    lines = [f"{key}={json.dumps(survey.source(url))}\n" for key, url in registries.items()]
    # A file, not variables, so that a project's .npmrc still wins.
    survey.found.env["npm_config_globalconfig"] = survey.file("npmrc", "".join(lines).encode())
    for url in set(registries.values()):
        with survey.learning(url):
            _, page = survey.visit(url.rstrip("/") + "/ms")  # small, and in nearly every tree
            for tarball in re.findall(r'"tarball"\s*:\s*("[^"]*")', page)[-1:]:
                survey.visit(json.loads(tarball), read=False)


def _gem(asker: Asker, survey: Survey) -> None:
    asker.rely_on("~/.gemrc", "~/.config/gem/gemrc", "~/.gem", "~/.local/share/gem", "/etc/gemrc")
    program = asker.program("gem")
    urls = [line for line in asker.output([program, "sources"]).split() if is_http(line)]
    named = re.search(r'ssl_ca_cert"? => "(.+)"', asker.output([program, "environment"]))
    lines = [f":sources: {json.dumps([*map(survey.source, urls)])}\n"]
    if bundle := survey.authorities(named[1] if named else None):
        lines.append(f":ssl_ca_cert: {bundle}\n")
        survey.found.env["BUNDLE_SSL_CA_CERT"] = bundle
    survey.found.env["GEMRC"] = survey.file("gemrc", "".join(lines).encode())
    explain = [program, "install", "--explain", "--remote", "rake", "--http-proxy"]
    for place in asker.dialled(lambda proxy: asker.output([*explain, proxy], False, no_proxy="")):
        survey.source(f"https://{place}")
    for url in urls:
        with survey.learning(url):
            survey.visit(url.rstrip("/") + "/gems/rake-13.0.6.gem", read=False)


def _cargo(asker: Asker, survey: Survey) -> None:
    home = asker.env.get("CARGO_HOME", "~/.cargo")
    asker.rely_on(f"{home}/config.toml", f"{home}/config")
    rustup = asker.env.get("RUSTUP_HOME", "~/.rustup")  # its `cargo` only starts the real one
    asker.rely_on(f"{rustup}/toolchains", f"{rustup}/settings.toml")
    program = asker.program("cargo")
    argv = [program, "-Zunstable-options", "config", "get", "--format=json"]
    config = json.loads(asker.output(argv, RUSTC_BOOTSTRAP="1"))  # the command is not stable yet
    indexes = {name: each.get("index") for name, each in config.get("registries", {}).items()}
    for variable, url in asker.env.items():
        if name := re.fullmatch(r"CARGO_REGISTRIES_(\w+)_INDEX", variable):
            indexes[name[1].lower().replace("_", "-")] = url
    cainfo = asker.env.get("CARGO_HTTP_CAINFO") or config.get("http", {}).get("cainfo")
    if bundle := survey.authorities(cainfo):
        survey.found.env["CARGO_HTTP_CAINFO"] = bundle
    tables = {f"registries.{json.dumps(n)}": ("index", url) for n, url in indexes.items() if url}
    lines = []
    if mirror := _replacement(config.get("source", {}), indexes):
        tables["source.mirror"] = "registry", mirror
        lines.append('[source.crates-io]\nreplace-with = "mirror"\n')
    urls = [] if mirror else [f"sparse+https://{each}/" for each in _default_index(asker, program)]
    for url in urls:
        survey.source(url.removeprefix("sparse+"))
    for table, (key, url) in tables.items():
        if is_http(bare := url.removeprefix("sparse+")):
            shown = url.removesuffix(bare) + survey.source(bare)
            lines.append(f"[{table}]\n{key} = {json.dumps(shown)}\n")
            urls.append(url)
    # Cargo reads this from every folder above the project's, and a variable cannot name a source.
    survey.found.files["/.cargo/config.toml"] = "".join(lines).encode()
    for url in urls:
        with survey.learning(url.removeprefix("sparse+")):
            _follow_cargo_index(survey, url)


def _replacement(sources: dict[str, Any], indexes: dict[str, str | None]) -> str | None:
    name = "crates-io"
    for _ in sources:
        name = sources.get(name, {}).get("replace-with", name)
    url = sources.get(name, {}).get("registry") or indexes.get(name)
    return url if url and is_http(url.removeprefix("sparse+")) else None


def _default_index(asker: Asker, program: str) -> list[str]:
    with tempfile.TemporaryDirectory() as home:
        env = {"CARGO_HOME": home, "CARGO_NET_RETRY": "0", "no_proxy": "", "NO_PROXY": ""}
        search = [program, "search", "libc"]
        return asker.dialled(lambda url: asker.output(search, False, CARGO_HTTP_PROXY=url, **env))


def _follow_cargo_index(survey: Survey, url: str) -> None:
    if not url.startswith("sparse+"):
        raise ValueError("the index is a git repository, not a sparse one")
    _, page = survey.visit(url.removeprefix("sparse+").rstrip("/") + "/config.json")
    if not (named := re.search(r'"dl"\s*:\s*("[^"]*")', page)):
        raise ValueError("it has no config.json, as a sparse index would")
    template = json.loads(named[1])
    template += "" if "{" in template else "/{crate}/{version}/download"
    for marker, value in ("crate", "libc"), ("version", "0.2.150"), ("[a-z0-9-]+", "li/bc"):
        template = re.sub(rf"\{{{marker}\}}", value, template)
    survey.visit(template, read=False)


BY_NAME = {"pip": _pip, "npm": _npm, "gem": _gem, "cargo": _cargo}
