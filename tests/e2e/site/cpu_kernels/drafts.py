"""Laying out and verifying a chain of drafts. A tree, with top-k over 1, is refused."""

import torch


def depths(width):
    """How far each node lies from the request's last token."""
    return torch.arange(width)


def build_tree(parents, chosen, seq_lens, mask, positions, index, next_token, next_sibling, topk, steps, width, mode):
    """The mask is left as it is: the attention here is causal, which is a chain's mask."""
    assert topk == 1, "only a chain of drafts is supported"
    positions.copy_((seq_lens[:, None] + depths(width)).flatten())
    index.copy_(torch.arange(index.numel()).view_as(index))
    next_token[:, :-1] = torch.arange(1, width)


def count_accepted(candidates, target_predict):
    """A request's first candidate is its last token, and the others are the drafts."""
    return (candidates[:, 1:] == target_predict[:, :-1]).cumprod(dim=1).sum(dim=1)


def verify_tree_greedy(*, predicts, accept_index, accept_token_num, candidates, retrive_index, target_predict, **_):
    accept_token_num.copy_(count_accepted(candidates, target_predict))
    for row, accepted in enumerate(accept_token_num.tolist()):
        nodes = retrive_index[row, : accepted + 1]
        accept_index[row, : accepted + 1] = nodes
        predicts[nodes[:-1]] = candidates[row, 1 : accepted + 1].to(predicts.dtype)
        predicts[nodes[-1]] = target_predict[row, accepted]


def fill_bonus_tokens(accept_tokens, accept_lens, bonus_tokens, stride):
    bonus_tokens.copy_(accept_tokens.flatten()[torch.arange(len(accept_lens)) * stride + accept_lens - 1])
