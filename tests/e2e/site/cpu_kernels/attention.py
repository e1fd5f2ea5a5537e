"""Causal attention over sglang's KV cache, under the signatures of the two backends that can speculate here."""

import torch


def attend(queries, keys, values, slots, lengths, scale):
    """Requests with equally many queries, which are those of their last tokens.

    `queries` is [tokens, heads, head size]. `slots` has a row for each request, padded beyond its length.
    """
    requests, width = slots.shape
    new, heads, size = len(queries) // requests, keys.shape[1], keys.shape[2]
    own_keys, own_values = (
        cache.index_select(0, slots.flatten()).view(requests, width, heads, size).transpose(1, 2).float()
        for cache in (keys, values)
    )
    # The query heads that share a key head become further rows of it.
    rows = queries.view(requests, new, heads, -1, size).permute(0, 2, 3, 1, 4).float()
    scores = (rows.flatten(2, 3) @ own_keys.transpose(2, 3)).unflatten(2, (-1, new)) * scale
    last_seen = lengths[:, None] - new + torch.arange(new)
    scores.masked_fill_((torch.arange(width) > last_seen[:, :, None])[:, None, None], -torch.inf)
    output = scores.softmax(-1).flatten(2, 3) @ own_values
    return output.unflatten(2, (-1, new)).permute(0, 3, 1, 2, 4).reshape(queries.shape)


def attend_ragged(out, queries, keys, values, slots, lengths, new_lengths, scale):
    if len(set(new_lengths)) == 1:
        out[:] = attend(queries, keys, values, slots, lengths, scale)
        return
    for row, (own, result) in enumerate(zip(queries.split(new_lengths), out.split(new_lengths), strict=True)):
        result[:] = attend(own, keys, values, slots[row : row + 1, : lengths[row]], lengths[row : row + 1], scale)


# The backend `intel_amx` of sglang 0.5.23.


def extend_attention_cpu(q, k, v, out, keys, values, k_scale, v_scale, req_to_token, requests, lengths, *rest):
    new_lengths, _, _, scale, *_ = rest
    slots = req_to_token[requests, : lengths.max()]
    attend_ragged(out, q, keys, values, slots, lengths, new_lengths.tolist(), scale)


def decode_attention_cpu(q, keys, values, k_scale, v_scale, out, k, v, new_slots, _, req_to_token, *rest):
    requests, lengths, scale, *_ = rest
    keys[new_slots] = k
    values[new_slots] = v
    out[:] = attend(q, keys, values, req_to_token[requests, : lengths.max()], lengths, scale)


# The backend `triton` of sglang 0.5.14.


def _padded(kv_indptr, kv_indices):
    lengths = kv_indptr.diff()
    places = kv_indptr[:-1, None] + torch.arange(lengths.max())
    return kv_indices[places.clamp(max=kv_indptr[-1] - 1)], lengths


def decode_attention_fwd(q, keys, values, out, kv_indptr, kv_indices, logits, lse, splits, most, scale, *_, **__):
    out[:] = attend(q, keys, values, *_padded(kv_indptr, kv_indices), scale)


def extend_attention_fwd(q, k, v, out, keys, values, qo_indptr, kv_indptr, kv_indices, *rest, **_):
    """Here the indices name only the earlier tokens, so a small cache is made of those and the new ones."""
    earlier = kv_indices[: kv_indptr[-1]]
    keys = torch.cat([keys.index_select(0, earlier), k])
    values = torch.cat([values.index_select(0, earlier), v])
    earlier_lengths, new_lengths = kv_indptr.diff()[:, None], qo_indptr.diff()
    lengths = earlier_lengths[:, 0] + new_lengths
    columns = torch.arange(lengths.max())
    new_slots = len(earlier) + qo_indptr[:-1, None] + columns - earlier_lengths
    slots = torch.where(columns < earlier_lengths, kv_indptr[:-1, None] + columns, new_slots).clamp(max=len(keys) - 1)
    attend_ragged(out, q, keys, values, slots, lengths, new_lengths.tolist(), scale=rest[-1])
