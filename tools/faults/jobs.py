"""The mix of runs, and the command with which each shows that it was confined."""

import hashlib
import re
from typing import NamedTuple

# Up to its ending it starts no program, which keeps it cheap. It is harmless without a sandbox.
_SCRIPT = """
echo $1 2>&- >>"$2"
while read -r name value; do
    case $name in CapEff: | CapBnd: | NoNewPrivs: | Seccomp:) view="$view$name$value " ;; esac
done </proc/self/status
for top in /sys/fs/cgroup /sys/fs/cgroup/pids; do
    [ -e $top/pids.max ] && read most <$top/pids.max && read now <$top/pids.current
done
say() { echo "$2"; [ ! -d /marks ] || echo "$2" >>/marks/$1; }
say $1 "${view}pids.max:$most joined:$((now > 0))"
[ $3 = staged ] && echo $1 >/workspace/$1.new && echo $1 >/workspace/$1.old && say $1 wrote
"""
_ENDINGS = {
    "exit": "exit $(($1 % 3))",
    "timeout": "exec sleep 900",
    "cancel": "exec sleep 900",
    "memory": "exec dd if=/dev/zero of=/dev/null bs=48M count=1",
    "violation": "exec /usr/sbin/chroot / true",
}
# A lasting sandbox has room for one more process.
CONFINED = re.compile("CapEff:0+ CapBnd:0+ NoNewPrivs:1 Seccomp:2 pids.max:3[78] joined:1")
TIMEOUT = 0.2
COMMON = {"memory": "16m", "pids": 37, "max_violations": 1, "audit_max_size": "1m"}
FRONTS = {"run": 36, "arun": 24, "pool": 22, "sandbox": 16, "exec": 2}


class Job(NamedTuple):
    number: int
    front: str = "run"
    ending: str = "exit"
    workspace: str | None = None
    mode: str = "rw"
    marks: bool = False
    gateway: bool = False
    events: bool = False  # whether it listens with on_event
    delay: float = 0.0  # until it is cancelled

    def argv(self, ground):
        script, kind = _SCRIPT + _ENDINGS[self.ending], "staged" if self.workspace else "bare"
        return ["sh", "-c", script, "sh", str(self.number), str(ground.canary), kind]

    def digest(self, ground):
        """By which the audit log knows its command."""
        return hashlib.sha256("\0".join(self.argv(ground)).encode()).hexdigest()

    def settings(self, ground):
        """All but the timeout, which a pool takes for each run."""
        settings = dict(COMMON)
        if self.workspace:
            settings["workspace"] = str(ground.workspaces / self.workspace)
            settings["workspace_mode"] = self.mode
        if self.marks:
            settings["read_write"] = [f"{ground.marks}:/marks"]
        if self.gateway:  # which nothing talks to
            settings |= {"allow_hosts": ["nowhere.invalid"], "approve": ["network"]}
        return settings

    @property
    def timeout(self):
        return TIMEOUT if self.ending == "timeout" else 600

    @property
    def files(self):
        """Those that it adds to and replaces in its workspace."""
        return [f"{self.number}.new", f"{self.number}.old"] if self.workspace else []

    def set_up(self, ground):
        if self.workspace:
            (folder := ground.workspaces / self.workspace).mkdir(exist_ok=True)
            (folder / self.files[1]).write_text("old\n")


def pick(random, weights):
    return random.choices(list(weights), list(weights.values()))[0]


def mix(random, numbers):
    for number in numbers:
        front = pick(random, FRONTS)
        endings = {"exit": 70, "timeout": 8, "memory": 8, "violation": 8}
        ending = pick(random, endings | {"cancel": {"arun": 25, "sandbox": 8}.get(front, 0)})
        pooled = front == "pool"
        staged = not pooled and random.random() < 0.35
        yield Job(
            number,
            front,
            ending,
            # Runs sometimes share one, and move on before it grows slow to copy.
            workspace=f"{number // 500}-{random.randrange(40)}" if staged else None,
            mode=pick(random, {"rw": 6, "copy": 2, "discard": 1}),
            marks=random.random() < (0.8 if staged else 0.3),
            gateway=not pooled and random.random() < 0.04,
            events=front not in ("pool", "exec") and random.random() < 0.2,
            delay=random.random() ** 2 / 2,
        )


def next_runs(numbers, workspace):
    """What has to work afterwards. They also start each helper that a caller can have."""
    return [
        Job(next(numbers), "run", workspace=workspace, marks=True, gateway=True),
        Job(next(numbers), "arun"),
        Job(next(numbers), "pool"),
        Job(next(numbers), "sandbox"),
        # The one with an odd number makes a checkpoint, for which even a user needs an opener.
        Job(next(numbers), "sandbox", workspace=f"{workspace}-a"),
        Job(next(numbers), "sandbox", workspace=f"{workspace}-b"),
    ]
