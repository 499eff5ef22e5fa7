"""The presets, with real package managers whose settings point at the lab's own indexes."""

import gzip
import hashlib
import io
import json
import os
import tarfile
import zipfile

import pytest
from network_lab import WORLD, events, serve_on_host
from support import need_program, outside

import nsbox
from nsbox import plan
from nsbox.policy import layers

pytest_plugins = ["network_fixtures"]
SECRET = "s3cr3t-t0ken"
# Shows whatever a preset has put in the sandbox.
TELL_ALL = "env; find /.presets /.cargo -type f -exec cat {} + 2>/dev/null; true"


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def tarball(files):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w:gz") as archive:
        for name, text in files.items():
            info = tarfile.TarInfo(name)
            info.size = len(text)
            archive.addfile(info, io.BytesIO(text.encode()))
    return buffer.getvalue()


@pytest.fixture
def home(tmp_path):
    (tmp_path / "home").mkdir()
    return tmp_path / "home"


@pytest.fixture
def run(lab, home):
    """With a home of its own, and none of this machine's settings for any package manager."""

    def run(code, preset, environ=(), **settings):
        own = {"HOME": str(home), "PATH": "/usr/bin:/usr/local/bin", "PIP_CONFIG_FILE": os.devnull}
        own |= {"npm_config_globalconfig": str(home / "none"), **dict(environ)}
        return lab.run(code, allow_hosts=[preset], environ=own, **settings)

    return run


@pytest.fixture
def ca_with_key(lab, home):
    return put(home / "ca.pem", lab.ca.read_bytes() + (lab.folder / "ca.key").read_bytes())


@pytest.fixture
def wheel(lab):
    name = "demo-1.0-py3-none-any.whl"
    with zipfile.ZipFile(put(lab.www / "pool" / name, b""), "w") as archive:
        archive.writestr("demo.py", "print('demo works')")
        about = "Metadata-Version: 2.1\nName: demo\nVersion: 1.0\n"
        archive.writestr("demo-1.0.dist-info/METADATA", about)
        archive.writestr("demo-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        archive.writestr("demo-1.0.dist-info/RECORD", "")
    put(lab.www / "simple/index.html", '<a href="demo/">demo</a>')
    link = f'<a href="https://files.test/pool/{name}">{name}</a>'
    put(lab.www / "simple/demo/index.html", link)
    put(lab.www / "near/demo/index.html", f'<a href="../../pool/{name}">{name}</a>')


def pip_that_names(index, home):
    """The variables for a stand-in, as the real one takes half a second to start."""
    put(home / "bin/pip", f"#!/bin/sh\necho \"global.index-url='{index}'\"\n").chmod(0o755)
    return {"PATH": f"{home}/bin:/usr/bin"}


def assert_nothing_leaked(result):
    assert "BEGIN CERTIFICATE" in result.stdout
    assert SECRET not in repr(result) and "PRIVATE KEY" not in result.stdout


def test_pip_installs_from_a_mirror_and_reaches_nothing_else(
    lab, run, wheel, home, ca_with_key, workspace
):
    need_program("pip")
    config = f"[global]\nindex-url = https://me:{SECRET}@index.test/simple\ncert = {ca_with_key}\n"
    (workspace / "requirements.txt").write_text("demo==1.0\n")
    result, records = run(
        "python3 -m venv --without-pip .venv && pip -q --python .venv/bin/python install "
        f"-r requirements.txt && .venv/bin/python -m demo && ! curl -sf origin.test && {TELL_ALL}",
        "@pip",
        {"PIP_CONFIG_FILE": str(put(home / "pip.conf", config))},
        workspace=workspace,
    )
    assert result.stdout.startswith("demo works\n"), result
    assert result.enforced["allow_hosts"] == ["index.test:443", "files.test:443"]
    assert events(records, "NETWORK_DENIED", "host") == [("origin.test",)]
    assert_nothing_leaked(result)
    assert SECRET not in json.dumps(records)
    authorized = {each["Host"] for each in lab.seen("headers") if "Authorization" in each}
    assert authorized == {"index.test"}


def test_a_mirror_on_the_hosts_loopback_is_forwarded(lab, run, wheel, home):
    lab.call(serve_on_host, "127.0.0.1", 3141, lab.www)
    environ = pip_that_names("http://localhost:3141/near", home)
    result, _ = run('curl -sS "$PIP_INDEX_URL/demo/"', "@pip", environ)
    assert ("demo-1.0" in result.stdout, result.enforced["forward"]) == (True, [3141])


def test_an_index_cannot_point_nsbox_at_the_hosts_own_services(lab, run, home):
    lab.call(serve_on_host, "::", 3142)
    put(lab.www / "sly/pip/index.html", '<a href="http://own.test:3142/x.whl">x</a>')
    result, _ = run("true", "@pip", pip_that_names("http://index.test/sly", home))
    assert "the host's own address" in result.warnings[0]
    assert lab.seen("http") == [(WORLD, "index.test", "/sly/pip/")]
    assert lab.outside("curl -sf own.test:3142").returncode == 0


def test_nothing_in_the_workspace_is_asked(run, workspace, tmp_path):
    need_program("pip")
    canary = tmp_path / "ran"
    script = f"#!/bin/sh\ntouch {canary}\necho \"global.index-url='http://other.test/'\"\n"
    put(workspace / "bin/pip", script).chmod(0o755)
    put(workspace / "lib/sitecustomize.py", f"open({str(canary)!r}, 'w')")
    environ = {"PATH": f"{workspace}/bin:/usr/bin:/bin", "PYTHONPATH": f"{workspace}/lib"}
    environ["PIP_INDEX_URL"] = "http://index.test/simple"
    result, _ = run("true", "@pip", environ, workspace=workspace)
    assert "other.test:80" not in result.enforced["allow_hosts"] and not canary.exists()
    result, _ = run("true", "@pip", environ)
    assert result.enforced["allow_hosts"] == ["other.test:80"] and canary.exists()


def test_a_preset_is_refused_if_its_settings_are_writable_or_its_program_is_missing(run, home):
    with pytest.raises(nsbox.PolicyError, match=r"@npm: .*\.npmrc is in a folder that sandboxes"):
        run("true", "@npm", workspace=home)
    with pytest.raises(nsbox.PolicyError, match="@gem: there is no gem on PATH"):
        run("true", "@gem", {"PATH": str(home)})


@pytest.mark.parametrize(
    ("preset", "folder"),
    [("@cargo", ".rustup"), ("@cargo", ".rustup/toolchains/a"), ("@pip", ".local/lib/python3")],
)
def test_a_preset_is_refused_if_its_code_is_writable(run, home, preset, folder):
    (home / folder).mkdir(parents=True)
    with pytest.raises(nsbox.PolicyError, match="sandboxes can write to"):
        run("true", preset, workspace=home / folder)


def test_npm(lab, run, home, ca_with_key):
    need_program("npm")
    for name, folder in ("ms", "npm/ms"), ("@team/ms", "team/@team/ms"):
        about = {"name": name, "version": "1.0.0"}
        files = {"package/package.json": json.dumps(about), "package/index.js": "console.log(7)"}
        put(lab.www / f"pool/{name}.tgz", tarball(files))
        versions = {"1.0.0": {**about, "dist": {"tarball": f"https://files.test/pool/{name}.tgz"}}}
        listing = {"name": name, "dist-tags": {"latest": "1.0.0"}, "versions": versions}
        put(lab.www / folder, json.dumps(listing))
    lines = "registry=https://index.test/npm/", "@team:registry=https://other.test/team/"
    lines += f"cafile={ca_with_key}", f"//index.test/npm/:_authToken={SECRET}"
    put(home / ".npmrc", "\n".join(lines))
    install = "npm install --silent --no-audit --no-update-notifier ms @team/ms"
    result, _ = run(f"{install} && node -r ms -r @team/ms -e 0 && {TELL_ALL}", "@npm")
    assert result.stdout.startswith("7\n7\n"), result
    assert_nothing_leaked(result)


def test_gem(lab, run, home, ca_with_key, tmp_path):
    need_program("gem")
    spec = "s = Gem::Specification.new('demo', '1.0') { |s| s.summary = 'x'; s.authors = ['x'] }"
    build = f"require 'rubygems/package'; {spec}; Gem::Package.build(s, true)"
    build += "; File.binwrite('spec', Zlib.deflate(Marshal.dump(s)))"
    build += "; File.binwrite('list', Zlib.gzip(Marshal.dump([['demo', s.version, 'ruby']])))"
    outside(["ruby", "-e", build], cwd=tmp_path)
    for source, name in [
        ("demo-1.0.gem", "gems/demo-1.0.gem"),
        ("spec", "quick/Marshal.4.8/demo-1.0.gemspec.rz"),
        *(("list", f"{kind}specs.4.8.gz") for kind in ("", "latest_", "prerelease_")),
    ]:
        put(lab.www / "gem" / name, (tmp_path / source).read_bytes())
    settings = f":sources:\n- https://me:{SECRET}@index.test/gem/\n:ssl_ca_cert: {ca_with_key}\n"
    put(home / ".gemrc", settings)
    result, _ = run(f"gem fetch demo && {TELL_ALL}", "@gem")
    assert "Downloaded demo-1.0" in result.stdout, result
    assert result.enforced["allow_hosts"] == ["index.test:443"]
    assert_nothing_leaked(result)


def test_cargo(lab, run, home, ca_with_key, workspace):
    need_program("cargo")
    manifest = '[package]\nname = "{}"\nversion = "1.0.0"\n'
    crate = tarball({"demo-1.0.0/Cargo.toml": manifest.format("demo"), "demo-1.0.0/src/lib.rs": ""})
    put(lab.www / "crates/demo/1.0.0/download", crate)
    put(lab.www / "cargo/config.json", '{"dl": "https://files.test/crates"}')
    entry = {"name": "demo", "vers": "1.0.0", "deps": [], "features": {}}
    entry["cksum"] = hashlib.sha256(crate).hexdigest()
    put(lab.www / "cargo/de/mo/demo", json.dumps(entry))
    put(
        home / ".cargo/config.toml",
        f'source.crates-io.replace-with = "ours"\nhttp.cainfo = "{ca_with_key}"\n'
        f'source.ours.registry = "sparse+https://me:{SECRET}@index.test/cargo/"\n',
    )
    put(workspace / "Cargo.toml", manifest.format("app") + '[dependencies]\ndemo = "1"\n')
    put(workspace / "src/lib.rs", "")
    before_1_68 = {"RUSTC_BOOTSTRAP": "1", "CARGO_UNSTABLE_SPARSE_REGISTRY": "true"}
    result, _ = run(f"cargo fetch && {TELL_ALL}", "@cargo", workspace=workspace, env=before_1_68)
    assert "Downloaded demo v1.0.0" in result.stderr, result
    assert result.enforced["allow_hosts"] == ["index.test:443", "files.test:443"]
    assert_nothing_leaked(result)


@pytest.mark.parametrize("program", ["pip", "cargo"])
def test_a_built_in_index_is_learnt_from_the_package_manager(run, program):
    need_program(program)
    result, _ = run("true", f"@{program}")
    name, _, port = result.enforced["allow_hosts"][0].partition(":")
    assert port == "443" and f"no address was found for {name}" in result.warnings[0]


def test_apt(lab, run, home, ca_with_key):
    need_program("apt-get")
    put(lab.www / "apt/pool/demo_1_all.deb", package := b"a package")

    def listed(content):
        return hashlib.sha256(content).hexdigest(), len(content)

    fields = "Package: demo\nVersion: 1\nArchitecture: all\nFilename: pool/demo_1_all.deb\n"
    packages = (fields + "SHA256: {}\nSize: {}\n".format(*listed(package))).encode()
    put(lab.www / "apt/dists/lab/main/binary-all/Packages.gz", packed := gzip.compress(packages))
    sums = " {} {} main/binary-all/Packages\n".format(*listed(packages))
    sums += " {} {} main/binary-all/Packages.gz\n".format(*listed(packed))
    put(lab.www / "apt/dists/lab/Release", f"Suite: lab\nSHA256:\n{sums}")
    moved = "index.test/redirect/https:%2F%2Ffiles.test/apt"
    source = f"# {SECRET}\ndeb [trusted=yes arch=all] https://me:{SECRET}@{moved} lab main\n"
    put(home / "apt/sources.list", source)
    config = put(home / "conf", f'Dir::Etc "{home}/apt";\nAcquire::https::CaInfo "{ca_with_key}";')
    code = f"apt-get -qq update && apt-get -qq download demo && cat demo*.deb && {TELL_ALL}"
    result, _ = run(code, "@apt", {"APT_CONFIG": str(config)})
    assert result.stdout.startswith("a package"), result
    assert result.enforced["allow_hosts"] == ["index.test:443", "files.test:443"]
    assert_nothing_leaked(result)


def test_the_plain_lists():
    effective = layers.resolve({"allow_hosts": ["@git", "@CDN"]})
    allowed = plan.network.Access(effective).enforced["allow_hosts"]
    assert {"github.com", "gitlab.com:22", "bitbucket.org", "cdn.jsdelivr.net"} < set(allowed)
    assert list(layers.resolve({"allow_hosts": allowed}).policy.network.allow_hosts) == allowed
