"""Turns a pin's tuning options into llama-server's flags, and holds the defaults.

docs/performance.md has the measurements behind the defaults.
"""

from collections.abc import Mapping

from tokenroom_protocol.options import Tuning

_ENGINE_BATCH_SIZE = 2048
# After 6 tokens that the conversation already had, it proposes the 8 that followed there. The
# engine's own 12 and 48 match too seldom, and waste too much when the text goes another way.
_NGRAM_SIZES = {"--spec-ngram-simple-size-n": 6, "--spec-ngram-simple-size-m": 8}


def memory_flags(tuning: Tuning) -> list[str]:
    flash_attention = {True: "on", False: "off", None: None}[tuning.flash_attention]
    # The engine would quietly cut a physical batch down to the logical one.
    batch_size = tuning.batch_size
    if batch_size is None and (tuning.ubatch_size or 0) > _ENGINE_BATCH_SIZE:
        batch_size = tuning.ubatch_size
    flags = _flags(
        {
            "--batch-size": batch_size,
            "--ubatch-size": tuning.ubatch_size,
            "--flash-attn": flash_attention,
            "--cache-type-k": tuning.cache_type,
            "--cache-type-v": tuning.cache_type,
        }
    )
    if tuning.experts_in_ram == "all":
        return [*flags, "--cpu-moe"]
    return flags + _flags({"--n-cpu-moe": tuning.experts_in_ram})


def speed_flags(tuning: Tuning, *, speculates: bool) -> list[str]:
    flags = _flags({"--threads": tuning.threads, "--spec-draft-n-max": tuning.draft_tokens})
    return flags + _flags(_NGRAM_SIZES if speculates else {})


def default_variables(*, fits_ram: bool, has_draft: bool, speculates: bool) -> dict[str, str]:
    variables = {}
    if kinds := ["ngram-simple"] * speculates + ["draft-simple"] * has_draft:
        variables["LLAMA_ARG_SPEC_TYPE"] = ",".join(kinds)
    if fits_ram:  # the CPU reads weights faster from its own memory than from a mapped file
        variables["LLAMA_ARG_LOAD_MODE"] = "none"
    return variables


def _flags(values: Mapping[str, str | int | None]) -> list[str]:
    return [word for flag, value in values.items() if value for word in (flag, str(value))]
