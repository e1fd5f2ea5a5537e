"""sglang's own tuner for Triton MoE configs. It takes a model and a layout, and writes one file at its end."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from builder.runners.interface import Job
from builder.runners.server.profile import Profile
from builder.support.files import MB, parse_json_object, read_limited, write_atomic
from builder.tables.table import Problem
from builder.tables.triton_configs import config_problems, parse_config, place_of, without_device, write_config

_RAW = "tuned.json"
# The tuner is in sglang's repository and not in its package, so the image must hold a checkout, as upstream's does.
_RUN_TUNER = f"""
import importlib.util, json, pathlib, subprocess, sys, triton
root = pathlib.Path(importlib.util.find_spec("sglang").origin).parents[2]
tuner = root / "benchmark/kernels/fused_moe_triton/tuning_fused_moe_triton.py"
if not tuner.is_file():
    sys.exit(f"{{tuner}} is not there")
for old in pathlib.Path().glob("E=*.json"):
    old.unlink()
code = subprocess.call([sys.executable, str(tuner), *sys.argv[1:]])
folder = "triton_" + "_".join(triton.__version__.split("+")[0].split("."))
written = {{f"{{folder}}/{{file.name}}": file.read_text() for file in pathlib.Path().glob("E=*.json")}}
pathlib.Path({_RAW!r}).write_text(json.dumps(written))
sys.exit(code)
"""


def job_for(config: str, profile: Profile, model: str, place: Path) -> Job:
    model_folder = [Path(model).resolve()] if Path(model).is_dir() else []
    options = ["--model", str(model_folder[0]) if model_folder else model, "--tp-size", str(profile.tp), "--tune"]
    if profile.ep > 1:
        options += ["--ep-size", str(profile.ep)]
    if dtype := re.search(r",dtype=(\w+_w\d+a\d+)", config):
        options += ["--dtype", dtype[1]]
    if "per_channel_quant=True" in config:
        options.append("--per-channel-quant")
    # A fused shared expert makes the count of experts odd.
    if re.match(r"E=\d*[02468],", config):
        options.append("--disable-shared-experts-fusion")
    place.mkdir(parents=True, exist_ok=True)
    (place / _RAW).unlink(missing_ok=True)
    command = ["python3", "-c", _RUN_TUNER, *options]
    return Job(
        command, place, place.with_suffix(".log"), reads=model_folder, outputs=[_RAW], gpus=profile.gpus, tunes=True
    )


def harvest(place: Path, config: str, gpu: str, out: Path) -> Iterator[Problem]:
    """Keep the config that was asked for, under the name that the GPU gave it."""
    if not (raw := place / _RAW).is_file():
        return
    for name, text in parse_json_object(read_limited(raw, 16 * MB), str(raw), "remove it").items():
        table = parse_config(json.dumps(json.loads(text)).encode(), name, name)
        problems = [*table.problems, *(problem for row in table.rows for problem in config_problems(row, gpu))]
        if without_device(Path(name).name) != without_device(config):
            problems.append(Problem(name, 1, "other-shape", f"the tuner made this, and the server asks for {config}"))
        if not problems:
            write_atomic(out / place_of(table.rows[0]), write_config(table.rows))
        yield from problems


def tuned_config(config: str, out: Path) -> Path | None:
    files = sorted(out.glob("triton_*/*.json"))
    return next((file for file in files if without_device(file.name) == without_device(config)), None)
