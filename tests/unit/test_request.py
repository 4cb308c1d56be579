import pytest
from hypothesis import given
from hypothesis import strategies as st

import tokenroom
from tests.support.peers import user
from tokenroom_protocol.errors import BadRequestError, TokenroomError
from tokenroom_protocol.work.chat import ChatRequest


def read(**fields):
    return ChatRequest.from_payload({"messages": user("hi"), **fields})


@pytest.mark.parametrize(
    ("fields", "plain"),
    [
        ({"stop": "END"}, {"stop": ["END"]}),
        ({"stop": None, "tools": None, "model": "", "stream": None}, {}),
        ({"max_tokens": 30.0, "temperature": 1}, {"max_tokens": 30, "temperature": 1.0}),
        ({"unknown": 1, "grammar": "", "logprobs": False, "logit_bias": []}, {}),
        ({"messages": user([{"type": "text", "text": "hi"}])}, {}),
        ({"messages": user(None)}, {"messages": user("")}),
        ({"messages": [{"role": "user"}]}, {"messages": user("")}),
        (
            {"messages": [{"role": "developer", "content": "x"}]},
            {"messages": [{"role": "system", "content": "x"}]},
        ),
    ],
)
def test_every_allowed_form_equals_the_plain_one(fields, plain):
    assert read(**fields) == read(**plain)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"messages": []}, "messages"),
        ({"messages": None}, "messages"),
        ({"messages": "hi"}, "messages"),
        ({"messages": ["hi"]}, "messages[0]"),
        ({"messages": [{"role": "king", "content": "hi"}]}, "messages[0].role"),
        ({"messages": user(5)}, "messages[0].content"),
        ({"model": 5}, "model"),
        ({"max_tokens": "10"}, "max_tokens"),
        ({"max_tokens": True}, "max_tokens"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_tokens": 1.5}, "max_tokens"),
        ({"max_tokens": 1e30}, "max_tokens"),
        ({"temperature": "hot"}, "temperature"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": float("nan")}, "temperature"),
        ({"stop": [1]}, "stop[0]"),
        ({"stream": "yes"}, "stream"),
        ({"tools": [{"type": "function"}]}, "tools[0].function"),
        ({"tool_choice": "maybe"}, "tool_choice"),
        ({"response_format": {"type": "yaml"}}, "response_format.type"),
    ],
)
def test_a_bad_field_is_named(fields, param):
    with pytest.raises(BadRequestError) as caught:
        read(**fields)
    assert caught.value.param == param
    assert f"`{param}`" in caught.value.message


@pytest.mark.parametrize("url", ["http://127.0.0.1:1/a.png", "file:///a.png", "data:text/html,x"])
def test_no_request_can_make_a_box_fetch_an_address(url):
    with pytest.raises(BadRequestError, match="data:image/"):
        read(messages=user([{"type": "image_url", "image_url": {"url": url}}]))


def test_a_part_that_cannot_be_served_is_named():
    with pytest.raises(BadRequestError, match="input_audio"):
        read(messages=user([{"type": "input_audio", "input_audio": {}}]))


json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["", "user", "text"]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["role", "content", "type", "function", "name"]), inner)
    ),
    max_leaves=8,
)


@given(st.sampled_from(sorted(ChatRequest.model_fields)), json_values)
def test_any_value_in_any_field_is_refused_or_survives_the_wire(field, value):
    try:
        request = read(**{field: value})
    except BadRequestError as error:
        assert error.param.startswith(field)
    else:
        assert ChatRequest.from_payload(request.to_payload()) == request


@pytest.mark.parametrize(
    ("code", "name"),
    [
        ("model_unavailable", "ModelUnavailableError"),
        ("bad_request", "BadRequestError"),
        ("timeout", "RequestTimeoutError"),
        ("box_offline", "BoxOfflineError"),
        ("context_exceeded", "ContextExceededError"),
        ("model_error", "ModelError"),
        ("overloaded", "OverloadedError"),
        ("cancelled", "RequestCancelledError"),
        ("forbidden", "ForbiddenError"),
        ("model_not_loaded", "ModelNotLoadedError"),
        ("no_model_loaded", "NoModelLoadedError"),
        ("from_the_future", "TokenroomError"),
    ],
)
def test_each_error_code_has_its_exported_class(code, name):
    payload = {"ok": False, "error": "why", "errorCode": code, "extra": 1}
    error = TokenroomError.from_payload(payload)
    assert type(error) is getattr(tokenroom, name)
    assert error.to_payload() == payload


def test_the_client_offers_every_request_option():
    fields = set(ChatRequest.model_fields) - {"messages", "stream", "requester", "trace_id"}
    assert tokenroom.ChatOptions.__optional_keys__ == fields
