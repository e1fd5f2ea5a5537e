"""Checkpoints with real values, and decoders written from the OCP Microscaling and FP8 specifications."""

import json
import math

import numpy as np

from tests.helpers.checkpoints import glm_tensors
from tests.helpers.models import GLM, write_model

E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def _minifloats(exponent_bits, mantissa_bits):
    bias, steps = 2 ** (exponent_bits - 1) - 1, 2**mantissa_bits
    positive = [
        (mantissa / steps + (exponent > 0)) * 2.0 ** (max(exponent, 1) - bias)
        for exponent in range(2**exponent_bits)
        for mantissa in range(steps)
    ]
    return np.array([*positive, *(-value for value in positive)])


E4M3, E2M3 = _minifloats(4, 3), _minifloats(2, 3)


def random_tensor(dtype, shape, rng):
    """As its type, its shape and its bytes."""
    if dtype == "F8_E4M3":
        return dtype, shape, (rng.integers(0, 127, shape) + 128 * rng.integers(0, 2, shape)).astype("u1").tobytes()
    values = rng.standard_normal(shape, "f4") * np.float32(0.02)
    return dtype, shape, (values if dtype == "F32" else (values.view("u4") >> 16).astype("u2")).tobytes()


def write_shard(file, tensors):
    entries, offset = {}, 0
    for name, (dtype, shape, data) in tensors.items():
        entries[name] = {"dtype": dtype, "shape": shape, "data_offsets": [offset, offset := offset + len(data)]}
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    file.write_bytes(b"".join([len(header).to_bytes(8, "little"), header, *(data for *_, data in tensors.values())]))


def write_weights(folder, config, shapes, shards=1):
    write_model(folder, config)
    rng, names, homes = np.random.default_rng(0), list(shapes), {}
    for place in range(shards):
        own, file = (
            names[place * len(names) // shards : (place + 1) * len(names) // shards],
            f"m-{place:03}.safetensors",
        )
        write_shard(folder / file, {name: random_tensor(*shapes[name], rng) for name in own})
        homes |= dict.fromkeys(own, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    return folder


def tiny_glm():
    """Its config and shapes, in bf16: a dense layer, a MoE layer and the MTP layer."""
    config = {key: value for key, value in GLM.items() if key != "quantization_config"}
    config |= {"num_hidden_layers": 2, "first_k_dense_replace": 1, "hidden_size": 256, "q_lora_rank": 128}
    config |= {"intermediate_size": 256, "moe_intermediate_size": 256, "n_routed_experts": 16, "vocab_size": 1024}
    config |= {"dtype": "bfloat16", "scoring_func": "sigmoid"}
    return config, glm_tensors(config, in_mxfp4=False)


def read_weights(folder):
    """Floating-point tensors as their values, and U8 as its bytes."""
    tensors = {}
    for file in folder.glob("*.safetensors"):
        data = file.read_bytes()
        start = 8 + int.from_bytes(data[:8], "little")
        for name, entry in json.loads(data[8:start]).items():
            if name != "__metadata__":
                kind = {"BF16": "u2", "F32": "f4"}.get(entry["dtype"], "u1")
                values = np.frombuffer(data, kind, math.prod(entry["shape"]), start + entry["data_offsets"][0])
                if entry["dtype"] == "BF16":
                    values = (values.astype("u4") << 16).view("f4")
                tensors[name] = (E4M3[values] if entry["dtype"] == "F8_E4M3" else values).reshape(entry["shape"])
    return tensors


def decoded(tensors, name):
    stored, scale = tensors[name], tensors[f"{name}_scale"]
    if scale.ndim == 1:
        return stored * scale[:, None]
    if stored.shape[1] == 16 * scale.shape[1]:
        values = E2M1[np.stack([stored & 15, stored >> 4], -1)]
    else:
        bits = np.unpackbits(stored, bitorder="little").reshape(-1, 6)
        values = E2M3[np.packbits(bits, -1, "little")]
    return (values.reshape(*scale.shape, 32) * 2.0 ** (scale[..., None] - 127.0)).reshape(len(stored), -1)


def assert_errors_are_true(errors, originals, folder):
    made = read_weights(folder)
    assert {entry["tensor"] for entry in errors} == {name for name in made if f"{name}_scale" in made}
    assert [entry["error"] for entry in errors] == sorted((entry["error"] for entry in errors), reverse=True)
    for entry in errors:
        original = originals[entry["tensor"]].astype("f8")
        difference = decoded(made, entry["tensor"]) - original
        assert math.isclose(entry["error"], np.linalg.norm(difference) / np.linalg.norm(original), rel_tol=1e-4)
        assert math.isclose(entry["max_error"], np.abs(difference).max(), rel_tol=1e-4)
    return made
