"""Run untrusted commands in a Linux sandbox. Start with `nsbox.run`."""

__version__ = "0.1.0"
__all__ = ["CommandError", "Error", "PolicyError", "Result", "SetupError", "Usage", "run"]

# The helper processes import this package too and must stay small, so names load on first use.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from nsbox.api import run
    from nsbox.errors import CommandError, Error, PolicyError, SetupError
    from nsbox.result import Result, Usage
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'nsbox' has no attribute {name!r}")
        home = {"run": "api", "Result": "result", "Usage": "result"}.get(name, "errors")
        value = globals()[name] = getattr(__import__(f"nsbox.{home}", fromlist=[name]), name)
        return value

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
