"""The search for the largest context that fits."""

from hypothesis import given
from hypothesis import strategies as st

from tokenroom_boxagent.managed.fit import CTX_STEP, Budget, Estimate, FreeMemory, choose_ctx

MIB = 1 << 20


def qwen3_8b(ctx):
    """Its Q4_K_M weights, 144 KiB for each token, and compute buffers."""
    return Estimate(gpu_bytes=4455 * MIB + ctx * 144 * 1024 + 305 * MIB)


def test_the_advised_context_leaves_the_engine_its_margin():
    budget = Budget(FreeMemory(7782 * MIB, 1024 * MIB))
    refused = choose_ctx(qwen3_8b, budget, 19200, 40960)
    assert not refused.fits
    assert "pass --ctx 14080" in refused.shortfall
    assert choose_ctx(qwen3_8b, budget, 14080, 40960).fits
    assert not choose_ctx(qwen3_8b, budget, 14080 + CTX_STEP, 40960).fits
    assert choose_ctx(qwen3_8b, budget, None, 40960).ctx == 14080


def test_weights_that_do_not_fit_get_no_advice_on_the_context():
    fit = choose_ctx(qwen3_8b, Budget(FreeMemory(4000 * MIB, 1024 * MIB)), None, 40960)
    assert (fit.fits, fit.ctx, round(fit.spilled_share, 2)) == (False, 4096, 0.44)
    assert "No context would fit" in fit.shortfall


def test_in_ram_a_model_takes_half_of_the_context_that_would_fit():
    fit = choose_ctx(
        lambda ctx: Estimate(0, ctx * MIB), Budget(ram=FreeMemory(20480 * MIB, 0)), None, 10**6
    )
    assert (fit.ctx, fit.largest_ctx) == (10240, 20480)


@given(st.integers(0, 30_000), st.integers(1, 500), st.integers(0, 2000), st.integers(1, 300_000))
def test_the_largest_context_always_fits(free_mib, per_token_kib, window_kib, trained):
    def measure(ctx):
        return Estimate(1000 * MIB + (ctx * per_token_kib + min(ctx, 4096) * window_kib) * 1024)

    budget = Budget(FreeMemory(free_mib * MIB, 0))
    largest = choose_ctx(measure, budget, None, trained).largest_ctx
    assert largest <= trained
    assert largest == 0 or budget.excess(measure(largest)) <= 0
    close = int(largest * 1.1) + CTX_STEP
    assert close > trained or budget.excess(measure(close)) > 0
