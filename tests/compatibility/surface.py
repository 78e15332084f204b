"""Relume's public surface as text: python -m tests.compatibility.surface > tests/compatibility/releases/VERSION.txt

A line is a name, with its parents before it, and then its traits. A later surface is compatible if it has every name
with every trait, but for `required`, which may go and must not come.
"""

import contextlib
import dataclasses
import enum
import inspect
import json
import re
import sys
import tempfile
from pathlib import Path

import typer
from prometheus_client.parser import text_string_to_metric_families
from starlette.testclient import TestClient

import relume
from relume.cli.main import app
from relume.server.app import Service
from relume.server.bodies import Body
from tests.support.server import lone
from tests.support.tiny_models import tiny_model

REQUIRED = "required"
PROTOCOLS = {"__call__", "__enter__", "__exit__", "__iter__", "__len__", "__getitem__", "__add__", "__iadd__"}
PROTOCOLS |= {"__str__", "__array__", "__copy__", "__int__"}
MADE_BY_RELUME = {"GenerationHandle"}  # so its constructor is not public
# The pipelines take these beside the properties that they list.
OTHER_PROPERTIES = {"CACHE_DIR": "", "INFERENCE_NUM_THREADS": 1, "ATTENTION_BACKEND": "PA", "KV_CACHE_PRECISION": "f16"}
OTHER_PROPERTIES |= {"enable_save_ov_model": False, "config": {}, "properties": {}}


def surface(model):
    """Each name's traits. `model` is any that loads."""
    found = {}
    with relume.LLMPipeline(model, threads=1, scheduler_config=relume.SchedulerConfig(num_kv_blocks=8)) as pipeline:
        sections = library(pipeline), properties(), command("relume", typer.main.get_command(app)), environment()
        for section in (*sections, server(pipeline)):
            for name, traits in section:
                found[name] = list(dict.fromkeys([*found.get(name, ()), *filter(None, traits)]))
    return found


def breaks(released, today):
    """What a program that was written for `released` could trip over."""
    faults = [f"{name} is gone" for name in released if name not in today]
    for name, traits in today.items():
        before = released.get(name, [])
        lost = [trait for trait in before if trait != REQUIRED and trait not in traits]
        # A field that now takes any string still takes those that it listed.
        faults += [f"{name} has lost: {trait}" for trait in lost if not (trait[0] == '"' and "string" in traits)]
        if REQUIRED in traits and REQUIRED not in before and name.rpartition(" ")[0] in released:
            faults.append(f"{name} is now required")
    return faults


def to_text(names):
    return "".join(f"{name}:  {' | '.join(traits)}\n" if traits else f"{name}\n" for name, traits in names.items())


def from_text(text):
    lines = (line.partition(":  ") for line in text.splitlines())
    return {name: traits.split(" | ") if traits else [] for name, _, traits in lines}


def library(pipeline):
    tokenizer = pipeline.get_tokenizer()
    instances = {"Tokenizer": tokenizer, "Tensor": relume.Tensor([[1]]), "TokenizedInputs": tokenizer.encode("a")}
    for name in relume.__all__:
        value = getattr(relume, name)
        yield name, ["in py_openvino_genai" * (getattr(relume.py_openvino_genai, name, None) is value)]
        if not inspect.isclass(value):
            yield from parameters(name, value)
            continue
        bases = [base.__name__ for base in value.__mro__[1:-1] if base.__module__ == "builtins" or is_exported(base)]
        yield name, [f"is a {base}" for base in bases]
        if issubclass(value, enum.Enum):
            yield from ((f"{name} {key}", [f"value {member.value}"]) for key, member in value.__members__.items())
        elif not issubclass(value, Exception):
            if name not in MADE_BY_RELUME:
                yield from parameters(name, value)
            yield from members(name, value, instances.get(name))


def is_exported(kind):
    return kind.__name__ in relume.__all__ and getattr(relume, kind.__name__) is kind


def members(name, kind, instance):
    fresh = None
    with contextlib.suppress(TypeError):  # it needs arguments
        fresh = None if name in MADE_BY_RELUME else kind()
    own = {key for base in kind.__mro__ if base.__module__.startswith("relume") for key in vars(base)}
    own |= {field.name for field in dataclasses.fields(kind)} if dataclasses.is_dataclass(kind) else set()
    own |= {*getattr(fresh, "__dict__", ()), *getattr(instance, "__dict__", ())}
    for key in sorted(key for key in own if not key.startswith("_") or key in PROTOCOLS):
        member, path = inspect.getattr_static(kind, key, None), f"{name} .{key}"
        if isinstance(member, staticmethod | classmethod):
            yield path, ["method", "static"]
            yield from parameters(path, getattr(kind, key))
        elif inspect.isfunction(member):
            yield path, ["method"]
            yield from parameters(path, member.__get__(object()))
        elif isinstance(member, property):
            yield path, ["attribute", "settable" * bool(member.fset)]
        else:
            yield path, ["attribute", fresh is not None and default(getattr(fresh, key))]


def parameters(owner, function):
    for position, each in enumerate(inspect.signature(function).parameters.values(), 1):
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            yield f"{owner} {'*' if each.kind is each.VAR_POSITIONAL else '**'}", []
            continue
        ways = [f"position {position}" * (each.kind is not each.KEYWORD_ONLY)]
        ways += ["keyword" * (each.kind is not each.POSITIONAL_ONLY)]
        yield f"{owner} {each.name}", [*ways, REQUIRED if each.default is each.empty else default(each.default)]


def default(value):
    """An object's own fields are recorded under its class."""
    plain = value is None or isinstance(value, int | float | str | list | tuple | dict | set)
    return f"default {value!r}" if plain else ""


def properties():
    """Those that a pipeline lists when it is given one that is like none of them, and the others that it takes."""
    listed = re.search("choose from (.*)", str(refusal({"?": 0})))[1].split(", ")
    yield from ((f"property {name}", []) for name in listed)
    for name, value in OTHER_PROPERTIES.items():
        if isinstance(refusal({name: value}), relume.ModelError):
            yield f"property {name}", []


def refusal(given):
    """Properties are checked before the model is."""
    try:
        relume.LLMPipeline(b"no model", **given)
    except relume.RelumeError as error:
        return error


def command(path, parser):
    yield path, []
    position = 0
    for each in parser.params:
        traits = ["switch" if getattr(each, "is_flag", False) else "takes a value"]
        traits += [REQUIRED if each.required else each.default is not None and default(each.default)]
        traits += ["repeats" * bool(each.multiple or each.nargs < 0), each.envvar and f"or {each.envvar}"]
        if each.param_type_name == "argument":
            position += 1
            yield f"{path} ARGUMENT{position}", traits
        else:
            yield from ((f"{path} {flag}", traits) for flag in (*each.opts, *each.secondary_opts))
    for name, child in getattr(parser, "commands", {}).items():
        yield from command(f"{path} {name}", child)


def environment():
    source = "".join(file.read_text() for file in Path(relume.__file__).parent.rglob("*.py"))
    return [(f"environment {name}", []) for name in sorted(set(re.findall(r'"(RELUME_[A-Z_]+)"', source)))]


def server(pipeline):
    service = Service([lone(pipeline._core)], None, 1, 2**30)
    with contextlib.closing(service), TestClient(service.app) as client:
        for route in service.app.routes:
            yield f"route {route.path}", sorted(route.methods)
        for route in service.routes:
            if route.body:
                yield from fields(f"route {route.path}", route.body)
        # A metric shows its labels only once it has counted something.
        client.post("/v1/completions", json={"prompt": "Hello", "max_tokens": 2}).raise_for_status()
        client.post("/v1/completions", json={})
        for family in text_string_to_metric_families(client.get("/metrics").text):
            if family.name.startswith("relume_") and not family.name.endswith("_created"):
                labels = sorted({label for sample in family.samples for label in sample.labels})
                yield f"metric {family.name}", [family.type, *(f"by {label}" for label in labels)]


def fields(path, body):
    """Those of a request's body, with the ones that are taken but have no effect."""
    own_api = body.__module__.rpartition(".")[0]
    others_first = sorted(subclasses(Body), key=lambda each: each.__module__.startswith(own_api))
    bodies, schema = {each.__name__: each for each in others_first}, body.model_json_schema()

    def walk(path, node):
        if "$ref" in node:
            yield from walk(path, schema["$defs"][node["$ref"].rpartition("/")[2]])
        for choice in (*node.get("anyOf", ()), *node.get("oneOf", ())):
            yield from walk(path, choice)
        values = node.get("enum", [node["const"]] if "const" in node else [])
        yield path, [json.dumps(value) for value in values] or [node.get("type") != "null" and node.get("type")]
        if "items" in node:
            yield from walk(f"{path} []", node["items"])
        for name, child in node.get("properties", {}).items():
            yield from walk(f"{path} {name}", child)
            given = child.get("default") is not None and f"default {json.dumps(child['default'])}"
            yield f"{path} {name}", [REQUIRED if name in node.get("required", ()) else "$ref" not in child and given]
        if "properties" in node:
            yield from ((f"{path} {name}", []) for name in sorted(bodies[node["title"]]._harmless))

    return walk(path, schema)


def subclasses(kind):
    return [kind, *(each for child in kind.__subclasses__() for each in subclasses(child))]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        sys.stdout.write(to_text(surface(tiny_model("llama").save(Path(folder, "model")))))
