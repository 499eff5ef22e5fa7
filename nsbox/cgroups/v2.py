"""The unified hierarchy."""

from __future__ import annotations

from nsbox.cgroups.member import CPU_PERIOD, Member


class V2(Member):
    entry_file = "cgroup.procs"

    def limit_memory(self, size: int) -> bool:
        self._write("memory.max", size)
        return self._write_if_present("memory.swap.max", 0)

    def create(self) -> None:
        super().create()
        if "memory" in self.home.controllers:
            self._write("memory.oom.group", 1)

    def limit_cpus(self, cpus: float) -> None:
        self._write("cpu.max", f"{round(cpus * CPU_PERIOD)} {CPU_PERIOD}")

    def cpu_time(self) -> float:
        return self._counters("cpu.stat")["usage_usec"] / 1e6

    def memory_peak(self) -> int | None:
        try:
            return int(self._read("memory.peak"))
        except FileNotFoundError:  # before Linux 5.19
            return None

    def out_of_memory(self, alarmed: bool = False) -> bool:
        return self._counters("memory.events")["oom_kill"] > 0

    def io_bytes(self) -> tuple[int, int]:
        fields = [field.partition("=") for field in self._read("io.stat").split()]
        read, written = (
            sum(int(value) for name, _, value in fields if name == wanted)
            for wanted in ("rbytes", "wbytes")
        )
        return read, written
