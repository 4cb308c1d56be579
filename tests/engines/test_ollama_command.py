"""Ollama's own command line, against a gateway."""

import asyncio
import os
import shutil
import time


async def test_ollama_list_shows_the_size_and_date_of_the_models_file(
    cluster, real, ollama_program, tmp_path
):
    (folder := tmp_path / "models").mkdir()
    model = shutil.copy(real.model, folder / "own.gguf")
    os.utime(model, (time.time(), time.time() - 3.5 * 24 * 3600))
    await cluster.start(boxes=0)
    await cluster.own_box(model_dir=folder, llama_server=real.llama_server, threads=1)
    await cluster.order("load", model="own", source=model.name)
    await cluster.serving(1, "own")
    await cluster.gateway()
    environment = os.environ | {"OLLAMA_HOST": cluster.gateway_url, "HOME": str(tmp_path)}
    listing = await asyncio.create_subprocess_exec(
        ollama_program, "list", env=environment, stdout=asyncio.subprocess.PIPE
    )
    name, _, *rest = (await listing.communicate())[0].decode().splitlines()[1].split()
    assert (name, " ".join(rest)) == ("own", f"{model.stat().st_size // 10**6} MB 3 days ago")
