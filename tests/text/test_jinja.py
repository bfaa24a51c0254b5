"""Rendered output matches jinja2 in the environment that transformers configures."""

import itertools
import random

import pytest
from chats import render_chat
from harness import DEMO
from jinja_samples import EXPRESSIONS, STATEMENTS

chat_utils = pytest.importorskip("transformers.utils.chat_template_utils")

VARIABLES = {
    "s": "  Héllo, wörld-wide\tstraße 世界 😀\n",
    "quotes": ["it's", 'say "x"', "both ' \"", "\\ \x01\x7f\x85\xa0\u2028\U000e0001 <&>"],
    "numbers": [0, -7, 1.0, 0.1, 1e16, 1e15, 1.5e-5, 0.0001, -0.0, 1 / 3, 2**63 - 1, 2**70, 1e300],
    "xs": [3, 1, 2, 1],
    "d": {"b": 1, "A": [True, None, {}], "c": {"z": [], "y": "é"}, "items": 4},
    "wide": {f"k{i}": i for i in range(100)},
    "people": [
        {"name": "bo", "age": 30, "pet": {"kind": "cat"}},
        {"name": "Al", "age": 25, "pet": {"kind": "dog"}, "admin": True},
        {"name": "al", "age": 30, "pet": {"kind": "cat"}},
    ],
    "nothing": None,
}

KINDS = ["missing", "nothing", "true", "1", "1.5", "s", "xs", "d", "namespace()"]
TESTS = ["defined", "undefined", "none", "string", "mapping", "iterable", "sequence"]
TESTS += ["boolean", "integer", "float", "number", "true", "false"]

ERROR_CASES = {
    "{{ missing.x }}": "line 1: 'missing' is undefined",
    "\n\n{{ 'a' + d.nope }}": "line 3: 'nope' is undefined",
    "{{ raise_exception('No ' ~ 1) }}": "No 1",
    "{{ 'a' + 1 }}": "an integer",
    "{{ 1 // 0 }}": "division by zero",
    "{{ nothing | length }}": "length of none",
    "{% for x in nothing %}{% endfor %}": "cannot loop over none",
    "{{ xs.append(1) }}": "'append' is undefined",
    "{% set d.a = 1 %}": "attribute of a dict",
    "{% set a, b = xs %}": "unpack",
    "{{ s | nonesuch }}": "filter 'nonesuch'",
    "{{ s is nonesuch }}": "test 'nonesuch'",
    "{{ s | trim(x=1) }}": "trim takes only",
    "{% include 'x' %}": "tag 'include'",
    "{% if 1 %}": "expected endif",
    "{% for x in xs %}{% endif %}": "expected endfor",
    "{% endfor %}": "endfor",
    "{% break %}": "outside a loop",
    "{{ 1 + }}": "expected an expression",
    "{{ 'a }}": "not closed",
    "{{ range(100001) }}": "more than 100000",
}


def render_with_gallop(templates, variables=VARIABLES):
    requests = [{"template": template, "variables": variables} for template in templates]
    return render_chat(DEMO / "target", requests)[1:]


def render_with_jinja2(template):
    return chat_utils._compile_jinja_template(template).render(**VARIABLES)


def assert_same_as_jinja2(templates):
    for template, response in zip(templates, render_with_gallop(templates), strict=True):
        assert response.get("text", response) == render_with_jinja2(template), template


def test_expressions():
    assert_same_as_jinja2(
        [f"{{% for v in [{line}] %}}{{{{ v }}}}|{{% endfor %}}" for line in EXPRESSIONS]
    )


def test_type_tests():
    assert_same_as_jinja2(
        [f"{{{{ {kind} is {test} }}}}" for kind, test in itertools.product(KINDS, TESTS)]
    )


def test_statements():
    assert_same_as_jinja2(STATEMENTS)


def test_whitespace_control():
    rng = random.Random(0)

    def make_fragment():
        left, right = rng.choices(["", "-", "+"], k=2)
        tags = [
            f"{{%{left} set a = 1 {right}%}}",
            f"{{#{left} note {right}#}}",
            f"{{{{{left} 1 {right.strip('+')}}}}}",
        ]
        return rng.choice([*tags, " ", "\t", "\n", "\n", "\r\n", "\xa0", "x"])

    assert_same_as_jinja2(["".join(make_fragment() for _ in range(8)) for _ in range(500)])


def test_templates_that_jinja2_rejects_fail_with_the_cause():
    for (template, cause), response in zip(
        ERROR_CASES.items(), render_with_gallop(ERROR_CASES), strict=True
    ):
        with pytest.raises(Exception):  # noqa: B017
            render_with_jinja2(template)
        assert cause in response["error"], template


def test_limits():
    loop = "{% for i in range(99999) %}"
    cases = {
        "{% set r = range(99999) %}" + "{% for i in r %}" * 2 + "{% endfor %}" * 2: "more steps",
        "{{ 'abcdefgh' * 99999999999 }}": "more memory",
        "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}": "nested more than",
        "{{ " + "(" * 9999 + " }}": "nested more than",
        "{{ " + "-" * 9999 + "1 }}": "nested more than",
        "{{ 1" + " | abs" * 9999 + " }}": "nested more than",
        "{% if 1 %}" * 9999: "nested more than",
        "{% set n = namespace() %}" + loop + "{% set n.a = [n.a] %}{% endfor %}{{ n.a }}": "nested",
        "{% set f = '{0}' * 99999 %}" + loop + "{{ f.format('') }}{% endfor %}": "more steps",
        "{% set f = ['a'] * 99999 %}" + loop + "{{ ''.endswith(f) }}{% endfor %}": "more steps",
        "{{ 2 ** 64 }}": "overflows 64 bits",
        "x" * (2**20 + 1): "over 1 MiB",
    }
    for (template, cause), response in zip(cases.items(), render_with_gallop(cases), strict=True):
        assert cause in response["error"], template[:100]


def test_repeated_concatenation_stays_within_the_limits():
    template = (
        "{% set ns = namespace(t='') %}{% for k in d %}{% set ns.t = ns.t + d[k] %}{% endfor %}"
        "{{ ns.t | length }}"
    )
    assert (
        render_with_gallop([template], {"d": {str(i): "x" * 20 for i in range(50000)}})[0]["text"]
        == "1000000"
    )


@pytest.mark.parametrize(
    "expression",
    """v|v ~ ''|v * 1|v[::-1][::-1]|v.split('|')[0]|v.rsplit('x')[0]|v.partition('Q')|v.upper()
    |v.replace('x', 'y')|'x'.replace('x', v)|'%s' % v|'{}'.format(v)|v.format()|v % ()|[v]|{v: 1}
    |v.splitlines()|strftime_now(v)|d.keys()""".replace("'|'", "'/'").split("|")
    + [f"v | {f}" for f in ["trim", "tojson", "e", "list | join", "indent", "title", "sort"]]
    + ["d | tojson(indent=2)", "d | dictsort", "[1, 2] | join(v)", "[1] | tojson(indent=v)"],
)
def test_taint_flag_propagates(expression):
    response = render_with_gallop(["Q{{ " + expression + " }}Q"], {"v": "ZZ", "d": {"ZZ": "ZZ"}})[0]
    assert "Z" in response["text"]
    assert response["from_input"] == [int(letter in "Zz") for letter in response["text"]]
