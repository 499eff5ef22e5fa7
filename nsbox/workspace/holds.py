"""Which steps of a journal are not applied. Holding one also holds those that depend on it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator

from nsbox.system.folder_handle import Folder
from nsbox.workspace.store import Step

MOVED = "it was moved to a place that is withheld"


class Holds:
    """Steps are known by their index in the journal."""

    def __init__(
        self,
        steps: list[Step],
        stage: Folder,
        databases: dict[str, str],
        follow: Callable[[Step], dict[str, str]] = lambda failed: {},
    ) -> None:
        """`follow` gives more paths to hold, with the reason, when a step has failed."""
        self._follow = follow
        self._steps, self._stage, self._databases = steps, stage, databases
        self.reasons = {index: step.hold for index, step in enumerate(steps) if step.hold}
        self.done: set[int] = set()
        self._at: dict[str, list[int]] = defaultdict(list)
        self._within: dict[str, list[int]] = defaultdict(list)
        self._in_database: dict[str, list[int]] = defaultdict(list)
        self._taking: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for index, step in enumerate(steps):
            self._at[step.path].append(index)
            self._within[step.path.rpartition("/")[0]].append(index)
            if step.path in databases:
                self._in_database[databases[step.path]].append(index)
            if step.expected:
                self._taking[_content(step.expected)].append(index)
        for index in list(self.reasons):
            self._spread(index)

    def add(self, index: int, reason: str) -> None:
        self.reasons[index] = reason
        self._spread(index)
        for path, why in self._follow(self._steps[index]._replace(hold=reason)).items():
            for other in self._at[path]:
                if other not in self.reasons and other not in self.done:
                    self.reasons[other] = why
                    self._spread(other)

    def steps(self) -> list[Step]:
        return [step._replace(hold=self.reasons.get(i)) for i, step in enumerate(self._steps)]

    def _spread(self, first: int) -> None:
        pending = [first]
        while pending:
            for index, reason in self._dependents(pending.pop()):
                if index not in self.reasons and index not in self.done:
                    self.reasons[index] = reason
                    pending.append(index)

    def _dependents(self, index: int) -> Iterator[tuple[int, str]]:
        step, reason = self._steps[index], self.reasons[index]
        if step.action == "finish":
            return
        # What would replace it or lie below it, and the folder that it keeps from being empty.
        following = *self._at[step.path], *self._within[step.path]
        yield from ((other, reason) for other in following if other > index)
        if step.action in ("unlink", "rmdir"):
            above = self._at[step.path.rpartition("/")[0]]
            yield from ((other, reason) for other in above if self._steps[other].action == "rmdir")
        if database := self._databases.get(step.path):
            why = f"it is one database with {step.path}, which is withheld"
            yield from ((other, why) for other in self._in_database.pop(database, ()))
        if moved := self._brings(step):
            for other in self._taking.pop(moved, ()):
                if self._steps[other].action == "unlink" or self._brings(self._steps[other]):
                    yield other, MOVED

    def _brings(self, step: Step) -> tuple[int, ...] | None:
        """The content that a step puts in place, unless that is what was there."""
        if step.action != "put" or not (new := self._stage.stat(step.path)):
            return None
        content = new.st_size, new.st_mtime_ns
        return None if step.expected and _content(step.expected) == content else content


def _content(signature: list[int]) -> tuple[int, ...]:
    """The size and the mtime, which a move keeps."""
    return tuple(signature[1:3])
