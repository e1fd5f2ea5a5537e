"""The bookkeeping of the KV cache's slots. sglang 0.5.23 has a Triton twin of each, which these follow."""

import torch


def _spans(requests, starts, ends):
    """Each request's columns of req_to_token, and their place in a flat list of slots."""
    place = 0
    for request, start, end in zip(requests.tolist(), starts.tolist(), ends.tolist(), strict=True):
        yield (request, slice(start, end)), slice(place, place + end - start)
        place += end - start


def assign_req_to_token_pool(requests, req_to_token, starts, ends, slots, pool_len):
    for columns, place in _spans(requests, starts, ends):
        req_to_token[columns] = slots[place]


def assign_extend_cache_locs(requests, req_to_token, starts, ends, slots, pool_len):
    for columns, place in _spans(requests, starts, ends):
        slots[place] = req_to_token[columns]


def assign_draft_cache_locs_contiguous(requests, req_to_token, seq_lens, slots, pool_len, topk, steps):
    assign_extend_cache_locs(requests, req_to_token, seq_lens, seq_lens + topk * steps, slots, pool_len)


def build_draft_decode_metadata(req_to_token, requests, seq_lens, topk, steps, pool_len):
    """A chain's drafts follow its tokens, so each request keeps its row."""
    return req_to_token[requests]


def copy_all_layer_kv_cache(data_ptrs, strides, targets, sources):
    """sglang warms it up on slots that are all zero. Only a tree of drafts moves any."""
    assert torch.equal(targets, sources), "only a chain of drafts is supported"
