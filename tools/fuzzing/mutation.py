"""Ways to change an input, beyond libFuzzer's own."""

import json
import random
import re

from fuzzing import as_json

_ODD = [None, True, False, 0, -1, 1, 0.5, 2**32, 2**64, 10**400, float("nan"), float("inf")]
_ODD += ["", " ", "\0", "\n", "\ud800", "\udc80", "\u00b2", "/", "..", "~", "none", [], {}, [[]]]
_SEPARATORS = b" ", b"\n", b"\\\n", b"\r", b"/", b",", b"\0"


def dictionary(seeds):
    words = {word for seed in seeds for word in re.findall(rb"[\w.-]{2,30}", seed)}
    words |= {b"\r\n", b"\xef\xbb\xbf", b"\x85", b"\xc2\x85", b"\xc2\xb2", b"\xe2\x80\xa8"}
    return "".join('"' + "".join(f"\\x{b:02x}" for b in word) + '"\n' for word in sorted(words))


def _slots(node):
    """Each container within JSON data, with each of its keys."""
    keys = node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ()
    for key in keys:
        yield node, key
        yield from _slots(node[key])


def mutator(seeds, change_bytes):
    """Changed bytes seldom leave JSON valid, so half the time this changes its values."""
    known = [(key, node[key]) for seed in seeds for node, key in _slots(as_json(seed))]

    def mutate(data, longest, seed):
        chance = random.Random(seed)
        shallow = data.count(b"[") + data.count(b"{") < 200
        slots = known and shallow and chance.random() < 0.5 and [*_slots(top := as_json(data))]
        if not slots:
            return change_bytes(data, longest)
        node, key = chance.choice(slots)
        other_key, other = chance.choice(known)
        alike = [value for name, value in known if name == key] or [other]
        how = chance.randrange(5)
        if how == 0:
            del node[key]
        elif how == 1 and isinstance(node, list):
            node.append(chance.choice(alike))
        elif how == 1:
            node[str(other_key)] = other
        elif how == 2 and isinstance(node[key], str):
            changed = change_bytes(node[key].encode(errors="replace"), 200)
            node[key] = changed.decode(errors="surrogateescape")
        else:
            node[key] = chance.choice(_ODD if how == 3 else alike)
        return json.dumps(top).encode()[:longest]

    return mutate


def cut(data, chance):
    """What comes before a piece to repeat, the piece, and what comes after it."""
    tokens = re.findall(rb"(?s)\w+|.", data)
    at = chance.randrange(len(tokens) + 1)
    piece = b"".join(tokens[at : at + chance.randrange(5)]) or chance.choice(_SEPARATORS)
    return b"".join(tokens[:at]), piece, b"".join(tokens[at:]) if chance.random() < 0.6 else b""
