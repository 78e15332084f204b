"""Feeds large and random schemas, regexes and grammars to the compiler and its masks, each in a capped process.

    python benchmarks/fuzz_grammars.py MODEL [--random N] [--only WORD]

Prints each outcome with its CPU seconds and peak memory. Fails if a process dies or raises anything but a ConfigError.
"""

import argparse
import json
import os
import random
import resource
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import relume
from relume.sampling.grammar import GrammarCompiler

STACK_BYTES, MEMORY_BYTES, CPU_SECONDS, TOKENS = 128 * 2**10, 3 * 2**30, 30, 60


def ref(number: int) -> dict[str, Any]:
    return {"$ref": f"#/$defs/{number}"}


def chain(length: int, link: Callable[[dict[str, Any]], Any]) -> dict[str, Any]:
    return ref(0) | {"$defs": {number: link(ref(number + 1)) for number in range(length)} | {length: {"type": "null"}}}


def record(**properties: Any) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(properties)}


def rules(length: int, rule: str, name: str = "r", sign: str = ":") -> str:
    """In `rule`, @ stands for the next one."""
    lines = [f"{name}{number}{sign} {rule.replace('@', f'{name}{number + 1}')}" for number in range(length)]
    return "\n".join([f"{'start' if sign == ':' else 'root'}{sign} {name}0", *lines, f'{name}{length}{sign} "z"'])


def large_cases() -> Iterator[tuple[str, str, Any]]:
    for n in (40, 1_500, 20_000):
        names = [f"p{number}" for number in range(n)]
        schemas = {
            "refs": chain(n, lambda inner: inner),
            "objects": chain(n, lambda inner: record(a=inner)),
            "doubled objects": chain(n, lambda inner: record(a=inner | {"minProperties": 0}, b=inner)),
            "anyOf chain": chain(n, lambda inner: {"anyOf": [inner, {"type": "array", "items": inner}]}),
            "allOf of anyOf": {"allOf": [{"anyOf": [{"required": [name]}, {"minLength": 1}]} for name in names]},
            "oneOf": {"oneOf": [record(kind={"const": name}) for name in names]},
            "optional": record(**{name: {"type": "integer"} for name in names}) | {"required": []},
            "at least one": record(**dict.fromkeys(names, True)) | {"required": [], "minProperties": 1},
            "enum": {"enum": names},
            "enums": {"allOf": [{"enum": names}, {"enum": names[::-1]}]},
            "patterns": {"type": "object", "patternProperties": {f"^{name}$": True for name in names}},
            "minItems": {"type": "array", "minItems": 5 * n},
            "maxItems": {"type": "array", "items": {"type": "null"}, "maxItems": 5 * n},
            "lengths": {"type": "string", "minLength": n, "maxLength": 50 * n, "pattern": "a.*b"},
        }
        regexes = {
            "groups": "(" * n + "a" + ")b?" * n,
            "optional": "a?" * n + "a" * n,
            "counts": f"b((a{{{n}}}){{{n}}}){{{n}}}",
            "states": f"(.*[a-m].{{{n}}})+",
            "words": "|".join(names),
            "classes": r"(?i:\pL\W?)" * n,
        }
        grammars = {
            "rules": rules(n, '"a" @'),
            "left rules": rules(n, '@ "a"?'),
            "doubled rules": rules(n, "@ @"),
            "terminals": rules(n, '(@ | "b") "a"?', "T"),
            "starred terminals": rules(n, '("a" | @)* "b"', "T"),
            "doubled terminals": rules(n, "@ @", "T"),
            "negated terminals": rules(n, '~(@ "a") & /[a-z]*/', "T"),
            "gbnf": rules(n, '"a"? @', sign=" ::="),
            "gbnf groups": "root ::= " + "(" * n + '"a"' + ")" * n,
            "counts": f'start: /[ab]/ (("a"{{{n}}}){{{n}}}){{{n}}}',
            "ambiguous": f"start: s{{{n}}}\ns: s s | s s s | /./",
        }
        for kind, cases in (("json_schema", schemas), ("regex", regexes), ("grammar", grammars)):
            yield from ((f"{kind}: {name} {n}", kind, case) for name, case in cases.items())


def random_cases(count: int) -> Iterator[tuple[str, str, Any]]:
    def expression(depth: int, atoms: list[str], forms: list[str]) -> str:
        if not depth or rng.random() < 0.15:
            return rng.choice(atoms)
        a, b, n = expression(depth - 1, atoms, forms), expression(depth - 1, atoms, forms), 10 ** rng.randrange(8)
        return rng.choice(forms).replace("N", str(n)).replace("%a", a).replace("%b", b)

    repeats = ["(%a|%b)", "(%a)*", "(%a)?", "(%a){N}", "(%a){0,N}"]
    leaves = ["true", "false", "{}", '{"$ref": "#"}', '{"type": "number"}', '{"enum": [1, "a", [], {}]}', '{"$ref": 3}']
    keywords = [f'{{"{keyword}": [%a, %b]}}' for keyword in ("allOf", "anyOf", "oneOf", "prefixItems", "enum")]
    keywords += [f'{{"{keyword}": N, "anyOf": [%a]}}' for keyword in ("minItems", "maxLength", "multipleOf", "minimum")]
    keywords += ['{"properties": {"a": %a, "b": %b}, "required": ["a"]}', '{"items": %a, "$ref": "#"}']
    keywords += ['{"patternProperties": {"a{N}": %a}, "additionalProperties": %b}', '{"propertyNames": %a}']
    for seed in range(count):
        rng = random.Random(seed)
        if seed % 3 == 0:
            yield f"schema {seed}", "json_schema", expression(rng.randrange(1, 6), leaves, keywords)
        elif seed % 3 == 1:
            yield f"regex {seed}", "regex", expression(7, ["a", ".", r"\w", "[^a]", "é", ""], [*repeats, *["%a%b"] * 3])
        else:
            terminal = expression(5, ['"a"', "/./", '""'], [*repeats, "%a %b", "(%a & %b)", "(~(%a))"])
            x, y = (expression(5, ['"a"', "T", "x", "y", '""'], [*repeats, "%a %b"]) for _ in range(2))
            yield f"grammar {seed}", "grammar", f'start: x\nx: {x} | "b"\ny: {y} | "c"\nT: {terminal}'


def walk(compiler: GrammarCompiler, vocab_size: int, kind: str, case: Any) -> None:
    """Compiles, and takes random tokens. Ends the process."""
    slowest, rng = 0.0, np.random.default_rng(0)
    try:
        text = case if isinstance(case, str) else json.dumps(case)
        grammar, outcome = compiler.compile(relume.StructuredOutputConfig(**{kind: text})), "ran"
        for _ in range(TOKENS):
            row, started = rng.random(vocab_size, np.float32), time.thread_time()
            grammar.mask(row, [])
            if row.max() == -np.inf:
                break
            grammar.advance(int(row.argmax()))
            slowest, grammar = max(slowest, time.thread_time() - started), grammar.copy()
        del grammar
    except relume.ConfigError as error:
        outcome = str(error)[:110]
    print(f"{outcome}; slowest token {slowest * 1000:.0f} ms; ", end="", flush=True)
    os._exit(0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="only its tokenizer is used")
    parser.add_argument("--random", type=int, default=300, help="the number of random cases")
    parser.add_argument("--only", default="", help="run the cases with this in their name")
    options = parser.parse_args()
    tokenizer = relume.Tokenizer(options.model)
    compiler, failures = GrammarCompiler(tokenizer), 0
    compiler.compile(relume.StructuredOutputConfig(regex="."))
    for name, kind, case in (*large_cases(), *random_cases(options.random)):
        if options.only not in name:
            continue
        print(f"{name}: ", end="", flush=True)
        if not (child := os.fork()):
            resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
            resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
            threading.stack_size(STACK_BYTES)
            thread = threading.Thread(target=walk, args=(compiler, tokenizer.vocab_size, kind, case))
            thread.start()
            thread.join()
            os._exit(1)
        _, status, usage = os.wait4(child, 0)
        failures += bool(status)
        verdict = f", FAILED with {os.waitstatus_to_exitcode(status)}" if status else ""
        print(f"{usage.ru_utime + usage.ru_stime:.1f} s, {usage.ru_maxrss >> 10} MiB{verdict}", flush=True)
    sys.exit(f"{failures} failed" if failures else 0)


if __name__ == "__main__":
    main()
