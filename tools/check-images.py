#!/usr/bin/env python3
"""Build the shipped recipes and use their tools. Use the Python that nsbox is installed in.

A build downloads packages and takes minutes, so this is not among the tests. The images go to the
usual store, where a later check finds them; set NSBOX_STATE_DIR to keep them apart.
"""

import argparse
import subprocess
import sys

import nsbox

TOOLS = "bash ls find grep sed awk git make gcc g++ python3 pip node npm curl jq vim less tree"
# Each of these has to print 42.
BASE = {
    "the tools are there": f"for t in {TOOLS}; do command -v $t >&2 || exit; done; echo 42",
    "no setuid file": """test -z "$(find / -path /proc -prune -o -perm /6000 -print)" && echo 42""",
    "C": r"""printf '#include <stdio.h>\nint main(){printf("%%d", 6 * 7);}' > a.c
        make -s a && ./a""",
    "C++": r"""printf '#include <iostream>\nint main(){std::cout << 6 * 7;}' > a.cc
        make -s a && ./a""",
    "Python": "python3 -m venv v && v/bin/pip -V >&2 && v/bin/python -c 'import ssl; print(6 * 7)'",
    "Node": """echo 'console.log(6 * 7)' > a.js; echo '{"scripts": {"a": "node a"}}' > package.json
        npm run -s a""",
    "git": """git init -q . && git -c user.name=a -c user.email=a commit -qm 42 --allow-empty
        git log --format=%s""",
}
MORE = {
    "base": {},
    "python": {
        "pytest": "echo 'def test(): assert 6 * 7 == 42' > test_a.py; pytest >&2 && echo 42",
        "mypy": "echo 'a: str = 42' > a.py; mypy a.py | grep -q assignment && echo 42",
        "black": "echo '0+42' | black -q - | cut -d' ' -f3",
        "poetry": "poetry new -q a && cd a && poetry version -q 42 && poetry version -s",
    },
    "node": {
        "TypeScript": "echo 'let a: number = 42; console.log(a)' > a.ts; tsc a.ts && node a.js",
        "ESLint": """echo 'a = 1' > a.js
            eslint --no-eslintrc --rule 'semi: 2' a.js | grep -q semicolon && echo 42""",
    },
    "rust": {
        "cargo": """cargo new -q a && cd a && echo 'fn main(){print!("{}", 6 * 7)}' > src/main.rs
            cargo run -q --offline""",
    },
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="*", metavar="|".join(MORE), help="by default, base")
    parser.add_argument("--image", help="check this image for their tools, and build nothing")
    args = parser.parse_args()
    if unknown := set(args.recipes) - MORE.keys():
        parser.error(f"no checks for {', '.join(unknown)}")
    failures = 0
    for recipe in args.recipes or ["base"]:
        if not args.image:
            subprocess.run([sys.executable, "-m", "nsbox", "image", "build", recipe], check=True)
        for name, code in (BASE | MORE[recipe]).items():
            result = nsbox.run(f"cd /tmp; {code}", image=args.image or recipe, text=True)
            passed = result.ok and result.stdout.strip() == "42"
            print(f"{recipe}: {name}: {'ok' if passed else f'FAILED: {result}'}", flush=True)
            failures += not passed
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
