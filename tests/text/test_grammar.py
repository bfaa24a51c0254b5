"""Token masks allow only output that `jsonschema` validates, and allow typical valid output."""

import datetime
import decimal
import enum
import fractions
import ipaddress
import itertools
import json
import random
import re
import subprocess
import uuid
from typing import Annotated, Any, Literal

import jsonschema
import pytest
from harness import DEMO, get_public_path, get_tool_path
from pydantic import AnyUrl, BaseModel, Field
from schemas import random_schema

JSON_FORMAT, XML_FORMAT, LLAMA_FORMAT = 1, 2, 3


def run_grammar_tool(specs, tokenizer=DEMO / "target" / "tokenizer.json"):
    lines = "".join(json.dumps(spec) + "\n" for spec in specs).encode()
    result = subprocess.run(
        [get_tool_path("walk_grammar"), tokenizer], input=lines, capture_output=True
    )
    replies = [json.loads(line) for line in result.stdout.splitlines()]
    assert result.returncode == 0, (result.stderr, specs[len(replies) :][:1])
    return replies


def create_validator(schema):
    kind = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
    return kind(schema, format_checker=kind.FORMAT_CHECKER)


def get_completed_texts(response):
    texts = [text for text in response["replies"] if text is not None]
    assert len(texts) >= len(response["replies"]) / 4
    return texts


class Colour(enum.Enum):
    RED = "red"
    GREEN = 'gr"een\n世'


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = Field(ge=1, le=9)


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"
    weight: float = Field(0.5, gt=0, lt=99.5)


class Person(BaseModel):
    """Someone."""

    name: str = Field(min_length=1, max_length=12, description="In full", examples=["Al"])
    colour: Colour = Colour.RED
    pet: Annotated[Cat | Dog, Field(discriminator="kind")] | None
    scores: dict[str, int] = {}
    point: tuple[int, float, bool] | None = None
    children: list["Person"] = Field([], max_length=2)


class Record(BaseModel):
    at: datetime.datetime
    day: datetime.date
    time: datetime.time
    span: datetime.timedelta
    id: uuid.UUID
    v4: ipaddress.IPv4Address
    v6: ipaddress.IPv6Address
    price: decimal.Decimal
    code: str = Field(pattern=r"^[A-Z]{2}-\d{2,4}$")
    tags: dict[Annotated[str, Field(pattern="^[a-c]+$")], Any]


class Link(BaseModel):
    url: AnyUrl


def make_closed_object(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)} | {
        "additionalProperties": False
    }


def make_string_schema(**keywords):
    return {"type": "string", **keywords}


# Schemas in the form that Zod generates.
SAFE_INTEGER = {"type": "integer", "minimum": -(2**53) + 1, "maximum": 2**53 - 1}
ZOD = {"$schema": "http://json-schema.org/draft-07/schema#"} | make_closed_object(
    count=SAFE_INTEGER,
    mail=make_string_schema(
        format="email", pattern=r"^(?!\.)(?!.*\.\.)[\w.]*\w@(\w+\.)+[a-z]{2,}$"
    ),
    prefixed=make_string_schema(format="starts_with", pattern="^ab.*", maxLength=6),
    record={"type": "object", "propertyNames": make_string_schema(enum=["a", "b"])}
    | {"additionalProperties": {"$ref": "#/properties/count"}},
    pair={
        "type": "array",
        "items": [make_string_schema(), {"type": "null"}],
        "additionalItems": False,
    },
    maybe={"anyOf": [{"not": {}}, {"type": ["boolean", "null"]}]},
    shape={
        "oneOf": [
            make_closed_object(side=SAFE_INTEGER),
            make_closed_object(radius=SAFE_INTEGER),
            make_string_schema(),
        ]
    },
    both={
        "allOf": [{"properties": {"a": {"minimum": 3}}}, make_closed_object(a={"type": "integer"})]
    },
    next={"anyOf": [{"$ref": "#"}, {"type": "null"}]},
)
ZOD_VALUE = {"count": -5, "mail": "a.b@c.de", "prefixed": 'ab"é', "record": {"b": 1}}
ZOD_VALUE |= {"pair": ["x", None], "maybe": True, "shape": {"radius": 2}, "both": {"a": 3}}
CHILD = {"name": "Bo", "pet": None}
PERSON = {"name": "Zoë 😀", "colour": Colour.GREEN.value, "pet": {"kind": "dog", "weight": 99.25}}
PERSON |= {"scores": {"a b": -1, "": 0}, "point": [1, 2.5e-7, False], "children": [CHILD, CHILD]}
RECORD = {"at": "2024-02-29T23:59:59.5+05:30", "day": "2000-02-29", "time": "00:00:00Z"}
RECORD |= {"span": "P3DT4H5M", "id": str(uuid.UUID(int=7**45)), "v4": "10.0.255.1"}
RECORD |= {"v6": "fe80::1:ab", "price": "-12.50", "code": "AB-123", "tags": {"abc": [{}]}}

# (schema, values that must be accepted)
SCHEMAS = [
    (Person.model_json_schema(), [PERSON, CHILD]),
    (Record.model_json_schema(), [RECORD]),
    (Link.model_json_schema(), [{"url": "https://a.example.org:8080/x%20y?q=1&r#top"}]),
    (ZOD, [ZOD_VALUE | {"next": ZOD_VALUE | {"next": None}}]),
    ({}, [None, 1e-9, "\\ \t\x01\x7f", [[[], {}]], {"a": {"b": [1, "2"]}}]),
    ({"type": "object"}, [{}, {"a": 1, "b": {}}]),
    ({"enum": [1, 2.5, "a", None, [1, {"b": False}], {}]}, [2.5, None, [1, {"b": False}]]),
    ({"enum": ["a", "abc", 7, 70], "minLength": 2, "maximum": 9}, ["abc", 7]),
    ({"type": "integer", "enum": [1, "a", 2.0], "const": 2}, [2]),
    ({"const": None}, [None]),
    ({"enum": ["", "a", "ab", "abc", "b", 1, 12, 2, 1.5]}, ["", "a", "ab", "abc", 1, 12, 2, 1.5]),
    (make_string_schema(minLength=40, maxLength=90), ["the " * 10, "the " * 22 + "ab"]),
    (make_string_schema(minLength=3, maxLength=3), ["a\n世"]),
    (make_string_schema(pattern="a\\d", minLength=4, maxLength=5), ["\na1x", "xxxa0"]),
    (make_string_schema(pattern="^(ab)+$", minLength=3, maxLength=5), ["abab"]),
    (make_string_schema(format="hostname"), ["a-b.example"]),
    ({"type": "integer", "multipleOf": 7, "exclusiveMinimum": 0, "maximum": 1000}, [7, 994]),
    (
        {"type": "array", "prefixItems": [{"const": 1}, {"const": 2}], "minItems": 1},
        [[1], [1, 2, 3]],
    ),
    ({"type": "array", "items": {"type": "null"}, "minItems": 2, "maxItems": 3}, [[None] * 3]),
    ({"type": "array", "items": {"const": 1}, "minItems": 9, "maxItems": 30}, [[1] * 9, [1] * 30]),
    ({"type": "array", "maxItems": 0}, [[]]),
    ({"type": "object", "minProperties": 1, "maxProperties": 2}, [{"a": 1, "b": 2}]),
    ({"properties": {"a": False, "b": {}, "c": {}}, "type": "object"}, [{}, {"c": 1}, {"b": 1}]),
    (
        {"type": "object", "properties": {"a": {"const": 1}, "": {"const": 2}}}
        | {"required": ["z"], "additionalProperties": {"type": "null"}},
        [{"a": 1, "z": None, "aa": None}, {"z": None}],
    ),
    (
        {"$defs": {"a/b c": make_string_schema()}, "$ref": "#/$defs/a~1b%20c", "maxLength": 2},
        ["ab"],
    ),
    (
        {
            "type": "object",
            "properties": {"never": make_closed_object(again={"$ref": "#/properties/never"})},
        },
        [{}],
    ),
]


@pytest.mark.parametrize(("schema", "values"), SCHEMAS)
def test_schema_accepts_valid_values_and_generates_only_valid_ones(schema, values):
    styles = [{}, {"separators": (",", ":")}, {"indent": 4}]
    texts = [json.dumps(value, ensure_ascii=False, **style) for value in values for style in styles]
    specs = [{"schema": schema, "texts": texts, "walks": 200}]
    response, _ = run_grammar_tool([*specs, {"schema": schema, "walks": 3, "audit": True}])
    assert response.get("accepts", response) == [True] * len(texts)
    validator = create_validator(schema)
    for text in get_completed_texts(response):
        validator.validate(json.loads(text))


def test_random_schemas():
    rng = random.Random(2)
    schemas = [random_schema(rng) for _ in range(1500)]
    checked_count = 0
    for schema, response in zip(
        schemas, run_grammar_tool([{"schema": s, "walks": 8} for s in schemas]), strict=True
    ):
        # Use fractions: with floats the validator misjudges multipleOf for large values.
        validator = create_validator(json.loads(json.dumps(schema), parse_float=fractions.Fraction))
        for text in filter(None, response.get("replies", [])):
            assert validator.is_valid(json.loads(text, parse_float=fractions.Fraction)), (
                schema,
                text,
            )
            checked_count += 1
    assert checked_count > 6000


def test_pydantic_validates_generated_output():
    for model in [Person, Record]:
        for text in get_completed_texts(
            run_grammar_tool([{"schema": model.model_json_schema(), "walks": 100}])[0]
        ):
            try:
                model.model_validate_json(text)
            except ValueError as error:
                # Pydantic's Decimal pattern also matches "0e", and timedelta is bounded.
                assert {detail["loc"][0] for detail in error.errors()} <= {"price", "span"}


def test_masks_over_a_real_vocabulary():
    schema = make_closed_object(
        a=make_string_schema(),
        b=make_string_schema(maxLength=5),
        c=make_string_schema(pattern="^[a-zé ]{1,9}$"),
    )
    specs = [{"schema": schema, "walks": 1, "audit": True}, {"schema": schema, "walks": 10}]
    specs[1]["texts"] = ['{"a": "naïve \\u00e9\\ud83d\\ude00 \\/", "b": "世界😀", "c": "café"}']
    _, response = run_grammar_tool(specs, get_public_path("qwen3-tokenizer/tokenizer.json"))
    assert response["accepts"] == [True]
    for text in get_completed_texts(response):
        create_validator(schema).validate(json.loads(text))


def test_malformed_json_is_rejected():
    texts = ["{", "[1,]", '{"a":1,}', "01", "1.", "-", '"\n"', '"\\x"', '"\\ud800"', '"\\u0000"']
    texts += ["{} {}", "nul", "[" + " " * 50 + "]", "{a: 1}", ""]
    assert run_grammar_tool([{"schema": {}, "texts": texts}])[0]["accepts"] == [False] * len(texts)


def test_number_keywords_are_exact():
    rng = random.Random(0)
    points = [
        "0",
        "1",
        "9",
        "10",
        "99",
        "100",
        "123",
        "0.5",
        "0.05",
        "1.25",
        "12.3",
        "120.75",
        "3.5",
    ]
    points += [f"-{point}" for point in points[1:]]
    texts = [
        *points,
        "0.0",
        "1.0",
        "0.50",
        "0.049",
        "0.051",
        "-1.251",
        "-1.249",
        "1000",
        "124",
        "21",
    ]
    keywords = ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"]
    schemas = [
        {"type": rng.choice(["integer", "number"])}
        | {keyword: json.loads(rng.choice(points)) for keyword in rng.sample(keywords, n)}
        | rng.choice([{}, {}, {"multipleOf": rng.choice([3, 10, 0.25, 0.01, 1.5])}])
        for n in [1, 2] * 150
    ]
    replies = run_grammar_tool(
        [{"schema": schema, "texts": texts, "walks": 10} for schema in schemas]
    )
    for schema, response in zip(schemas, replies, strict=True):
        exact = {key: fractions.Fraction(str(schema[key])) for key in schema if key != "type"}
        divisor = exact.pop("multipleOf", None)

        def is_valid(text, schema=schema, exact=exact, divisor=divisor):
            value = fractions.Fraction(text.strip())
            in_range = jsonschema.Draft202012Validator(exact).is_valid(value)
            is_typed = schema["type"] == "number" or "." not in text
            return in_range and is_typed and not (divisor and value % divisor)

        accepts = response.get("accepts", [False] * len(texts))
        for text, accepted in zip(texts, accepts, strict=True):
            # multipleOf limits the number of decimal places to that of the divisor.
            if not (divisor and re.search(r"\.\d*0$", text)):
                assert accepted == is_valid(text), (schema, text)
        assert all(map(is_valid, response.get("replies", []))), schema


def random_pattern(rng, depth=0):
    atoms = ["a", "b", "é", ".", r"\d", r"\S", "[^a]", r"[a-b\n]", '"', r"\\", r"\u00e9", "n"]

    def make_term():
        if depth < 2 and rng.random() < 0.3:
            return f"(?:{random_pattern(rng, 2)}){rng.choice(['', '?', '*', '{2}'])}"
        if depth == 0 and rng.random() < 0.2:
            return f"(?{rng.choice('=!')}{random_pattern(rng, 1)}{rng.choice(['', '$'])})"
        return rng.choice(atoms) + rng.choice(["", "", "?", "*", "+", "{1,2}", "+?"])

    branches = [
        "".join(make_term() for _ in range(rng.randint(1, 3))) for _ in range(rng.randint(1, 2))
    ]
    if depth == 0:
        branches = [rng.choice(["", "^"]) + branch + rng.choice(["", "$"]) for branch in branches]
    return "|".join(branches)


def test_patterns_match_like_python_re():
    rng = random.Random(1)
    strings = ["".join(s) for n in range(4) for s in itertools.product('abé1\n"', repeat=n)]
    texts = [json.dumps(s, ensure_ascii=False) for s in strings]
    patterns = [random_pattern(rng) for _ in range(200)]
    specs = [
        {"schema": make_string_schema(pattern=p, maxLength=3), "texts": texts, "walks": 5}
        for p in patterns
    ]
    for pattern, response in zip(patterns, run_grammar_tool(specs), strict=True):
        expected = [bool(re.search(pattern.replace("$", r"\Z"), s)) for s in strings]
        assert response.get("accepts", [False] * len(texts)) == expected, pattern


def test_unicode_categories():
    texts = ['"Éa世"', '"éa"', '"É1"']
    spec = {"schema": make_string_schema(pattern=r"^\p{Lu}[\p{L}]+$"), "texts": texts}
    assert run_grammar_tool([spec])[0]["accepts"] == [True, False, False]


PARAMETERS = make_closed_object(
    city=make_string_schema(maxLength=20), days=SAFE_INTEGER, exact={"type": "boolean"}
)
PARAMETERS["properties"]["units"] = {"type": "array", "items": {"enum": ["C", "F"]}}
TOOLS = [{"function": {"name": "weather", "parameters": PARAMETERS}}, {"function": {"name": "now"}}]
ARGUMENTS = '{"city": "Oslo", "days": 2, "exact": true}'
CALLS = {
    JSON_FORMAT: f'<tool_call>\n{{"name": "weather", "arguments": {ARGUMENTS}}}\n</tool_call>',
    LLAMA_FORMAT: f'{{"name": "weather", "parameters": {ARGUMENTS}}}',
    XML_FORMAT: '<tool_call>\n<function=weather>\n<parameter=city>\n"Os"\n<lo>\n</parameter>\n'
    "<parameter=days>\n2\n</parameter>\n<parameter=exact>\nTrue\n</parameter>\n"
    '<parameter=units>\n["C"]\n</parameter>\n</function>\n</tool_call>',
}


@pytest.mark.parametrize("form", CALLS)
def test_tool_calls(form):
    call = CALLS[form]
    texts = ["\n\n" + call, f"{call}\n{call}", call.replace("2", "x"), "Hello", "7"]
    spec = {"tools": TOOLS, "tool_format": form, "texts": texts}
    specs = [spec, spec | {"has_one_call": True}, spec | {"tool_name": "now"}]
    specs += [spec | {"schema": {"type": "integer"}}]
    assert [response["accepts"] for response in run_grammar_tool(specs)] == [
        [True, form != LLAMA_FORMAT, False, False, False],
        [True, False, False, False, False],
        [False] * 5,
        [True, form != LLAMA_FORMAT, False, False, True],
    ]


def test_xml_text_cannot_hold_its_own_tags():
    tools = [{"function": {"name": "f", "parameters": make_closed_object(a=make_string_schema())}}]
    call = "<tool_call>\n<function=f>\n<parameter=a>\n%s\n</parameter>\n</function>\n</tool_call>"
    texts = [call % value for value in ["", "</param", "x</parameter>y", "\n</function>"]]
    spec = {"tools": tools, "tool_format": XML_FORMAT, "texts": texts, "walks": 2, "audit": True}
    assert run_grammar_tool([spec])[0]["accepts"] == [True, True, False, False]


def test_xml_masks_with_lengths():
    fields = {
        "a": make_string_schema(maxLength=3),
        "b": make_string_schema(minLength=40, maxLength=90),
        "c": {},
    }
    tools = [{"function": {"name": "f", "parameters": make_closed_object(**fields)}}]
    spec = {"tools": tools, "tool_format": XML_FORMAT, "walks": 2, "audit": True}
    assert len(run_grammar_tool([spec])[0]["replies"]) == 2


def make_nested_any_of(n):
    choice = {"anyOf": [{"minimum": i} for i in range(8)]}
    return {"allOf": [json.loads(json.dumps(choice)) for _ in range(n)]}


REJECTED_SCHEMAS = [
    (
        make_closed_object(tags={"type": "array", "uniqueItems": True}),
        'in "tags": the keyword "uniqueItems"',
    ),
    *(({key: {"type": "null"}}, f'"{key}"') for key in ["if", "not", "contains", "minlength"]),
    ({"dependentRequired": {}}, '"dependentRequired"'),
    ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, '"oneOf"'),
    (
        {"oneOf": [{"properties": {"a": {"const": 1}}}, {"properties": {"a": {"const": 2}}}]},
        "oneOf",
    ),
    ({"minProperties": 2}, '"minProperties"'),
    ({"patternProperties": {"a": {}, "b": {}}}, '"patternProperties"'),
    (make_string_schema(format="regex"), '"format": "regex"'),
    *(
        (make_string_schema(pattern=p), '"pattern"')
        for p in [r"(a)\1", r"\bx", "(?i)a", "(?<=a)b", "(", "[z-a]"]
    ),
    ({"$ref": "other.json#/a"}, '"$ref"'),
    ({"$ref": "#/$defs/missing"}, '"$ref"'),
    ({"$ref": "#"}, '"$ref"'),
    ({"type": "text"}, '"type"'),
    ({"minLength": -1}, '"minLength"'),
    ({"required": [1]}, '"required"'),
    ({"multipleOf": 0}, '"multipleOf"'),
    ({"properties": {"a": 5}}, "a schema must be"),
    ({"type": "integer", "minimum": 1.2, "maximum": 1.8}, "no value"),
    (make_string_schema(pattern="^a{5}$", maxLength=4), "no value"),
    (make_closed_object(again={"$ref": "#"}), "no value"),
    ({"description": "x" * 2**20}, "1 MiB"),
    (make_nested_any_of(12), "too complex"),
    (make_string_schema(pattern="(" * 5000), "nested more than"),
]


def test_schema_errors_name_the_cause():
    replies = run_grammar_tool([{"schema": schema} for schema, _ in REJECTED_SCHEMAS])
    for (schema, cause), response in zip(REJECTED_SCHEMAS, replies, strict=True):
        assert cause in response.get("error", ""), str(schema)[:200]


@pytest.mark.parametrize("uses_real_tokenizer", [False, True])
def test_large_schemas(uses_real_tokenizer):
    wide = {"type": "object", "properties": {f"key{i}": make_string_schema() for i in range(5000)}}
    listed = {"enum": [f"value number {i}" for i in range(10000)]}
    shared_prefix = {
        "anyOf": [{"type": "null"}]
        + [make_closed_object(a={"$ref": "#"}, b={"const": i}) for i in (1, 2)]
    }
    specs = [
        {"schema": wide, "texts": ['{"key7": "a", "key4999": "b"}']},
        {"schema": listed, "texts": ['"value number 9876"']},
        {"schema": shared_prefix, "texts": ['{"a": ' * 60 + "null" + ', "b": 2}' * 60]},
        {"schema": make_string_schema(maxLength=10**6), "texts": [json.dumps("the story " * 3000)]},
    ]
    for form, call in CALLS.items():
        many = [{"function": {"name": f"tool{i}", "parameters": PARAMETERS}} for i in range(1000)]
        specs += [{"tools": many + TOOLS, "tool_format": form, "texts": [call]}]
    replies = (
        run_grammar_tool(specs, get_public_path("qwen3-tokenizer/tokenizer.json"))
        if uses_real_tokenizer
        else run_grammar_tool(specs)
    )
    assert [response.get("accepts", response) for response in replies] == [[True]] * len(specs)


def test_long_response_survives_garbage_collection():
    """Repeat counts give each item new states, so garbage collection runs several times."""
    person = Person.model_json_schema()
    people = {"type": "array", "items": {"$ref": person.pop("$ref")}} | person
    texts = [json.dumps([PERSON] * n, ensure_ascii=False, indent=2) for n in [399, 400, 401]]
    spec = {"schema": people | {"minItems": 400, "maxItems": 400}, "texts": texts}
    assert run_grammar_tool([spec])[0]["accepts"] == [False, True, False]


def test_exceeding_a_limit_fails_only_that_matcher():
    accepts = run_grammar_tool([{"schema": {}, "texts": ["[" * 5000 + "null", "[[1]]"]}])[0][
        "accepts"
    ]
    assert "too" in accepts[0] and accepts[1] is True
