"""How a command appears in the audit log: as a hash, and a preview without likely secrets."""

import hashlib
import os
import re
import shlex
from collections.abc import Iterable

_LENGTH = 100
_MASK = "***"
_NAME = r"(?:pass(?:w(?:or)?d|phrase)?|pwd|secret|token|key|auth(?:orization)?|credentials?|cookie)"
_VALUE = r"""(?:"[^"]*"?|'[^']*'?|[^\s"'&;]+)"""
_SECRETS = [
    r"\b((?:bearer|basic)\s+)[^\s\"']+",
    rf"""({_NAME}[\w-]{{0,30}}["']?\s*[=:]\s*){_VALUE}""",
    rf"(-{_NAME}\s+|(?<!\S)(?:-u|--user)\s+(?=\S+:)){_VALUE}",
    r"(://)[^/\s]+(?=@)",
    r"()\b(?:sk-|gh[pousr]_|github_pat_|glpat-|xox[a-z]-|AKIA|ASIA|hf_|npm_|pypi-|eyJ)[\w.-]{8,}",
    r"()(?<![\w+=-])(?=[A-Za-z_+=-]{0,64}\d)[\w+=-]{24,}",
    r"(-----BEGIN [A-Z ]+-----)[\s\S]*",
]
_TAKES_A_SECRET = rf"(?i)--?[\w-]*{_NAME}|-u|--user"


def describe(argv: list[bytes], env_values: Iterable[str]) -> dict[str, str]:
    """The hash is of the arguments joined by NUL bytes."""
    known = sorted((value for value in env_values if len(value) >= 4), key=len, reverse=True)
    words, previous, length = [], "", 0
    for argument in argv:
        word = masked = os.fsdecode(argument)
        for value in known:
            masked = masked.replace(value, _MASK)
        masked = masked[: 20 * _LENGTH]
        if len(masked) > 5 and not re.fullmatch(r"[a-z/.]+", masked):
            for pattern in _SECRETS:
                masked = re.sub(pattern, rf"\1{_MASK}", masked, flags=re.IGNORECASE)
        if previous.startswith("-") and re.fullmatch(_TAKES_A_SECRET, previous[:100]):
            masked = _MASK if previous not in ("-u", "--user") or ":" in word else masked
        words.append(masked if masked == _MASK else shlex.quote(masked))
        previous, length = word, length + len(words[-1]) + 1
        if length > _LENGTH:
            break
    preview = os.fsencode(" ".join(words)).decode(errors="replace")[:_LENGTH]
    digest = hashlib.sha256(b"\0".join(argv)).hexdigest()
    return {"command_sha256": digest, "command_preview": preview}
