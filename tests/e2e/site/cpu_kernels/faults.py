"""Faults to put into a running server. Write their names to FAULT_FILE, and flush the server's cache."""

import contextlib
import functools
from pathlib import Path
from unittest import mock

import torch
from sglang.srt.layers.radix_attention import RadixAttention

from cpu_kernels import attention, drafts, gemm

FAULT_FILE = Path("/tmp/faults")
_CHUNK = 256  # the recipe's prefill chunk
_in_effect = contextlib.ExitStack()


def _accepting(also):
    """`also` says, for each request and draft, whether it is accepted though it is wrong."""

    def count_accepted(candidates, target_predict):
        is_right = candidates[:, 1:] == target_predict[:, :-1]
        return (is_right | also(is_right)).cumprod(dim=1).sum(dim=1)

    return mock.patch.object(drafts, "count_accepted", count_accepted)


def wrong_drafts(one_in):
    return _accepting(lambda is_right: torch.rand(is_right.shape) < 1 / int(one_in))


def unverified_from(draft):
    return _accepting(lambda is_right: torch.arange(1, is_right.shape[1] + 1) >= int(draft))


def nothing_accepted():
    return mock.patch.object(drafts, "count_accepted", lambda candidates, _: torch.zeros(len(candidates)))


def positions_off_from(draft):
    return mock.patch.object(drafts, "depths", lambda width: torch.arange(width) + (torch.arange(width) >= int(draft)))


def _sampling_with(**settings):
    from sglang.srt.speculative import target_sampling

    sample = target_sampling.sample_target_tokens

    def sample_wrongly(logits, sampling_info, verify_input):
        ignored = {name: torch.full_like(getattr(sampling_info, name), value) for name, value in settings.items()}
        with mock.patch.multiple(sampling_info, **ignored):
            return sample(logits, sampling_info, verify_input)

    return mock.patch.object(target_sampling, "sample_target_tokens", sample_wrongly)


def temperature_ignored():
    return _sampling_with(temperatures=1)


def top_p_ignored():
    return _sampling_with(top_ps=1)


def _when_verifying(spoil):
    """`spoil` changes the values that a verify step is about to cache, which are [requests, tokens, width]."""
    forward = RadixAttention.forward

    def spoilt(layer, q, k, v, batch, *args, **kwargs):
        if batch.forward_mode.is_target_verify():
            values = v.reshape(batch.batch_size, len(v) // batch.batch_size, -1).clone()
            spoil(values, layer.layer_id, batch)
            v = values.view(v.shape)
        return forward(layer, q, k, v, batch, *args, **kwargs)

    return mock.patch.object(RadixAttention, "forward", spoilt)


def stale_after_a_rejection():
    """The first rejected draft's values stay in its slot, in place of those of the token that replaced it."""
    earlier = {}

    def spoil(values, layer, batch):
        for row, key in enumerate(zip(batch.req_pool_indices.tolist(), batch.seq_lens.tolist(), strict=True)):
            request, length = key
            last_length, last_values = earlier.get((request, layer), (length, None))
            earlier[request, layer] = (length, values[row].clone())
            if 0 < length - last_length < values.shape[1]:
                values[row, 0] = last_values[length - last_length]

    return _when_verifying(spoil)


def neighbours_cache_in_a_batch():
    """In one layer of three, each request of a batch caches its neighbour's values."""

    def spoil(values, layer, batch):
        if layer % 3 == 2:
            values[:] = values.roll(1, dims=0)

    return _when_verifying(spoil)


def lost_values_past_a_chunk():
    """In one layer of three, a verify step caches zeros for a request that is longer than a chunk."""

    def spoil(values, layer, batch):
        if layer % 3 == 2:
            values[batch.seq_lens > _CHUNK] = 0

    return _when_verifying(spoil)


def first_chunk_forgotten():
    """A prompt's later chunks see little of its first one."""
    attend = attention.attend

    def forgetting(queries, keys, values, slots, lengths, scale):
        if slots.shape[1] > _CHUNK:
            slots = slots.clone()
            slots[:, 1 : _CHUNK // 2] = slots[:, _CHUNK // 2 : _CHUNK - 1]
        return attend(queries, keys, values, slots, lengths, scale)

    return mock.patch.object(attention, "attend", forgetting)


def fp8_activations():
    """No fault, but the noise of a quantised model: each GEMM's input is rounded to FP8."""
    linear = gemm.linear

    def quantised(layer, x):
        scales = x.float().abs().amax(dim=-1, keepdim=True).clamp(min=1e-6) / 448
        return linear(layer, (x / scales).to(torch.float8_e4m3fn).float() * scales).to(x.dtype)

    return mock.patch.object(gemm, "linear", quantised)


def switching_faults(flush_cache):
    """Each line of the file is the name of a function here, and its arguments."""

    @functools.wraps(flush_cache)
    def switch_and_flush(*args, **kwargs):
        _in_effect.close()
        for line in FAULT_FILE.read_text().splitlines() if FAULT_FILE.exists() else ():
            name, *arguments = line.split()
            _in_effect.enter_context(globals()[name](*arguments))
        return flush_cache(*args, **kwargs)

    return switch_and_flush
