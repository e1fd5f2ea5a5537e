"""Configs of several families. Sizes are those of the published models; exclude lists are the tests' own."""

import json

from builder.proofs.glm_config import glm_config
from builder.proofs.quark import quark_config
from tests.helpers.repos import write_files

PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
_COMMON = {"hidden_act": "silu", "rms_norm_eps": 1e-6, "torch_dtype": "bfloat16"}
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
GLM = glm_config(["lm_head", *(f"model.layers.78.mlp.shared_experts.{name}" for name in PROJECTIONS)])
LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    **_COMMON,
}
QWEN3_MOE = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "hidden_size": 4096,
    "moe_intermediate_size": 1536,
    "num_hidden_layers": 94,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "num_attention_heads": 64,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "quantization_config": quark_config(["lm_head", "re:.*mlp.gate$"]),
    **_COMMON,
}
DEEPSEEK_V3 = {
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "deepseek_v3",
    "hidden_size": 7168,
    "moe_intermediate_size": 2048,
    "num_hidden_layers": 61,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "num_nextn_predict_layers": 1,
    "first_k_dense_replace": 3,
    "moe_layer_freq": 1,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "num_attention_heads": 128,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "quantization_config": FP8,
    **_COMMON,
}
MIXTRAL = {
    **LLAMA,
    "architectures": ["MixtralForCausalLM"],
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
    "vocab_size": 32000,
}
KIMI_K25 = {
    "architectures": ["KimiK25ForConditionalGeneration"],
    "vision_config": {
        "pos_emb_type": "divided_fixed",
        "merge_type": "sd2_tpool",
        "mm_projector_type": "patchmerger",
        "video_attn_type": "spatial_temporal",
    },
    "text_config": {
        **DEEPSEEK_V3,
        "n_routed_experts": 384,
        "num_nextn_predict_layers": 0,
        "first_k_dense_replace": 1,
        "quantization_config": None,
    },
    "quantization_config": quark_config(["re:vision_tower.*", "re:mm_projector.*", "re:.*self_attn.*"]),
}
QWEN3_5 = {
    "architectures": ["Qwen3_5MoeForConditionalGeneration"],
    "model_type": "qwen3_5_moe",
    "vision_config": {"out_hidden_size": 4096, "deepstack_visual_indexes": []},
    "text_config": {
        "hidden_size": 4096,
        "num_hidden_layers": 60,
        "mtp_num_hidden_layers": 1,
        "full_attention_interval": 4,
        "num_attention_heads": 32,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 64,
        "num_experts": 512,
        "num_experts_per_tok": 10,
        "moe_intermediate_size": 1024,
        "shared_expert_intermediate_size": 1024,
        "vocab_size": 248320,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
        **_COMMON,
    },
}
MINIMAX_M2 = {
    "architectures": ["MiniMaxM2ForCausalLM"],
    "model_type": "minimax_m2",
    "hidden_size": 3072,
    "intermediate_size": 1536,
    "num_hidden_layers": 62,
    "num_attention_heads": 48,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "rotary_dim": 64,
    "num_local_experts": 256,
    "num_experts_per_tok": 8,
    "scoring_func": "sigmoid",
    "use_routing_bias": True,
    "use_qk_norm": True,
    "vocab_size": 200064,
    "quantization_config": FP8,
    **_COMMON,
}


def write_model(folder, config):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    return folder


def hub_snapshot(hub):
    """A snapshot as huggingface_hub lays it out: links to the model's blobs, which may be links to the cache's."""
    model = hub / "models--team--model"
    write_files(hub, {"blobs/ab/abcd": "real", "models--team--model/blobs/1111": "{}"})
    (model / "blobs/2222").symlink_to("../../blobs/ab/abcd")
    (snapshot := model / "snapshots/revision").mkdir(parents=True)
    (snapshot / "config.json").symlink_to("../../blobs/1111")
    (snapshot / "model.safetensors").symlink_to("../../blobs/2222")
    return snapshot
