"""What llama.cpp's programs write: the first cause of a failure, and a log without prompts."""

import pytest

from tests.support.llama_server import CUDA_CRASH
from tokenroom_boxagent.builds.failures import FailureCause, explain
from tokenroom_boxagent.managed.engine_log import EngineLog

NO_FLASH_ATTENTION = """\
0.00.040.601 I common_init_result: (for bugs during this step try to reproduce them with -fit off)
0.00.127.553 E llama_init_from_model: V cache quantization requires flash_attn
0.00.137.002 E common_fit_params: encountered an error while trying to fit params to free device \
memory: failed to create llama_context from model
0.00.221.179 E common_init_result: failed to allocate a context
"""
TOO_NEW = "0.00.037.512 E llama_model_load: error loading model: unknown model architecture: 'x'"
OUT_OF_MEMORY = "ggml_backend_cuda_buffer_type_alloc_buffer: cudaMalloc failed: out of memory"
NO_CUDA_DEVICE = "0.00.010.000 E ggml_cuda_init: failed to initialize CUDA: no device is detected"
NO_LIBRARY = "llama-server: error while loading shared libraries: libgomp.so.1: cannot open"


@pytest.mark.parametrize(
    ("log", "words", "cause"),
    [
        (
            NO_FLASH_ATTENTION,
            "said: llama_init_from_model: V cache quantization",
            FailureCause.MODEL,
        ),
        (f"{NO_CUDA_DEVICE}\n{TOO_NEW}", "run `tokenroom engine update`", FailureCause.MODEL),
        (f"error: no session bus\n{OUT_OF_MEMORY}", "smaller --ctx", FailureCause.MEMORY),
        (
            CUDA_CRASH + "#0 in wait4 ()\n" * 500,
            "device kernel image is invalid",
            FailureCause.BUILD,
        ),
        (NO_LIBRARY, "libgomp.so.1", FailureCause.BUILD),
        ("0.00.001.000 E srv start: couldn't bind HTTP server socket", "bind", FailureCause.PORT),
        ("", "exited with code -4 and no message", FailureCause.BUILD),
    ],
)
def test_a_failure_is_explained_by_its_first_cause(log, words, cause):
    failure = explain(log.splitlines(), -4)
    assert (words in failure.message, failure.cause) == (True, cause)


HARMLESS = """\
0.03.003.212 I slot launch_slot_: id  0 | task 0 | processing task, is_child = 0
0.03.444.300 I slot print_timing: id  0 | task 0 |        eval time =      39.48 ms /     3 tokens \
(   19.74 ms per token,    50.66 tokens per second)
prompt eval time =     422.98 ms /    32 tokens (   13.22 ms per token,    75.65 tokens per second)
0.03.444.499 I slot      release: id  0 | task 0 | stop processing: n_tokens = 34, truncated = 0
0.03.912.002 E CUDA error: an illegal memory access was encountered"""
TELLING = """\
parse: error parsing grammar: Undefined rule identifier 'SECRET'
root ::= SECRET
0.03.476.122 W srv    operator(): got exception: {"error":{"message":"last read: 'SECRET'"}}
0.03.500.000 D srv  log_server_r: request: {"messages":[{"content":"SECRET"}]}
0.03.500.001 D slot process_toke: id  0 | task 0 | n_decoded = 1, next token: 31337 'SECRET'
0.03.444.499 I slot      release: id  0 | task 0 | stop processing: SECRET"""


def test_once_an_engine_serves_only_lines_that_cannot_hold_a_request_are_kept():
    log = EngineLog()
    log.engine_starts("m", "b1 for cpu")
    log.add("load_model: loading \x1b[31mmodel")
    log.engine_serves()
    for line in [*TELLING.splitlines(), *HARMLESS.splitlines()]:
        log.add(line)
    assert list(log.lines) == [
        "[tokenroom starts m on b1 for cpu]",
        "load_model: loading \\x1b[31mmodel",
        "0.03.476.122 W srv    operator(): [left out, as it may hold a request's text]",
        *HARMLESS.splitlines(),
    ]


@pytest.mark.slow
def test_the_log_keeps_only_its_latest_lines():
    log = EngineLog()
    for number in range(5000):
        log.add(f"{number} " + "x" * 900)
    assert (len(log.lines), len(log.lines[-1]), log.lines[-1][:4]) == (300, 300, "4999")
