"""Starts a home and a remote hub, with a shaped line between them. It runs in the home's namespace.

tokenroom:  client - gateway = relay - bridge - relay = box - engine
nginx:      client = nginx = engine
plain HTTP: client = a second engine at the hub

Each `=` crosses the line. Only plain HTTP does so without TLS.
"""

import asyncio
import contextlib
import json
import re
import ssl
import subprocess
import sys
import time
from collections import Counter

import trustme

from benchmarks.lines.client import Client, NoAnswerError
from benchmarks.lines.shaper import HOME_DEVICE, HUB_DEVICE, LINES
from benchmarks.process_cluster import TOKENROOM, ChildProcess, system_program
from tests.support.waiting import until

OURS, NGINX, PLAIN = "tokenroom", "nginx", "plain HTTP"
BOXES = 2

_HUB, _HOME = "10.77.0.1", "10.77.0.2"
# The namespaces are new, so every port is free. The shaper counts bytes by these ports.
_RELAY, _NGINX, _ENGINE_TLS, _HUB_ENGINE, _GATEWAY, _FIRST_ENGINE = 8444, 443, 8443, 80, 8099, 8080
_PORTS = {OURS: (_RELAY,), NGINX: (_NGINX, _ENGINE_TLS), PLAIN: (_HUB_ENGINE,)}
_EVENTS = {
    "boxes lost": r"box_offline",
    "answers moved": r"\] failover",  # where nothing fails, only a wrong suspicion moves one
    "reconnects": r"relay_connected",
}
_QUIET_BYTES_PER_S = 10_000

# nginx at its best: it keeps its connections, and passes on requests and tokens as they arrive.
_NGINX_CONF = f"""
daemon off; master_process off; pid nginx.pid; error_log stderr;
events {{}}
http {{
  access_log off; client_body_temp_path t; proxy_temp_path t; fastcgi_temp_path t;
  uwsgi_temp_path t; scgi_temp_path t; client_max_body_size 32m; client_body_buffer_size 1m;
  keepalive_timeout 1h;
  upstream engine {{ server {_HOME}:{_ENGINE_TLS}; keepalive 8; keepalive_timeout 1h; }}
  server {{
    listen {_HUB}:{_NGINX} ssl; ssl_certificate tls.pem; ssl_certificate_key tls.pem;
    ssl_protocols TLSv1.3;
    location / {{
      proxy_pass https://engine; proxy_ssl_protocols TLSv1.3; proxy_http_version 1.1;
      proxy_set_header Connection ""; proxy_buffering off; proxy_request_buffering off;
    }}
  }}
}}
"""


class Site:
    def __init__(self, folder, line_name, hub_namespace):
        self.line = LINES[line_name]
        self._folder, self._line_name, self._hub_namespace = folder, line_name, hub_namespace
        self._at_hub = [system_program("ip"), "netns", "exec", hub_namespace]

    @contextlib.asynccontextmanager
    async def running(self):
        async with contextlib.AsyncExitStack() as stack:
            shaper = [sys.executable, "-m", f"{__package__}.shaper", self._line_name]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            self._shaper = stack.enter_context(subprocess.Popen(shaper, **pipes))  # noqa: ASYNC220
            self._connect()
            tls = self._write_files()
            self._children = self._child_processes()
            for child in self._children:
                stack.callback(child.stop)
                child.start()
            self.clients = {
                OURS: Client(f"http://127.0.0.1:{_GATEWAY}"),
                NGINX: Client(f"https://{_HUB}:{_NGINX}", tls),
                PLAIN: Client(f"http://{_HUB}:{_HUB_ENGINE}"),
            }
            for client in self.clients.values():
                stack.push_async_callback(client.close)
            for child in self._children:
                await child.ready(300)
            await self.prepare(OURS)
            yield self

    def sent(self, subject):
        """Return the IP bytes that the subject has sent `up` and `down`, dropped ones included."""
        counts, ports = self._ask_shaper(), _PORTS[subject]
        return Counter({way: sum(counts[way].get(str(p), 0) for p in ports) for way in counts})

    def events(self):
        """Count what tokenroom's logs have told so far."""
        logs = "".join(child.output for child in self._children)
        return Counter({name: len(re.findall(event, logs)) for name, event in _EVENTS.items()})

    def stall_in(self, seconds):
        self._ask_shaper(seconds)

    async def prepare(self, subject):
        """Wait until the last turn has left no trace, and the subject has two open connections."""
        await until(self._is_quiet, 300)
        await until(lambda: self._answers(subject), 300)

    async def _is_quiet(self):
        self.stall_in(self.line.stall_every_s - self.line.stall_s)
        before, since = sum(self.sent(subject).total() for subject in _PORTS), time.monotonic()
        await asyncio.sleep(3 * self.line.round_trip_s + 0.05)
        sent = sum(self.sent(subject).total() for subject in _PORTS) - before
        return sent < 3000 + _QUIET_BYTES_PER_S * (time.monotonic() - since)

    async def _answers(self, subject):
        if await self.clients[OURS].cards() < BOXES:
            await asyncio.sleep(0.2)
            return False
        greeting = [{"role": "user", "content": "Hello"}]
        with contextlib.suppress(NoAnswerError):
            return await asyncio.gather(*(self.clients[subject].ask(greeting, 2) for _ in range(2)))

    def _ask_shaper(self, order=""):
        print(order, file=self._shaper.stdin, flush=True)
        return json.loads(self._shaper.stdout.readline())

    def _connect(self):
        self._ask_shaper()  # it answers once it has made the devices
        ip = system_program("ip")
        subprocess.run([ip, "link", "set", HUB_DEVICE, "netns", self._hub_namespace], check=True)
        ends = [([], HOME_DEVICE, _HOME, _HUB), (self._at_hub, HUB_DEVICE, _HUB, _HOME)]
        for inside, device, address, other in ends:
            orders = [
                "link set lo up",
                f"addr add {address} dev {device}",
                f"link set {device} txqueuelen 10000 up",  # only the shaper drops packets
                f"route add {other} dev {device} congctl cubic",
            ]
            script = "\n".join(orders)
            subprocess.run([*inside, ip, "-batch", "-"], input=script, text=True, check=True)

    def _write_files(self):
        """Write the certificates and nginx's settings, and return a client's TLS context."""
        authority = trustme.CA()
        authority.cert_pem.write_to_path(self._folder / "ca.pem")
        pem = authority.issue_cert(_HUB, _HOME).private_key_and_cert_chain_pem
        pem.write_to_path(self._folder / "tls.pem")
        (self._folder / "nginx.conf").write_text(_NGINX_CONF)
        return ssl.create_default_context(cafile=self._folder / "ca.pem")

    def _child_processes(self):
        folder, pem = self._folder, self._folder / "tls.pem"
        room = {"RVS_URL": f"wss://{_HUB}:{_RELAY}", "RVS_CA_FILE": str(folder / "ca.pem")}
        room["TOKENROOM_LIMIT_FAILURE_LOGS_PER_MINUTE"] = "10000"  # so that all can be counted
        engine = [sys.executable, "-m", f"{__package__}.engine"]
        engines = [f"127.0.0.1:{_FIRST_ENGINE + n}" for n in range(BOXES)]
        relay = ["relay", "--host", _HUB, "--port", _RELAY, "--tls-cert", pem, "--tls-key", pem]
        nginx = [system_program("nginx"), "-p", folder, "-c", "nginx.conf"]
        programs = {
            "engine": ([*engine, *engines, f"{_HOME}:{_ENGINE_TLS}:{pem}"], "Running"),
            "hub-engine": ([*self._at_hub, *engine, f"{_HUB}:{_HUB_ENGINE}"], "Running"),
            "nginx": ([*self._at_hub, *nginx], ""),
            "relay": ([*self._at_hub, *TOKENROOM, *relay], ""),
            "bridge": ([*self._at_hub, *TOKENROOM, "bridge"], "relay_connected"),
            "gateway": ([*TOKENROOM, "gateway", "--port", _GATEWAY], "relay_connected"),
        }
        for n, address in enumerate(engines):
            flags = ["--node", f"box{n}", "--port", 0, "--engine", f"http://{address}"]
            programs[f"box{n}"] = ([*TOKENROOM, "box", *flags], "card_ready")
        return [ChildProcess(folder, name, *program, **room) for name, program in programs.items()]
