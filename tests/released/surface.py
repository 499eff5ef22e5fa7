"""The public surface as plain facts, so that two versions can be compared.

Each part has the facts that it `offers` and the arguments that it `requires`. A later version is
compatible if it offers no less and requires no more.
"""

import asyncio
import inspect
import typing

import click
import msgspec
from mcp import Client

import nsbox
from nsbox.audit import log
from nsbox.cli import dispatch
from nsbox.mcp import agent_sandbox as boxes
from nsbox.mcp.server import Service
from nsbox.mcp.tools import Tools
from nsbox.policy import describe
from nsbox.policy.model import SETTINGS
from nsbox.protocol import endings

_PROTOCOLS = "__init__", "__enter__", "__exit__", "__aenter__", "__aexit__"


def part(offers, requires=()):
    return {"offers": sorted(set(offers)), "requires": sorted(set(requires))}


def breaks(released, current):
    """One line for each thing that worked with the release and would not now."""
    found = []
    for name, old in released.items():
        if (new := current.get(name)) is None:
            found.append(f"{name} is gone")
            continue
        found += [f"{name} lost: {fact}" for fact in old["offers"] if fact not in new["offers"]]
        found += [f"{name} now requires {x}" for x in new["requires"] if x not in old["requires"]]
    return found


def signature(function):
    offers = ["is a coroutine" if inspect.iscoroutinefunction(function) else "is a plain call"]
    requires = []
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            offers.append(f"takes {each.kind.description} arguments")
            continue
        if each.kind is not each.KEYWORD_ONLY:
            offers.append(f"takes {each.name} at position {place}")
        if each.kind is not each.POSITIONAL_ONLY:
            offers.append(f"takes {each.name} by keyword")
        if each.default is each.empty:
            requires.append(each.name)
        else:
            offers.append(f"{each.name} defaults to {each.default!r}")
    return part(offers, requires)


def library():
    found = {"nsbox.__all__": part(nsbox.__all__)}
    for name in nsbox.__all__:
        value = getattr(nsbox, name)
        if inspect.isclass(value):
            found |= _class(f"nsbox.{name}", value)
        else:
            found[f"nsbox.{name}()"] = signature(value)
    return found


def _class(name, cls):
    known = [b for b in cls.__mro__ if b.__name__ in nsbox.__all__ or b.__module__ == "builtins"]
    members = [each for each in dir(cls) if not each.startswith("_") or each in _PROTOCOLS]
    members = [each for each in members if not hasattr(Exception, each) or each == "__init__"]
    offers = [f"is a {base.__name__}" for base in known] + [f"has {each}" for each in members]
    found = {name: part(offers)}
    if issubclass(cls, msgspec.Struct):
        found[f"{name}()"] = part(signature(cls)["offers"])  # a release may add fields
    if name.endswith("Process"):
        members.remove("__init__")  # only `spawn` makes one
    for member in members:
        if inspect.isfunction(method := getattr(cls, member)):
            found[f"{name}.{member}()"] = signature(method)
    return found


def command_line(command=dispatch._nsbox, name="nsbox"):
    offers, requires = [], []
    arguments = [each for each in command.params if isinstance(each, click.Argument)]
    for place, each in enumerate(arguments):
        offers.append(f"takes argument {place}")
        offers += [f"argument {place} repeats"] if each.nargs == -1 else []
        requires += [f"argument {place}"] if each.required else []
    for each in (each for each in command.params if isinstance(each, click.Option)):
        for flag in each.opts + each.secondary_opts:
            offers.append(f"{flag} is a switch" if each.is_flag else f"{flag} takes a value")
            offers += [f"{flag} repeats"] if each.multiple else []
            offers += [f"{flag} accepts {x}" for x in getattr(each.type, "choices", ())]
        if isinstance(each.default, str | int | float) and each.default:
            offers.append(f"{each.opts[-1]} defaults to {each.default!r}")
        requires += each.opts[-1:] if each.required else []
    found = {name: part(offers, requires)}
    if isinstance(command, click.Group):
        context = click.Context(command)
        for word in command.list_commands(context):
            found |= command_line(command.get_command(context, word), f"{name} {word}")
    return found


def _schema(schema, path=""):
    """What a JSON Schema accepts."""
    for other in schema.get("anyOf", []) + schema.get("oneOf", []):
        yield from _schema(other, path)
    kinds = schema.get("type", [])
    for kind in [kinds] if isinstance(kinds, str) else kinds:
        yield f"{path or '.'} accepts {kind}"
    for value in [schema["const"]] if "const" in schema else schema.get("enum", []):
        yield f"{path} accepts {value!r}"
    if "default" in schema:
        yield f"{path} defaults to {schema['default']!r}"
    if isinstance(schema.get("items"), dict):
        yield from _schema(schema["items"], f"{path}[]")
    for key, inner in schema.get("properties", {}).items():
        yield from _schema(inner, f"{path}.{key}")


def settings():
    found = {"policy files": part(_schema(describe.schema()))}
    for keyword, each in SETTINGS.items():
        facts = [f"is the key {each.path}", f"defaults to {each.kind.spell(each.default)!r}"]
        found[f"setting {keyword}"] = part(facts + [f"is the flag {flag}" for flag in each.flags])
    return found


def vocabulary():
    codes = [f"{cause} is {status}, {code}" for cause, (status, code) in endings.ENDINGS.items()]
    return {
        "statuses": part(typing.get_args(typing.get_type_hints(nsbox.Result)["status"])),
        "endings": part(codes),
        "audit events": part(log.EVENTS),
    }


def mcp_tools():
    async def listed():
        box = boxes.Box(boxes.resolve({}, True), None, ())
        try:
            async with Client(Service(box, Tools(box), True)._server) as client:
                return (await client.list_tools()).tools
        finally:
            await box.close()

    return {
        f"MCP tool {tool.name}": part(
            _schema(tool.input_schema), tool.input_schema.get("required", ())
        )
        for tool in asyncio.run(listed())
    }


def fields(value, path=""):
    """The fields of a JSON value, and their types."""
    if path:
        yield path
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from fields(inner, f"{path}.{key}")
    elif isinstance(value, list):
        for inner in value:
            yield from fields(inner, f"{path}[]")
    elif value is not None and ".usage." not in path:  # null where the kernel cannot tell
        kind = {bool: "boolean", str: "string"}.get(type(value), "number")
        yield f"{path} is a {kind}"


DECLARED = library, command_line, settings, vocabulary, mcp_tools
