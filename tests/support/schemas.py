"""Valid JSON Schemas that llama-server refuses or misreads as they are."""


def string(**rules):
    return {"type": "string", **rules}


def record(**properties):
    return {"type": "object", "properties": properties, "required": [*properties]}


def ref(name):
    return {"$ref": f"#/$defs/{name}"}


def form(schema):
    return {"type": "json_schema", "json_schema": {"name": "n", "schema": schema}}


def tool(parameters, name="f", **fields):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **fields}}


DIGITS = string(pattern=r"^\d{3}$")
FLAG = {"type": "boolean"}
CHILDREN = {"type": "array", "items": {"$ref": "#"}, "maxItems": 2}
HARD = {
    "class escape": record(a=DIGITS),
    "long string": {"type": "object", "properties": {"a": FLAG, "b": string(maxLength=10_000)}},
    "unanchored": record(a=string(pattern=r"^\d\d", maxLength=4)),
    "lookahead": record(a=string(pattern=r"^(?!x)(?<first>[a-c])\.\w+?$", maxLength=4)),
    "not ASCII": record(a=string(pattern=r"^é{2}\p{Lu}\s\/$")),
    "escapes": record(a=string(pattern=r'^"\\[\w-.]\n$')),
    "big count": record(a=string(pattern=r"^[ab]{1,5000}$", maxLength=2)),
    "tree": {"type": "object", "properties": {"a": FLAG, "b": CHILDREN}, "required": ["a"]},
    "nested refs": ref("a~1b") | {"$defs": {"a/b": record(a=ref("c")), "c": DIGITS}},
    "anchor": record(a={"$ref": "#it"}) | {"definitions": {"x": {"$anchor": "it", **FLAG}}},
    "allOf": {"allOf": [record(a=FLAG), record(b={"allOf": [string(), {"enum": ["x", 1]}]})]},
    "union beside properties": {
        "type": "object",
        "properties": {"a": FLAG, "b": FLAG},
        "anyOf": [{"required": ["a"]}, {"required": ["b"]}],
    },
    "type list": record(a={"type": ["string", "null"], "pattern": r"^\d$", "format": "email"}),
    "booleans": {"properties": {"a": False, "b": {"enum": []}, "c": FLAG}, "required": ["c"]},
    "draft 4": record(
        a={"type": "integer", "minimum": 4, "exclusiveMinimum": True, "maximum": 5.5},
        b={"type": "array", "items": [FLAG], "additionalItems": False},
    ),
    "tuple": record(a={"type": "array", "prefixItems": [FLAG, {"const": 1}], "items": False}),
    "cut tuple": record(a={"type": "array", "prefixItems": [FLAG, False]}),
    "listed names": {"additionalProperties": FLAG, "propertyNames": {"enum": ["x", "y"]}},
    "set": record(a={"type": "array", "items": {"enum": ["x"]}, "uniqueItems": True}),
    "multiples": record(a={"type": "integer", "minimum": 30, "maximum": 50, "multipleOf": 7}),
    "number bounds": record(a={"type": "number", "exclusiveMinimum": 77.5, "maximum": 77.6}),
    "not": record(a={"enum": ["yes", "no"], "not": {"const": "yes"}}),
    "odd names": record(**{"a]": FLAG}) | {"additionalProperties": True},
    "ref as data": record(a=FLAG | {"default": {"$ref": "https://127.0.0.1:1/a"}}),
}
