"""Fit, tuning and failures on the real llama-server and llama-fit-params."""

import pytest

from tests.support.gguf import write_llama
from tests.support.hub import ScriptedHub
from tokenroom import BadRequestError, ModelError

TEXT = "The river runs past the old mill, under the stone bridge, and on to the sea."


@pytest.fixture
async def box(cluster, real, tmp_path):
    """Its model folder has the starter as m.gguf."""
    cluster.limit(box_silence_s=10, bridge_silence_s=10)
    await cluster.start(boxes=0)
    (models := tmp_path / "models").mkdir()
    (models / "m.gguf").write_bytes(real.model.read_bytes())
    return await cluster.own_box(model_dir=models, llama_server=real.llama_server, threads=1)


@pytest.mark.slow
async def test_a_remote_header_gives_the_same_estimate_as_the_file(cluster, box, real, monkeypatch):
    hub = await cluster.engine(ScriptedHub, files={"m-Q8_0.gguf": real.model.read_bytes()})
    hub.stand_in(monkeypatch)
    remote, local, halved = [
        (await cluster.fit(source=source, options=options))["cpu"]
        for source, options in [
            ("hf:org/repo", {}),
            ("m.gguf", {}),
            ("m.gguf", {"cache_type": "q8_0"}),
        ]
    ]
    assert (remote.fits, remote.ctx, remote.needed_bytes) == (True, 8192, local.needed_bytes)
    assert local.needed_bytes > (136 + 180) << 20  # its weights, and its context at 8192
    assert halved.needed_bytes < local.needed_bytes - (60 << 20)
    assert hub.sent < real.model.stat().st_size / 20


@pytest.mark.parametrize("can_estimate", [True, False])
async def test_a_load_that_fails_shows_its_first_cause(
    cluster, box, tmp_path, monkeypatch, can_estimate
):
    if not can_estimate:  # then it is the server's own log that tells
        monkeypatch.setattr("tokenroom_boxagent.builds.build.Build.fit_program", tmp_path / "none")
    refused = BadRequestError if can_estimate else ModelError
    options = {"cache_type": "q8_0", "flash_attention": False}
    with pytest.raises(refused, match=r"V cache .*requires flash_attn"):
        await cluster.order("load", model="m", source="m.gguf", options=options)
    novel = write_llama(tmp_path / "models" / "novel.gguf")
    novel.write_bytes(novel.read_bytes().replace(b"llama", b"novel"))
    with pytest.raises(refused, match="run `tokenroom engine update`"):
        await cluster.order("load", model="m", source="novel.gguf")


@pytest.mark.slow
@pytest.mark.parametrize("drafting", [{}, {"draft": "m.gguf"}], ids=["n-grams", "and a draft"])
async def test_a_tuned_engine_speculates_and_its_log_holds_no_prompt(cluster, box, drafting):
    options = {"batch_size": 256, "ubatch_size": 128, "flash_attention": True}
    options |= {"draft_tokens": 4} if drafting else {}
    await cluster.order("load", model="m", source="m.gguf", ctx=512, options=options, **drafting)
    await cluster.serving(1)
    turns = [("user", f"Repeat this: {TEXT}"), ("assistant", TEXT[:30])]
    messages = [{"role": role, "content": content} for role, content in turns]
    answer = await cluster.ask.chat(messages, temperature=0, max_tokens=16)
    assert "stone bridge" in answer.content
    room, remote = await cluster.operator()
    log = "\n".join((await room.logs(remote, None))[0].lines)
    assert "draft acceptance" in log
    assert "river" not in log
