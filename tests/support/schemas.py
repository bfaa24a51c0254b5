"""Seeded random JSON schemas, made of the keywords that gallop enforces."""

NAMES = ["a", "ab", "b", "é\n"]
VALUES = [None, True, 0, 2, -1.5, "", "a", "abab", [], [1, "a"], {}, {"a": 1}]
PATTERNS = ["^[a-c]+$", r"\d", "^(?!a)(ab|b){1,3}$", r'^[^\s"]?\\$']
TYPES = ["null", "boolean", "integer", "number", "string", "array", "object"]


def random_schema(rng, depth=0):
    def make_subschema():
        return random_schema(rng, depth + 1)

    def sample_items(items):
        return rng.sample(items, rng.randint(1, 3))

    def random_count():
        return rng.randrange(4)

    def make_subschemas():
        return [make_subschema() for _ in range(rng.randint(1, 2))]

    def make_discriminated_branches():
        tags = [
            {"properties": {"b": {"const": tag}, "a": make_subschema()}}
            for tag in sample_items(VALUES[:8])
        ]
        return [{"type": "object"} | tag for tag in tags]

    flat = {
        "const": lambda: rng.choice(VALUES),
        "enum": lambda: sample_items(VALUES),
        "pattern": lambda: rng.choice(PATTERNS),
        "format": lambda: rng.choice(["date", "ipv4", "email"]),
        "multipleOf": lambda: rng.choice([2, 5, 0.5]),
        "required": lambda: sample_items(NAMES),
        "minProperties": lambda: rng.randrange(2),
        "propertyNames": lambda: {"maxLength": random_count()},
    }
    flat |= dict.fromkeys(["minLength", "maxLength", "minItems", "maxItems"], random_count)
    flat |= dict.fromkeys(
        ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"], random_count
    )
    nested = {
        "properties": lambda: {name: make_subschema() for name in sample_items(NAMES)},
        "additionalProperties": lambda: rng.choice([False, make_subschema()]),
        "patternProperties": lambda: {rng.choice(PATTERNS): make_subschema()},
        "items": lambda: rng.choice([make_subschema(), {"$ref": "#"}]),
        "oneOf": lambda: rng.choice([make_subschemas, make_discriminated_branches])(),
    }
    nested |= dict.fromkeys(["anyOf", "allOf", "prefixItems"], make_subschemas)
    keywords = rng.sample(list(flat.items()), rng.randrange(3))
    keywords += rng.sample(list(nested.items()), max(rng.randrange(4) - depth, 0))
    schema = {keyword: make() for keyword, make in keywords}
    return schema | rng.choice([{}, {"type": rng.choice(TYPES)}, {"type": sample_items(TYPES)}])
