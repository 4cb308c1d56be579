"""Reading, rewriting and checking JSON Schemas, without an engine."""

import json
import re
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.schemas import DIGITS, FLAG, HARD, record, ref, string
from tokenroom_boxagent.serving.schemas import patterns, worker
from tokenroom_boxagent.serving.schemas.reader import SchemaError


def rewritten(schema, is_tool=False, narrow=False):
    return worker.rewrite(schema, 20_000, is_tool=is_tool, narrow=narrow)["for_grammar"]


def fault(schema, value):
    return worker.check(schema, json.dumps(value), 20_000, is_tool=False)["fault"]


def doubling(wrap):
    defs = {f"d{n}": wrap(ref(f"d{n + 1}")) for n in range(40)}
    return ref("d0") | {"$defs": defs | {"d40": FLAG}}


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        (r"^\d{3}$", "^[0-9]{3}$"),
        (r"^(?:ab|c)+?\.$", "^(ab|c)+[.]$"),
        (r"^(?=.*\d)[\w-]{8,9999}$", r"^[\x2D0-9A-Z_a-z]{8,}$"),
        ("^a$|^b$", "^(a|b)$"),
        ("^https", r"^https[^\x00-\x1F\x22\x5C]*$"),
        (r"^(a)\1$", None),
        ("^(a*)*$", None),
        ("(?i)^a$", None),
    ],
)
def test_a_pattern_is_rewritten_for_the_grammar_or_left_out(pattern, expected):
    assert patterns.for_grammar(pattern) == expected


PIECES = ["a", r"\d", r"\W", ".", r"[^\s@]", '"', r"\\", "(b|é)", r"\n", r"[\]-a]", r"(\S-)"]
REPEATS = ["", "", "*", "+?", "{2}", "{1,3}"]


@settings(max_examples=40)
@given(
    st.lists(st.tuples(st.sampled_from(PIECES), st.sampled_from(REPEATS)), max_size=4), st.data()
)
def test_what_the_grammar_allows_is_json_that_fits_the_pattern(pieces, data):
    pattern = f"^{''.join(map(''.join, pieces))}$"
    allowed = st.from_regex(
        patterns.for_grammar(pattern), fullmatch=True, alphabet=st.characters(max_codepoint=0xE9)
    )
    text = json.loads(f'"{data.draw(allowed)}"')
    assert re.search(patterns.for_python(pattern), text)


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (DIGITS, "123", "\u0661\u0662\u0663"),
        (DIGITS, "123", "123\n"),
        (string(pattern=r"^\p{Script=Greek}(?<x>\p{Lu})\k<x>$"), "λÉÉ", "lÉÉ"),
        (string(pattern="(?i)^[^a]$"), "b", "A"),
        ({"multipleOf": 0.01}, 19.99, 19.995),
        ({"minimum": 1, "exclusiveMinimum": True}, 2, 1),
        (string(nullable=True), None, 1),
        ({"dependencies": {"a": ["b"]}}, {"a": 1, "b": 1}, {"a": 1}),
        ({"properties": {"a": {"required": True}}}, {"a": 1}, {}),
        ({"if": record(a={"const": 1}), "then": record(b=FLAG)}, {"a": 2}, {"a": 1}),
        (HARD["tree"], {"a": True, "b": [{"a": False}]}, {"a": True, "b": [{"a": 1}]}),
        ({"$id": "urn:a", "items": ref("b"), "$defs": {"b": FLAG}}, [True], [1]),
        ({"items": {"$ref": "b.json"}, "$defs": {"b": {"$id": "b.json", **FLAG}}}, [True], [1]),
    ],
)
def test_an_answer_is_checked_as_the_schema_means_it(schema, good, bad):
    assert fault(schema, good) is None
    assert fault(schema, bad).startswith("at `$")


def test_a_schema_that_the_grammar_takes_goes_as_it_is():
    optional = {"anyOf": [string(maxLength=80), {"type": "null"}], "default": None, "title": "A"}
    schema = record(a=optional, b={"type": "array", "items": {"enum": [1]}})
    assert rewritten(schema | {"$schema": "x", "additionalProperties": False}, True) is None


def test_what_the_grammar_loses_the_model_still_reads():
    schema = record(a=string(maxLength=10_000, description="Text."), b=ref("b"))
    written = rewritten(schema | {"$defs": {"b": DIGITS}}, is_tool=True)
    assert written == record(
        a=string(description='Text. Schema: {"maxLength":10000}'),
        b=string(pattern="^[0-9]{3}$", description=r'Schema: {"pattern":"^\\d{3}$"}'),
    )


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        ({"$ref": "#"}, "in a circle"),
        (ref("a") | {"$defs": {"a": ref("b"), "b": {"allOf": [ref("a")]}}}, "in a circle"),
        ({"anyOf": [{"$ref": "#"}, FLAG]}, "in a circle"),
        (record(next={"$ref": "#"}), "without an end"),
        (doubling(lambda inner: {"anyOf": [inner, inner]}), "limit schema_nodes"),
        (doubling(lambda inner: record(a=inner, b=inner)), "limit schema_nodes"),
        ({"allOf": [{"anyOf": [record(a=FLAG), {f"x{n}": 1}]} for n in range(30)]}, "schema_nodes"),
        ({"enum": list(range(20_001))}, "limit schema_nodes"),
        ({"$ref": "https://127.0.0.1:1/a"}, "boxes fetch no address"),
        (record(a=ref("nowhere")), r"`#/properties/a/\$ref`"),
        (record(a={"type": "text"}), "`#/properties/a/type` is 'text'"),
        (string(pattern="(a"), "`#/pattern` is not a regular expression"),
        (string(maxLength=-1), "`#/maxLength` should be a whole number"),
        ({"required": "a"}, "`#/required` should be a list"),
        ("object", "should be an object"),
        (False, "allows no value"),
        (record(a={"enum": []}), "allows no value"),
    ],
)
def test_a_schema_that_cannot_work_is_refused_with_the_reason(schema, words):
    with pytest.raises(SchemaError, match=words):
        rewritten(schema)


def test_recursion_ends_at_some_depth_only_if_its_alternatives_begin_alike():
    def sums(**start):
        return {
            "anyOf": [
                FLAG,
                *(
                    record(
                        **{k: {"const": op} for k in start}, left={"$ref": "#"}, op={"const": op}
                    )
                    for op in "+-*/"
                ),
            ]
        }

    assert len(rewritten(sums(kind=True))["$defs"]) == 1
    *levels, last = rewritten(sums())["$defs"].values()
    assert (len(levels), last) == (4, {"description": "As above"})


def test_one_sloppy_tool_does_not_take_the_others_with_it():
    written = rewritten(record(a={"$ref": "https://127.0.0.1:1/a"}, b={"type": "int"}), True)
    assert written == record(a={"description": "Any JSON value"}, b={"type": "integer"})
    assert rewritten(record(a={"enum": []}), is_tool=True)["type"] == "object"


def test_a_tool_may_have_the_types_and_patterns_that_ollama_takes():
    schema = record(
        a={"type": "integer, string"},
        b={"type": "List[str]"},
        c=string(pattern="(?<!a|bc)d"),
        d=string(pattern="^(?i)ab$"),
    )
    written = rewritten(schema, is_tool=True)["properties"]
    assert written["a"] == {"type": ["integer", "string"]}
    assert written["b"] == {"description": 'Schema: {"type":"List[str]"}'}
    assert written["c"] == string(description='Schema: {"pattern":"(?<!a|bc)d"}')

    def fits(**changes):
        text = json.dumps({"a": 1, "b": ["x"], "c": "d", "d": "AB"} | changes)
        return worker.check(schema, text, 20_000, is_tool=True)["fault"] is None

    assert (fits(), fits(a=[]), fits(d="AC")) == (True, False, False)


CAPPED = """
import resource
resource.setrlimit(resource.RLIMIT_AS, (300 << 20, 300 << 20))
from tokenroom_boxagent.serving.schemas.worker import main
main()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap")
def test_schemas_that_refer_to_themselves_are_answered_under_a_memory_cap():
    chain = {f"d{n}": record(a=ref(f"d{n + 1}")) for n in range(3000)} | {"d3000": ref("d0")}
    refused = {
        "in a circle": {"allOf": [{"$ref": "#"}, {"$ref": "#"}]},
        "without an end": record(a={"$ref": "#"}, b={"$ref": "#"}),
        "limit schema_nodes": doubling(lambda inner: record(a=inner, b=inner)),
        "nested too deeply": ref("d0") | {"$defs": chain},
    }
    options = {"most_nodes": 20_000, "is_tool": False, "narrow": False}
    job = json.dumps([options | {"schema": s} for s in [*refused.values(), HARD["tree"]]])
    done = subprocess.run([sys.executable, "-c", CAPPED], input=job, capture_output=True, text=True)
    *errors, tree = json.loads(done.stdout)  # the worker dies unheard if it uses up its CPU time
    for words, reply in zip(refused, errors, strict=True):
        assert words in reply["error"]
    assert len(tree["for_grammar"]["$defs"]) == 1


NUMBERS = st.sampled_from([-2.5, 0, 0.1, 1, 7, 1e30])
BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")


@given(
    st.dictionaries(st.sampled_from(BOUNDS), NUMBERS),
    st.sampled_from([{}, {"multipleOf": 0.25}, {"multipleOf": 3}]),
    st.sampled_from(["number", "integer"]),
)
def test_every_number_of_a_narrowed_choice_fits(bounds, step, kind):
    schema = {"type": kind, **bounds, **step}
    try:
        values = (rewritten(schema, narrow=True) or {}).get("enum", [])
    except SchemaError:
        assert all(fault(schema, value) for value in (-3, 0, 0.25, 3, 6, 9))
    else:
        assert fault({"items": schema}, values) is None
