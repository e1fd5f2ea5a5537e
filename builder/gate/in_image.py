"""The quick level, as it runs inside the image: Python 3.10, torch, and of dayzero only what `quick` sends.

Each check has a process of its own, since a bad kernel can take its process down.
"""

import importlib
import importlib.util
import inspect
import json
import logging
import runpy
import subprocess
import sys
from pathlib import Path
from typing import Any

_SECONDS_A_CHECK = 900
Outcome = tuple[str, str]


def _package() -> Path:
    spec = importlib.util.find_spec("sglang")
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError("sglang")
    return Path(spec.origin).parent


def check_gpu(request: dict[str, Any]) -> Outcome:
    torch = importlib.import_module("torch")
    if not torch.cuda.is_available():
        return "not-run", "torch sees no GPU"
    device = torch.cuda.get_device_properties(0)
    found = (
        f"{getattr(device, 'gcnArchName', 'not AMD').split(':')[0]} with {device.multi_processor_count} compute units"
    )
    wanted = f"{request['gpu']} with {request['compute_units']} compute units"
    return "pass" if found == wanted else "fail", f"{device.name}: {found}; the manifest is for {wanted}"


def check_patched_files(request: dict[str, Any]) -> Outcome:
    if not Path(request["overlay"]).is_file():
        return "fail", "this image was not built by dayzero"
    done = subprocess.run([sys.executable, request["overlay"], "check"], capture_output=True, text=True, check=False)
    return "fail" if done.returncode else "pass", " ".join((done.stdout + done.stderr).split())


def check_tuned_rows(request: dict[str, Any]) -> Outcome:
    torch, aiter, moe = map(importlib.import_module, ("torch", "aiter", "aiter.fused_moe"))
    said: list[str] = []
    listener = logging.Handler()
    listener.emit = lambda record: said.append(record.getMessage())  # type: ignore[method-assign]
    logging.getLogger("aiter").addHandler(listener)
    logging.getLogger("aiter").setLevel(logging.INFO)
    parameters = inspect.signature(moe.get_2stage_cfgs).parameters
    missed = []
    for key in request["keys"]:
        values = {
            **key,
            "activation": key["act_type"],
            "use_g1u1": bool(key["use_g1u1"]),
            "doweight_stage1": bool(key["doweight_stage1"]),
        }
        for name, value in values.items():
            if isinstance(value, str):
                owner, member = value.split(".")
                values[name] = getattr(torch if owner == "torch" else getattr(aiter, owner), member)
        said.clear()
        moe.get_2stage_cfgs(
            **{name: values.get(name, 0) for name, p in parameters.items() if name in values or p.default is p.empty}
        )
        if not any("[fused_moe] using" in line for line in said):
            return "not-run", "this aiter does not log its choice"
        if any(" default for " in line or "no tuned" in line for line in said):
            missed.append(f"{key['token']} tokens at inter_dim {key['inter_dim']}")
    if missed:
        return ("fail", f"aiter falls to its heuristic for {', '.join(missed)}")
    return ("pass", f"{len(request['keys'])} required shapes hit a tuned row")


def check_by_file(file: Path, request: dict[str, Any]) -> Outcome:
    sys.path.insert(0, str(file.absolute().parent))  # for its helpers
    answer = runpy.run_path(str(file))["check"]({**request, "sglang": str(_package())})
    if not (isinstance(answer, tuple) and len(answer) == 2 and answer[0] in ("pass", "fail", "not-run")):
        return "fail", f'its check() gave {answer!r:.100}, and not "pass", "fail" or "not-run" with the evidence'
    return answer[0], str(answer[1])


_BUILT_IN = {"gpu": check_gpu, "patched-files": check_patched_files, "tuned-rows": check_tuned_rows}


def _run_apart(name: str) -> Outcome:
    try:
        command = [sys.executable, "-m", f"{__package__}.in_image", name]
        done = subprocess.run(command, stdout=subprocess.PIPE, text=True, timeout=_SECONDS_A_CHECK, check=False)
    except subprocess.TimeoutExpired:
        return "fail", f"it did not end within {_SECONDS_A_CHECK} s"
    if done.returncode:
        return "fail", f"its process ended with status {done.returncode}; see the log"
    try:
        result, detail = json.loads(done.stdout.splitlines()[-1])
    except (IndexError, TypeError, ValueError):
        return "fail", "its process ended with no result"
    return result, detail


def main(names: list[str]) -> None:
    request = json.loads(Path("request.json").read_text())
    if names:
        file = request["files"].get(names[0])
        print("\n" + json.dumps(check_by_file(Path(file), request) if file else _BUILT_IN[names[0]](request)))
    else:
        Path("results.json").write_text(json.dumps({name: _run_apart(name) for name in request["checks"]}))


if __name__ == "__main__":
    main(sys.argv[1:])
