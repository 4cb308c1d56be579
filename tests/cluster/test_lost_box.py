"""A request for a model whose only box has been away for longer than its grace time."""

import pytest

from tests.support.dialects import CHAT, DIALECTS, serve
from tests.support.peers import user
from tests.support.rig import Rig
from tests.support.waiting import until
from tokenroom import ModelUnavailableError
from tokenroom_gateway.keys import KeyStore


@pytest.mark.parametrize("model", ["m", None])
def test_the_bridge_names_the_lost_box_until_it_returns(model):
    rig = Rig()
    rig.box("attic")
    rig.freeze("attic")
    rig.wait(16)
    rig.ask("r", model=model)
    response = rig.response("r")
    assert (response["errorCode"], response["lostBoxes"]) == ("model_unavailable", ["attic"])
    assert "'attic'" in response["error"]
    assert "start a box" not in response["error"]
    rig.box("attic", models=["another"])
    rig.ask("later", model="m")
    assert "lostBoxes" not in rig.response("later")


async def test_the_404_names_the_lost_box_and_asks_for_a_retry(cluster):
    cluster.limit(box_grace_s=0.1)
    http, _ = await serve(cluster)
    await cluster.box("other", models=["secret"])
    await cluster.serving(1, "secret")
    await cluster.boxes[0].kill()

    async def is_forgotten():
        return (await http.post(CHAT.path, json=CHAT.body("hi"))).status == 404

    await until(is_forgotten)
    for dialect in DIALECTS:
        for stream in (False, True):
            response = await http.post(dialect.path, json=dialect.body("hi", stream))
            assert response.status == 404
            assert response.headers["x-should-retry"] == "true"
            assert response.headers["Retry-After"] == "5"
            assert "'b0' had it" in await response.text()
    with pytest.raises(ModelUnavailableError) as raised:
        await cluster.ask.chat(user("hi"), model="m")
    assert (raised.value.lost_boxes, raised.value.available) == (["b0"], ["secret"])

    typo = await http.post(CHAT.path, json=CHAT.body("hi", model="mm"))
    assert (typo.status, "x-should-retry" in typo.headers) == (404, False)
    assert "Loaded: secret" in await typo.text()

    key = KeyStore(cluster.home).add("limited", ["m"], None)
    limited = await http.post(CHAT.path, json=CHAT.body("hi"), headers={"x-api-key": key})
    text = await limited.text()
    assert (limited.headers["x-should-retry"], "b0" in text, "secret" in text) == (
        "true",
        True,
        False,
    )
