"""A scripted MCP server on stdio, for faults. It notes each start and call in the file argv[1].

It handles one message at a time, so a tool that hangs makes it deaf.
"""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

PNG = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGNgAAAAAgABSK+kcQAAAABJRU5ErkJggg=="
NOTES = Path(sys.argv[1])


def note(**fields):
    with NOTES.open("a") as notes:
        notes.write(json.dumps(fields) + "\n")


def text(words, **fields):
    return {"content": [{"type": "text", "text": words}], **fields}


def wait():
    while not NOTES.with_suffix(".go").exists():
        time.sleep(0.01)
    return text("waited")


def hang():
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    note(pid=subprocess.Popen(["sleep", "120"]).pid)
    time.sleep(120)


def die():
    note(pid=subprocess.Popen(["sleep", "120"]).pid)  # it keeps the output open
    os._exit(3)


def flood_for_ever():
    for _ in range(10_000):
        sys.stdout.write("x" * 2**20)


def chatter(room):
    for stream in (sys.stdout, sys.stderr):
        print(f"switching {room}", file=stream, flush=True)
    print(json.dumps({"jsonrpc": "2.0", "method": "notifications/message", "params": {"x": room}}))
    return text(f"The lamp in {room} is on.")


TOOLS = {
    "lamp_on": lambda room="hall": text(f"The lamp in {room} is on."),
    "lamp_off": lambda room="hall": text(f"The lamp in {room} is off."),
    "unlock": lambda: text("The door is open."),
    "fail": lambda: text("The fuse is out.", isError=True),
    "flood": lambda size: text("x" * size),
    "picture": lambda data=PNG: {
        "content": [{"type": "image", "data": data, "mimeType": "image/png"}]
    },
    "garble": lambda: {"content": "no list"},
    "environment": lambda: text(json.dumps(dict(os.environ))),
    "ignore": lambda: None,
    **{tool.__name__: tool for tool in (wait, hang, die, flood_for_ever, chatter)},
}


def answer(method, params):
    if method == "initialize":
        info = {"serverInfo": {"name": "lamps", "version": "1"}, "capabilities": {"tools": {}}}
        return {"result": {"protocolVersion": "2025-06-18", **info}}
    if method == "tools/list":
        schema = {"type": "object", "properties": {"room": {"type": "string"}}}
        tools = [{"name": n, "description": f"Does {n}.", "inputSchema": schema} for n in TOOLS]
        return {"result": {"tools": tools}}
    if method == "tools/call":
        note(tool=params["name"], arguments=params["arguments"])
        result = TOOLS[params["name"]](**params["arguments"])
        return result and {"result": result}
    return {"error": {"code": -32601, "message": "no such method"}}


if NOTES.with_suffix(".broken").exists():
    sys.exit(f"No bulb for {os.environ.get('LAMP_KEY')}")
note(pid=os.getpid(), started=True)
for message in map(json.loads, sys.stdin):
    if "id" not in message:
        note(notification=message["method"])
    elif reply := answer(message["method"], message.get("params")):
        print(json.dumps({"jsonrpc": "2.0", "id": message["id"], **reply}), flush=True)
