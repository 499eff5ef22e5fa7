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

from nsbox.plan.presets import npmrc
from nsbox.plan.presets.index import Survey, is_http, without_credentials
from nsbox.plan.presets.package_manager import Asker
from nsbox.plan.presets.uv import Uv

# Two names of one registry. Yarn 1 writes its own into lock files, and fetches from there.
_NPM_REGISTRY, _YARN_REGISTRY = "https://registry.npmjs.org/", "https://registry.yarnpkg.com/"
_SOURCE_KEYS = "replace-with", "registry", "git", "branch", "tag", "rev"  # cargo's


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
    has_mirror = "index-url" in config or "extra-index-url" in config
    if "index-url" not in config:
        usage = asker.output([*argv, "install", "--help"])
        if not (default := re.search(r"--index-url[^(]*\(default\s+(\S+)\)", usage)):
            raise ValueError("pip names no index; set its index-url")
        config["index-url"] = default[1]
    env = survey.found.env
    bundles = (asker.env.get(name) for name in ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"))
    if bundle := survey.authorities(config.get("cert"), *bundles):
        env["PIP_CERT"] = bundle
    if bundle := survey.default_authorities(also=bundle):  # for uv
        env["SSL_CERT_FILE"] = bundle
    if "trusted-host" in config:
        env["PIP_TRUSTED_HOST"] = " ".join(config["trusted-host"].split())
    indexes, for_uv = [], dict[str, Any]()
    for key in "index-url", "extra-index-url", "find-links":
        if urls := [url for url in config.get(key, "").split() if is_http(url)]:
            shown = [*map(survey.source, urls)]
            env[f"PIP_{key.upper().replace('-', '_')}"] = " ".join(shown)
            if key != "find-links":
                indexes += urls
                for_uv[key] = shown[0] if key == "index-url" else shown
    uv = Uv(asker, survey)
    uv.configure(for_uv if has_mirror else {})
    for url in dict.fromkeys([*indexes, *uv.indexes]):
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
    config = npmrc.settings(asker)
    if not config.get("registry"):
        raise ValueError("npm does not tell its registry; set that in ~/.npmrc")
    inline = config.get("ca") or []
    text = inline if isinstance(inline, str) else "\n".join(inline)
    paths = config.get("cafile"), asker.env.get("NODE_EXTRA_CA_CERTS")
    if bundle := survey.authorities(*paths, text=text):
        survey.found.env["NODE_EXTRA_CA_CERTS"] = bundle
    keys = [key for key in config if re.fullmatch(r"(@[\w.~-]+:)?registry", key) and config[key]]
    registries = {key: config[key] for key in keys if is_http(str(config[key]))}
    shown = {key: survey.source(url) for key, url in registries.items()}
    for key in (key for key in keys if key not in registries):
        survey.warn(f"{key} is not an HTTP URL, so its packages cannot be installed")
        shown[key] = "http://registry.invalid/"  # or their names would go to the default registry
    # A file, not variables, so that a project's .npmrc still wins.
    lines = [f"{key}={json.dumps(url)}\n" for key, url in shown.items()]
    survey.found.env["npm_config_globalconfig"] = survey.file("npmrc", "".join(lines).encode())
    _yarn(survey, shown)
    for url in dict.fromkeys(registries.values()):
        with survey.learning(url):
            _, page = survey.visit(url.rstrip("/") + "/ms")  # small, and in nearly every tree
            for tarball in re.findall(r'"tarball"\s*:\s*("[^"]*")', page)[-1:]:
                survey.visit(json.loads(tarball), read=False)


def _yarn(survey: Survey, registries: dict[str, str]) -> None:
    """Yarn 1 follows npm's registries outside, but does not read the file that npm is given."""
    if registries["registry"].rstrip("/") + "/" == _NPM_REGISTRY:
        survey.source(_YARN_REGISTRY)
        registries = {key: url for key, url in registries.items() if key != "registry"}
    if registries:
        # In / it looks only for options, so the file has one that names the file itself.
        entries = {"--use-yarnrc": "/.yarnrc", **registries}
        lines = [f"{json.dumps(key)} {json.dumps(value)}\n" for key, value in entries.items()]
        survey.found.files["/.yarnrc"] = "".join(lines).encode()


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
    cainfo = asker.env.get("CARGO_HTTP_CAINFO") or config.get("http", {}).get("cainfo")
    if bundle := survey.authorities(cainfo):
        survey.found.env["CARGO_HTTP_CAINFO"] = bundle
    urls: list[str] = []

    def shown(url: str) -> str:
        urls.append(url)
        bare = url.removeprefix("sparse+")
        return url.removesuffix(bare) + survey.source(bare)

    # A variable stays one, as it stands for each spelling of its name: my-reg, my_reg, My-Reg.
    for variable, url in asker.env.items():
        if re.fullmatch(r"CARGO_REGISTRIES_\w+_INDEX", variable) and _is_http_index(url):
            survey.found.env[variable] = shown(url)
    tables = {
        f"registries.{json.dumps(name)}": {"index": shown(url)}
        for name in config.get("registries", {})
        if _is_http_index(url := _index_of(name, config, asker.env))
    }
    # Each keeps its name, since cargo refuses two names for one source and a project may have it.
    sources = config.get("source", {})
    for name, source in sources.items():
        if _is_http_index(_replacement(name, config, asker.env)):
            table = {key: without_credentials(source[key]) for key in _SOURCE_KEYS if key in source}
            if "replace-with" not in source and "registry" in source:
                table["registry"] = shown(source["registry"])
            tables[f"source.{json.dumps(name)}"] = table
    if not _is_http_index(_replacement("crates-io", config, asker.env)):
        for place in _default_index(asker, program):
            shown(f"sparse+https://{place}/")
    lines = []
    for title, table in tables.items():
        lines += [f"[{title}]\n", *(f"{key} = {json.dumps(table[key])}\n" for key in table)]
    # Cargo reads this from every folder above the project's, and a variable cannot name a source.
    survey.found.files["/.cargo/config.toml"] = "".join(lines).encode()
    for url in dict.fromkeys(urls):
        with survey.learning(url.removeprefix("sparse+")):
            _follow_cargo_index(survey, url)


def _is_http_index(url: str) -> bool:
    return is_http(url.removeprefix("sparse+"))


def _index_of(registry: str, config: dict[str, Any], env: dict[str, str]) -> str:
    variable = f"CARGO_REGISTRIES_{registry.upper().replace('-', '_')}_INDEX"
    return str(env.get(variable) or config.get("registries", {}).get(registry, {}).get("index", ""))


def _replacement(name: str, config: dict[str, Any], env: dict[str, str]) -> str:
    """The index at the end of a source's chain of replacements, or nothing."""
    sources = config.get("source", {})
    for _ in sources:
        name = sources.get(name, {}).get("replace-with", name)
    return str(sources.get(name, {}).get("registry") or _index_of(name, config, env))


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
