"""What package managers say of their settings, and pages from their indexes or the web."""

import json
from contextlib import suppress
from types import SimpleNamespace
from urllib.parse import urlsplit

from fuzzing import target
from fuzzing.network import rules
from nsbox.hosts import names
from nsbox.mcp import html_text
from nsbox.plan.presets import apt, index, managers
from nsbox.plan.presets.additions import Found

_PASSWORD = "hunter2"


class _Survey(index.Survey):
    """It dials nobody and reads no file: each URL has the same page."""

    def __init__(self, page):
        self.found, self.own_root, self.incomplete = Found(), False, False
        self._name, self._rules, self._page = "fuzz", rules(), page

    def authorities(self, *paths, text=""):
        return None

    def default_authorities(self, also):
        return None

    def visit(self, url, read=True):
        if index.is_http(url):
            self._allow(*index._place(url))
        return url, self._page


def _settings(url):
    """As each manager prints a source with this URL."""
    cargo = {"source": {"crates-io": {"replace-with": "m"}, "m": {"registry": f"sparse+{url}"}}}
    return {
        "pip": f"global.index-url={url!r}\n",
        "npm": json.dumps({"registry": url}),
        "gem": f"*** CURRENT SOURCES ***\n\n{url}\n",
        "cargo": json.dumps(cargo),
    }


def surveyed(manager, url, page):
    env = dict.fromkeys(["UV_CONFIG_FILE", "npm_config_userconfig"], "/dev/null")
    asker = SimpleNamespace(env=env, rely_on=lambda *_: None, dialled=lambda _: [], program=str)
    asker.find, asker.output = lambda *names: names[0], lambda *_, **env: _settings(url)[manager]
    survey = _Survey(page)
    managers.BY_NAME[manager](asker, survey)
    return survey.found


@target(
    3,
    '<html><a class="x" href="../f/pip-1.whl#sha256=0">pip</a><A\nhref=\'//b.test/&#97;\'>',
    '{"dist": {"tarball": "https://b.test/ms.tgz"}, "dl": "https://b.test/{crate}/{prefix}"}',
)
def index_page(data, _):
    for manager in managers.BY_NAME:
        found = surveyed(manager, "https://a.test/simple", data.decode(errors="replace"))
        assert found.hosts[0] == "a.test:443"
        assert all(str(names.allowable(each)) == each for each in found.hosts)


@target(
    2,
    f"https://me:{_PASSWORD}@a.test:8443/simple/",
    f"http://a.test/x?token={_PASSWORD}",
    "http://[::1]:8080/",
)
def source_url(data, _):
    url, secret = data.decode(errors="replace"), False
    with suppress(ValueError):
        parts = urlsplit(url)
        hidden = f"{parts.netloc.rpartition('@')[0]} {parts.query}"
        secret = 0 < hidden.count(_PASSWORD) == url.count(_PASSWORD) and len(url.split()) == 1
    for manager in managers.BY_NAME:
        try:
            told = repr(surveyed(manager, url, ""))
        except ValueError as error:
            told = str(error)
        assert not (secret and _PASSWORD in told), told


@target(
    2,
    f"# deb http://me:{_PASSWORD}@a.test a b\ndeb [arch=all] http://me:{_PASSWORD}@a.test/d a b\n",
    f"Types: deb\r\nURIs: https://a.test/d?token={_PASSWORD} http://b.test\r\nSuites: a\r\n",
)
def apt_sources(data, folder):
    """The copy that a sandbox gets has no URL's login or query."""
    (folder / "sources").write_bytes(data)
    for word in apt._settings_in(folder / "sources").split():
        with suppress(ValueError):
            parts = urlsplit(word)
            if parts.scheme in ("http", "https") and parts.netloc:
                assert _PASSWORD not in f"{parts.netloc.rpartition('@')[0]} {parts.query}", word


@target(
    2, '<!doctype a><title>a</title><pre> b\n</pre><script>c</script><a href="/d">&amp;&#65;</a>'
)
def web_page(data, _):
    text = html_text.text_of(page := data.decode(errors="replace"))
    assert len(text.encode()) <= 3 * len(page.encode()) and "\n\n\n" not in text
