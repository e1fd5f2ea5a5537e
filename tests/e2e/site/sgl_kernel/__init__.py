"""The operators of sgl_kernel that speculation needs, under their names in sglang 0.5.14 and 0.5.23."""

import torch
from cpu_kernels import attention, drafts, slots

build_tree_kernel_efficient = build_tree_kernel_efficient_cpu = drafts.build_tree
verify_tree_greedy = verify_tree_greedy_cpu = drafts.verify_tree_greedy
fill_bonus_tokens_cpu = drafts.fill_bonus_tokens
assign_req_to_token_pool_cpu = slots.assign_req_to_token_pool
assign_extend_cache_locs_cpu = slots.assign_extend_cache_locs
assign_draft_cache_locs_contiguous_cpu = slots.assign_draft_cache_locs_contiguous
build_draft_decode_metadata_cpu = slots.build_draft_decode_metadata
copy_all_layer_kv_cache_cpu = slots.copy_all_layer_kv_cache
torch.ops.sgl_kernel.extend_attention_cpu = attention.extend_attention_cpu
torch.ops.sgl_kernel.decode_attention_cpu = attention.decode_attention_cpu

# Imported, and never called for a chain.
fill_accept_out_cache_loc_cpu = rotate_input_ids_cpu = None
