"""Checkpoints that have headers and no weights, under the names that each family's publisher uses."""

import json

from builder.proofs.quark import quark_config
from tests.helpers.models import GLM, PROJECTIONS, write_model


def llama_tensors(config):
    hidden, inner, vocabulary = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
    keys = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
    layer = {
        "input_layernorm": [hidden],
        "post_attention_layernorm": [hidden],
        **{f"self_attn.{name}_proj": [hidden, hidden] for name in "qo"},
        **{f"self_attn.{name}_proj": [keys, hidden] for name in "kv"},
        **_mlp("mlp", hidden, inner),
    }
    shapes = {"model.embed_tokens": [vocabulary, hidden], "lm_head": [vocabulary, hidden], "model.norm": [hidden]}
    for index in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
    return {f"{name}.weight": ("BF16", shape) for name, shape in shapes.items()}


def _mlp(prefix, hidden, inner):
    sizes = ([inner, hidden], [inner, hidden], [hidden, inner])
    return {f"{prefix}.{name}": size for name, size in zip(PROJECTIONS, sizes, strict=True)}


def _glm_layer(config, index):
    hidden, heads, q_rank, kv_rank = (
        config[key] for key in ("hidden_size", "num_attention_heads", "q_lora_rank", "kv_lora_rank")
    )
    nope, rope, value = (config[f"{key}_head_dim"] for key in ("qk_nope", "qk_rope", "v"))
    index_heads, index_size = config["index_n_heads"], config["index_head_dim"]
    shapes = {
        "input_layernorm": [hidden],
        "post_attention_layernorm": [hidden],
        "self_attn.q_a_proj": [q_rank, hidden],
        "self_attn.q_a_layernorm": [q_rank],
        "self_attn.q_b_proj": [heads * (nope + rope), q_rank],
        "self_attn.kv_a_proj_with_mqa": [kv_rank + rope, hidden],
        "self_attn.kv_a_layernorm": [kv_rank],
        "self_attn.kv_b_proj": [heads * (nope + value), kv_rank],
        "self_attn.o_proj": [hidden, heads * value],
        "self_attn.indexer.wq_b": [index_heads * index_size, q_rank],
        "self_attn.indexer.wk": [index_size, hidden],
        "self_attn.indexer.k_norm": [index_size],
        "self_attn.indexer.weights_proj": [index_heads, hidden],
    }
    if index < config["first_k_dense_replace"]:
        return shapes | _mlp("mlp", hidden, config["intermediate_size"])
    shapes["mlp.gate"] = [config["n_routed_experts"], hidden]
    for expert in ("shared_experts", *(f"experts.{number}" for number in range(config["n_routed_experts"]))):
        shapes |= _mlp(f"mlp.{expert}", hidden, config["moe_intermediate_size"])
    if index == config["num_hidden_layers"]:
        shapes |= {"enorm": [hidden], "hnorm": [hidden], "shared_head.norm": [hidden], "eh_proj": [hidden, 2 * hidden]}
    return shapes


def glm_tensors(config, in_mxfp4=True):
    """The experts are in MXFP4, as Quark stores it, but for those of the MTP layer."""
    hidden, vocabulary, last = config["hidden_size"], config["vocab_size"], config["num_hidden_layers"]
    shapes = {"model.embed_tokens": [vocabulary, hidden], "lm_head": [vocabulary, hidden], "model.norm": [hidden]}
    tensors = {f"{name}.weight": ("BF16", shape) for name, shape in shapes.items()}
    for index in range(last + 1):
        for name, shape in _glm_layer(config, index).items():
            stem = f"model.layers.{index}.{name}"
            if in_mxfp4 and "experts" in name and index != last:
                tensors[f"{stem}.weight"] = ("U8", [shape[0], shape[1] // 2])
                tensors[f"{stem}.weight_scale"] = ("U8", [shape[0], shape[1] // 32])
            else:
                tensors[f"{stem}.weight"] = ("BF16", shape)
            if name.endswith("k_norm"):
                tensors[f"{stem}.bias"] = ("BF16", shape)
            if name == "mlp.gate":
                tensors[f"{stem}.e_score_correction_bias"] = ("F32", shape[:1])
    return tensors


def unquantised_in(tensors):
    """The exclude list that goes with these tensors."""
    matrices = [name for name, (dtype, shape) in tensors.items() if dtype == "BF16" and len(shape) == 2]
    return [name.removesuffix(".weight") for name in matrices if "embed_tokens" not in name]


def header_of(tensors):
    entries = {
        name: {"dtype": dtype, "shape": shape, "data_offsets": [0, 0]} for name, (dtype, shape) in tensors.items()
    }
    header = json.dumps(entries).encode()
    return len(header).to_bytes(8, "little") + header


def write_checkpoint(folder, config, tensors):
    (write_model(folder, config) / "model.safetensors").write_bytes(header_of(tensors))
    return folder


def write_glm(folder, layers=4):
    """GLM-5.2's widths, with fewer layers."""
    config = {**GLM, "num_hidden_layers": layers, "intermediate_size": 12288, "vocab_size": 154880, "dtype": "bfloat16"}
    config["scoring_func"] = "sigmoid"
    tensors = glm_tensors(config)
    return write_checkpoint(folder, {**config, "quantization_config": quark_config(unquantised_in(tensors))}, tensors)
