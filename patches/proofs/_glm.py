"""A GLM-5.2-shaped config for proofs and checks.

The layer count and MoE sizes are the published ones. The attention sizes only let the layers be built.
"""

from collections.abc import Sequence
from typing import Any

from builder.proofs.quark import quark_config


def glm_config(exclude: Sequence[str] = (), **changes: Any) -> dict[str, Any]:
    return {
        "architectures": ["GlmMoeDsaForCausalLM"],
        "model_type": "glm_moe_dsa",
        "num_hidden_layers": 78,
        "num_nextn_predict_layers": 1,
        "hidden_size": 6144,
        "moe_intermediate_size": 2048,
        "n_routed_experts": 256,
        "n_shared_experts": 1,
        "num_experts_per_tok": 8,
        "first_k_dense_replace": 3,
        "moe_layer_freq": 1,
        "hidden_act": "silu",
        "topk_method": "noaux_tc",
        "num_attention_heads": 64,
        "q_lora_rank": 2048,
        "kv_lora_rank": 512,
        "v_head_dim": 256,
        "qk_nope_head_dim": 192,
        "qk_rope_head_dim": 64,
        "rope_parameters": {"rope_theta": 1e6, "rope_type": "default"},
        "index_topk": 2048,
        "index_head_dim": 128,
        "index_n_heads": 32,
        "quantization_config": quark_config(exclude),
        **changes,
    }
