"""What a sandbox costs once its command runs, against the same work outside."""

import argparse
import subprocess
import sys
import time
from pathlib import Path

import peers
from peers import compare

import nsbox

FUNCTION = "int f{0}(int x) {{ int s = {0}; for (int i = 0; i < x; i++) s += i ^ s; return s; }}\n"
CALLS = """
#include <fcntl.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>
int main(int argc, char **argv) {
    char byte;
    struct stat info;
    for (long i = atol(argv[1]); i; i--) {
        int fd = open("/usr/bin/true", O_RDONLY);
        if (fstat(fd, &info) || read(fd, &byte, 1) != 1 || close(fd)) return 1;
    }
}
"""


def inside_and_outside(title, argv, folder, rounds):
    """Timed by a shell around the command, so that neither side's start-up counts."""
    timing = ["bash", "-ec", 'a=$EPOCHREALTIME; "$@"; echo $a $EPOCHREALTIME', "bash", *argv]

    def figure(printed):
        start, end = map(float, printed.split())
        return [1000 * (end - start)]

    env = {"PATH": "/usr/bin:/bin", "LANG": "C.UTF-8"}
    contenders = {"outside": lambda: figure(subprocess.check_output(timing, env=env))}
    contenders["inside"] = lambda: figure(nsbox.run(timing, read_only=[folder], check=True).stdout)
    compare(title, contenders, rounds)


def stream(size, rounds):
    source = ["dd", "if=/dev/zero", "bs=64k", f"count={size >> 16}", "status=none"]
    sandboxed = [Path(sys.executable).with_name("nsbox"), "exec", "--", *source]
    peaks = {}

    def rate(argv):
        """From the first byte, so that start-up does not count."""
        with subprocess.Popen(argv, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as process:
            buffer, got = bytearray(1 << 16), len(process.stdout.raw.read(1))
            start = time.perf_counter()
            for percent in 10, 90, 100:
                while got < size * percent // 100:
                    got += process.stdout.raw.readinto(buffer) or sys.exit("the output was cut")
                if argv is sandboxed and percent < 100:
                    status = Path(f"/proc/{process.pid}/status").read_text()
                    peaks[percent] = status.partition("VmHWM:")[2].split("\n")[0].strip()
            return [size / 1e6 / (time.perf_counter() - start)]

    contenders = {"a plain pipe": lambda: rate(source), "nsbox exec": lambda: rate(sandboxed)}
    compare(f"{size >> 20} MiB through stdout", contenders, rounds, "MB/s")
    print("nsbox's peak memory: " + ", ".join(f"{peaks[at]} at {at}%" for at in peaks))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="only show that it works")
    scale = 1 if parser.parse_args().quick else 16
    with peers.bench() as folder:
        (shown := folder / "shown").mkdir()
        (shown / "big.c").write_text("".join(map(FUNCTION.format, range(20 * scale))))
        build = [peers.program("gcc"), "-O2", "-o", shown / "calls", "-xc", "-"]
        subprocess.run(build, input=CALLS, text=True, check=True)
        compile_it = ["gcc", "-O2", "-c", "-o", "/dev/null", str(shown / "big.c")]
        inside_and_outside("A compile", compile_it, shown, scale + 2)
        loop = [str(shown / "calls"), str(10_000 * scale)]
        inside_and_outside("A loop of open, fstat, read and close", loop, shown, scale + 2)
        stream(scale << 26, scale // 2 + 1)


if __name__ == "__main__":
    main()
