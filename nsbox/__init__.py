"""Run untrusted commands in a Linux sandbox. Start with `nsbox.run`."""

__version__ = "0.1.0"
__all__ = [
    "ApprovalError",
    "Change",
    "CommandError",
    "Error",
    "PolicyError",
    "QuarantineError",
    "Result",
    "SetupError",
    "Usage",
    "Violation",
    "run",
]

# The helper processes import this package too and must stay small, so names load on first use.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from nsbox.api import run
    from nsbox.errors import (
        ApprovalError,
        CommandError,
        Error,
        PolicyError,
        QuarantineError,
        SetupError,
    )
    from nsbox.result import Change, Result, Usage, Violation
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'nsbox' has no attribute {name!r}")
        home = "api" if name == "run" else "errors" if name.endswith("Error") else "result"
        value = globals()[name] = getattr(__import__(f"nsbox.{home}", fromlist=[name]), name)
        return value

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
