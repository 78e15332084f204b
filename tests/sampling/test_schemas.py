"""What is written under a schema: judged by the jsonschema package and by Pydantic, on the schema as it was given."""

import datetime
import enum
import json
import math
import pathlib
import random
import uuid
from typing import Annotated, Any, Literal

import jsonschema
import numpy as np
import pydantic
import pytest

from relume.sampling.grammar import GrammarCompiler
from relume.sampling.structure.source import translate
from relume.text.tokenizer import Tokenizer
from tests.support.tiny_tokenizer import EOS_ID, VOCAB_SIZE


class Writer:
    """Compiles without the trial, which test_grammar_limits.py covers."""

    def __init__(self, tokenizer):
        self.tokenizer, self.compiler = tokenizer, GrammarCompiler(tokenizer)
        self.pieces = [tokenizer.token_bytes(token) for token in range(VOCAB_SIZE)]

    def grammar(self, schema, lenient=False):
        schema = schema | {"x-guidance": {"lenient": True}} if lenient else schema
        return self.compiler.build(translate("json_schema", json.dumps(schema)))

    def write(self, grammar, seed=0, liked=b'"]}', tokens=600):
        """Random tokens, with a liking for some characters. None if the text does not end."""
        rng, grammar, text = np.random.default_rng(seed), grammar.copy(), b""
        liking = np.array([len(piece) == 1 and piece in liked for piece in self.pieces], np.float32)
        for step in range(tokens):
            row = rng.random(VOCAB_SIZE, np.float32) + liking * (step % 3 == 2 or liked != b'"]}')
            grammar.mask(row, [EOS_ID])
            assert row.max() > -np.inf, text
            if (token := int(row.argmax())) == EOS_ID:
                return text.decode()
            grammar.advance(token)
            text += self.pieces[token]
        return None

    def allows(self, schema, value, lenient=False):
        grammar = self.grammar(schema, lenient)
        text = value if isinstance(value, bytes) else json.dumps(value).encode()
        for token in [*self.tokenizer.encode_ids(text.decode(), False), EOS_ID]:
            row = np.zeros(VOCAB_SIZE, np.float32)
            grammar.mask(row, [EOS_ID])
            if row[token] < 0:
                return False
            grammar.advance(token)
        return True


@pytest.fixture(scope="module")
def writer(tiny_llama):
    return Writer(Tokenizer(tiny_llama))


def record(*optional, **properties):
    return {"type": "object", "properties": properties, "required": [key for key in properties if key not in optional]}


NULL, INTEGER, NUMBER, STRING = ({"type": name} for name in ("null", "integer", "number", "string"))
A, B, AB = {"a": None}, {"b": None}, {"a": None, "b": None}
MIXIN = {"$defs": {"a": record(a=NULL)}}


@pytest.mark.parametrize(
    ("schema", "written", "not_written"),
    [
        (record(a=NULL), A, AB),
        (record(), {}, A),
        (record(a=NULL) | {"required": ["a", "b"]}, AB, AB | {"c": 1}),
        ({"type": "array", "items": record(a=NULL)}, [A], [AB]),
        ({"anyOf": [record(a=NULL), record(b=NULL)]}, B, AB),
        ({"allOf": [record(a=NULL), record(b=NULL)]}, AB, AB | {"c": 1}),
        ({"allOf": [record(x=record(a=NULL)), record(x=record(b=NULL))]}, {"x": AB}, {"x": AB | {"c": 1}}),
        (record(a=NULL) | {"oneOf": [record(b=NULL), record(c=NULL)]}, AB, AB | {"c": None}),
        (MIXIN | {"$ref": "#/$defs/a"} | record(b={"$ref": "#/$defs/a"}), {"b": A, "a": None}, {"b": AB, "a": None}),
        (record(a=NULL) | {"patternProperties": {"^b$": NULL}}, AB, A | {"c": None}),
        (record(a=NULL) | {"additionalProperties": NULL}, AB, A | {"b": 1}),
        (record(a=NULL) | {"additionalProperties": True}, AB, B),
        (record(a=NULL) | {"unevaluatedProperties": {}}, AB, B),
        (record(a=NULL) | {"minProperties": 2}, AB, A),
        (record(a=NULL) | {"const": AB}, AB, A),
        ({"type": "object"}, AB, []),
    ],
)
def test_an_object_that_lists_its_properties_is_closed_unless_the_schema_opens_it(writer, schema, written, not_written):
    assert writer.allows(schema, written) and not writer.allows(schema, not_written)


@pytest.mark.parametrize("liked", [b"0", b"1", b"9", b".0", b"e9", b"-7"])
@pytest.mark.parametrize(
    "schema",
    [INTEGER, NUMBER, NUMBER | {"exclusiveMinimum": 0, "maximum": 1}, INTEGER | {"multipleOf": 2}],
    ids=json.dumps,
)
def test_a_number_ends_however_the_model_likes_digits(writer, schema, liked):
    for whole in (schema, record(a=schema)):
        value = json.loads(writer.write(writer.grammar(whole), liked=liked, tokens=60))
        jsonschema.validate(value, whole)
        assert math.isfinite(value if whole is schema else value["a"])


def test_numbers_of_any_schema_are_bounded_but_digits_in_strings_are_not(writer):
    for value in (-(2**63), 0.00012345678901234567, 6.02e23, 5e-324, "pi is 3." + "1" * 50, "a " + "1" * 50):
        assert writer.allows({}, [value])
    for text in (b"1" * 20, b"0." + b"1" * 21, b"1e999"):
        assert not writer.allows({}, b"[" + text + b"]")
    assert not writer.allows(STRING | {"format": "date-time"}, "2024-01-01T00:00:00." + "0" * 30 + "Z")
    assert not writer.allows({}, b"[1,  2]")


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    lives: Annotated[int, pydantic.Field(ge=1, le=9, deprecated=True)]


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    friend: "Dog | None" = None


class Household(pydantic.BaseModel):
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
    home: pathlib.Path
    secret: pydantic.SecretStr
    key: uuid.UUID
    place: tuple[bool, Colour]
    rooms: dict[Colour, bool]
    notes: dict[Annotated[str, pydantic.Field(min_length=2)], Any]
    stay: datetime.time
    count: Annotated[int, pydantic.Field(ge=-(2**63), le=2**64)]


def test_a_schema_of_pydantic(writer):
    grammar = writer.grammar(Household.model_json_schema())
    pets = {type(Household.model_validate_json(writer.write(grammar, seed)).pet) for seed in range(8)}
    assert pets == {Cat, Dog}


class Circle(pydantic.BaseModel):
    kind: Literal["circle"] = "circle"


class Square(pydantic.BaseModel):
    kind: Literal["square"] = "square"


@pytest.mark.parametrize("lenient", [False, True])
def test_a_union_s_tag_is_written_even_if_it_has_a_default(writer, lenient):
    schema = pydantic.TypeAdapter(Annotated[Circle | Square, pydantic.Field(discriminator="kind")] | None).json_schema()
    assert all(
        writer.allows(schema, value, lenient=lenient) for value in ({"kind": "circle"}, {"kind": "square"}, None)
    )
    assert not writer.allows(schema, {}, lenient=lenient)


@pytest.mark.parametrize(
    ("key", "texts"),
    [
        (uuid.UUID, [str(uuid.UUID(int=2**127 - 99)), "0" * 8 + "-0000", "g" + str(uuid.UUID(int=0))[1:]]),
        (datetime.date, [f"2024-{month:02}-{day:02}" for month in (2, 4, 12, 13) for day in (0, 29, 30, 31)]),
    ],
)
def test_the_keys_of_a_mapping_have_their_format(writer, key, texts):
    mapping = pydantic.TypeAdapter(dict[key, None])
    validator = jsonschema.Draft202012Validator(
        schema := mapping.json_schema(), format_checker=jsonschema.FormatChecker()
    )
    for text in texts:
        assert writer.allows(schema, {text: None}) == validator.is_valid({text: None}), text


ZOD_DURATION = r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+M)?(\d+D)?(T(?=\d)(\d+H)?(\d+M)?(\d+([.,]\d+)?S)?)?)$"
NIL = str(uuid.UUID(int=0))
ZOD_EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({"type": "object", "propertyNames": STRING, "additionalProperties": NULL}, A, {"a": 1}),
        ({"type": "object", "propertyNames": {"pattern": "^a"}}, A, B),
        ({"type": "object", "propertyNames": {"format": "uuid", "pattern": "^0{8}(-0{4}){3}-0{12}$"}}, {NIL: 1}, A),
        (STRING | {"format": "path", "deprecated": True, "x-order": 1, "contentSchema": {}}, "/a", 1),
        (STRING | {"format": "email", "pattern": ZOD_EMAIL}, "a.b@c.de", "a..b@c.de"),
        (STRING | {"pattern": r"^(?=.*[A-Z])(?=.*\d).{3,}$"}, "1aB", "aaB"),
        (STRING | {"pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}, "-1.5", "-."),
        (STRING | {"format": "duration", "pattern": ZOD_DURATION}, "P3DT4H", "P3DT"),
        (STRING | {"format": "time", "pattern": r"^\d\d:\d\d$"}, "10:30", "10:30:00Z"),
        (STRING | {"uniqueItems": True, "maxLength": 2**53 - 1}, "aa", 1),
        (INTEGER | {"format": "int32", "minimum": -(2**53) + 1, "maximum": 2**53 - 1}, -5, 2**53),
        (NUMBER | {"minimum": -1.7976931348623157e308, "maximum": 1.7976931348623157e308}, 0.5, "a"),
        ({"type": "array", "uniqueItems": False, "maxItems": 2**31 - 1, "minContains": 1}, [1, 1], 1),
        ({"anyOf": [{"not": {}}, STRING]}, "a", 1),
        (record(a=NULL) | {"dependentRequired": {}, "if": STRING}, A, B),
        (record(a=NULL, b={"$ref": "#/properties/a"}), AB, A | {"b": 1}),
        ({"oneOf": [{"const": "a", "title": "A"}, {"const": "b", "title": "B"}]}, "b", "c"),
        ({"oneOf": [{"anyOf": [NULL, STRING]}, {"type": "array"}]}, "b", 1),
        ({"$id": "urn:a", "$ref": "#b", "$defs": {"b": {"$anchor": "b"} | NULL}}, None, 1),
        ({"$id": "https://a.example/a", "$ref": "b", "$defs": {"b": {"$id": "b"} | NULL}}, None, 1),
        (
            {"$schema": "http://json-schema.org/draft-07/schema#", "items": [NULL], "additionalItems": False},
            [None],
            [1],
        ),
        ({"$schema": "http://json-schema.org/draft-04/schema#", "minimum": 1, "exclusiveMinimum": True}, 2, 1),
        (record(format=NULL, **{"$ref": NULL, "not": NULL}), {"format": None, "$ref": None, "not": None}, {}),
    ],
)
def test_schemas_as_zod_and_mcp_servers_write_them(writer, schema, valid, invalid):
    validator = jsonschema.validators.validator_for(schema)(schema)
    assert validator.is_valid(valid) and not validator.is_valid(invalid)
    assert writer.allows(schema, valid) and not writer.allows(schema, invalid)


@pytest.mark.parametrize(
    ("schema", "cause", "value"),
    [
        (STRING | {"pattern": "^(?!admin).*$"}, "the pattern", "a"),
        (STRING | {"pattern": r"(a)\1"}, "the pattern", "aa"),
        ({"type": "object", "patternProperties": {"^(?!x)": NULL}, "additionalProperties": False}, "look-", A),
        ({"type": "array", "uniqueItems": True}, "uniqueItems", [1]),
        ({"not": STRING}, "not cannot", 1),
        ({"oneOf": [record(a=NULL), record("b", b=NULL)]}, "oneOf", B),
        ({"type": "object", "propertyNames": {"not": {"const": "b"}}}, "propertyNames", A),
        ({"$ref": "other.json"}, "points to no part", 1),
        ({"type": "float"}, "type cannot be", 1.5),
        (STRING | {"required": True}, "required cannot be", "a"),
    ],
)
def test_what_cannot_be_enforced_is_named_or_else_passed_over_for_a_tool(writer, schema, cause, value):
    with pytest.raises(ValueError, match=cause):
        writer.grammar(record(x=schema))
    assert writer.allows(record(x=schema), {"x": value}, lenient=True)
    assert not writer.allows(record(x=schema), {"x": value, "y": 1}, lenient=True)


def test_a_value_that_could_never_end_is_never_begun(writer):
    endless = {"$defs": {"a": record(a={"$ref": "#/$defs/a"})}}
    with pytest.raises(ValueError, match="nested without end"):
        writer.grammar(endless | {"$ref": "#/$defs/a"})
    grammar = writer.grammar(endless | record("a", a={"$ref": "#/$defs/a"}))
    assert writer.write(grammar, liked=b'"a') == "{}"


def random_schema(rng, depth, inside=False):
    """A reference to the root comes only inside an object or array, where validation of it ends."""

    def child(inside=True):
        return random_schema(rng, depth - 1, inside)

    def some(keywords):
        return {name: make() for name, make in keywords.items() if rng.random() < 0.35}

    leaves = [
        lambda: rng.choice([True, NULL, {"type": ["boolean", "null"]}, {"$ref": "#"} if inside else {}]),
        lambda: {"enum": rng.sample([1, 2.5, "a", "b", None, True, [1], A], 3)},
        lambda: rng.choice([INTEGER, NUMBER]) | some({"minimum": lambda: rng.randint(-9, 3), "maximum": lambda: 7.5}),
        lambda: STRING | some({"minLength": lambda: 2, "maxLength": lambda: 4, "pattern": lambda: "^[ab]+$"}),
    ]
    objects = {
        "required": lambda: rng.sample("abc", rng.randint(0, 2)),
        rng.choice(["additionalProperties", "unevaluatedProperties"]): lambda: rng.choice([False, child()]),
        **rng.choice([{}, {}, {"patternProperties": lambda: {"^[cd]$": child()}}, {"minProperties": lambda: 1}]),
    }
    arrays = {"items": child, "prefixItems": lambda: [child()], "minItems": lambda: 1, "maxItems": lambda: 3}
    if depth <= 0 or rng.random() < 0.2:
        return rng.choice(leaves)()
    schema = rng.choice(
        [
            lambda: {"type": "object", "properties": {key: child() for key in rng.sample("abc", 2)}} | some(objects),
            lambda: {"properties": {rng.choice("abc"): child()}} | some(objects),
            lambda: {"type": "array"} | some(arrays),
            dict,
        ]
    )()
    if not schema or rng.random() < 0.3:
        schema[rng.choice(["allOf", "anyOf", "anyOf", "oneOf"])] = [child(inside), child(inside)]
    return schema


def test_whatever_is_written_under_a_random_schema_is_valid(writer, seeds=range(200)):
    checked = 0
    for seed in seeds:
        schema = random_schema(random.Random(seed), 3)
        try:
            grammar = writer.grammar(schema)
        except ValueError:
            continue
        for text in filter(None, (writer.write(grammar, sample, tokens=150) for sample in range(3))):
            assert jsonschema.Draft202012Validator(schema).is_valid(json.loads(text)), (seed, schema, text)
            checked += 1
    assert checked > 1.5 * len(seeds)
