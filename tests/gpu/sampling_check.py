"""Patch 0003 in sglang's real verify step, with real torch, on a GPU if there is one.

usage: python -m tests.gpu.sampling_check UNPACKED_WHEEL_OF_SGLANG_0_5_14 [--speed]
It needs torch, and neither dayzero's nor sglang's other requirements. sgl_kernel's greedy verify is the tests' own.
"""

import importlib
import multiprocessing
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import torch

from builder.proofs import standins

PROJECT = Path(__file__).resolve().parents[2]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WIDTH = 6  # depth 5
ALL = 1 << 30  # sglang's top_k for none
SETTINGS = {  # temperature, top_p, top_k, min_p
    "greedy": (1, 1, 1, 0),
    "temperature": (0.6, 1, ALL, 0),
    "top_p": (1, 0.7, ALL, 0),
    "top_k": (1.4, 1, 3, 0),
    "min_p": (1, 1, ALL, 0.3),
}
_REAL = r"sglang\.srt\.(speculative\.(eagle_utils|target_sampling)|layers\.sampler)"


class Off(SimpleNamespace):
    def __getattr__(self, name):
        return None


def verify_chain(*, predicts, accept_index, accept_token_num, candidates, retrive_index, target_predict, **_):
    assert target_predict.dtype == torch.int64, "sgl_kernel takes no other type"
    accepted = (candidates[:, 1:] == target_predict[:, :-1]).cumprod(dim=1).sum(dim=1)
    accept_token_num.copy_(accepted)
    accept_index.copy_(retrive_index.where(torch.arange(WIDTH, device=DEVICE) <= accepted[:, None], -1))
    predicts.copy_(target_predict.flatten())


def load(package, group):
    """The package's eagle_sample, as it runs on ROCm."""
    for name in [name for name in sys.modules if name.startswith("sglang")]:
        del sys.modules[name]
    sys.meta_path[:] = [finder for finder in sys.meta_path if type(finder).__module__ != standins.__name__]
    torch.compile(lambda: None)  # sglang's decorators need its imports, which must not be stood in for
    known = {"is_hip": lambda: True, "verify_tree_greedy": verify_chain, "get_tp_group": lambda: group}
    known |= {"SIMULATE_ACC_LEN": -1, "is_npu": lambda: False, "sanitize_nan_logits": lambda *_: None}
    standins.install(package, _REAL, known, keep=[name for name in sys.modules if name != "sgl_kernel"])
    return importlib.import_module("sglang.srt.speculative.eagle_utils").eagle_sample


def step(logits, drafts, settings):
    """The arguments of one verify step, with a row of `drafts` and one of `settings` for each request."""
    temperatures, top_ps, top_ks, min_ps = torch.tensor(settings, dtype=torch.float64, device=DEVICE).T
    info = Off(temperatures=temperatures.float()[:, None], top_ps=top_ps.float(), top_ks=top_ks.int())
    info.min_ps, info.is_all_greedy = min_ps.float(), bool((top_ks == 1).all())
    info.need_top_p_sampling, info.need_top_k_sampling = bool((top_ps < 1).any()), bool((top_ks < ALL).any())
    info.need_min_p_sampling = bool((min_ps > 0).any())
    nodes = torch.arange(drafts.numel(), device=DEVICE).view_as(drafts)
    verify_input = Off(draft_token=drafts.flatten(), draft_token_num=WIDTH, max_tree_depth=WIDTH, retrieve_index=nodes)
    batch = Off(device=DEVICE, seq_lens=drafts, sampling_info=info, forward_mode=Off(is_idle=lambda: False))
    return verify_input, batch, Off(next_token_logits=logits)


def distribution(logits, temperature, top_p, top_k, min_p):
    shares, order = torch.softmax(logits / temperature, dim=0).sort(descending=True)
    ranks = torch.arange(len(shares), device=DEVICE)
    shares = shares * ((shares.cumsum(0) - shares <= top_p) & (ranks < top_k) & (shares >= min_p * shares[0]))
    return torch.zeros_like(shares).scatter(0, order, shares / shares.sum())


def largest_error(eagle_sample, settings, requests):
    """In standard errors, of any token's frequency at any depth. Each request has one of the settings."""
    torch.manual_seed(0)
    by_depth = torch.randn(WIDTH, 12, device=DEVICE) * 2
    drafts = by_depth.argmax(dim=1).roll(1).repeat(requests * len(settings), 1)
    logits = by_depth.repeat(len(drafts), 1)
    before = logits.clone()
    tokens, lengths, _ = eagle_sample(*step(logits, drafts, settings * requests))
    assert torch.equal(logits, before), "the logits were changed, and logprobs are computed from them"
    errors = []
    for place, setting in enumerate(settings):
        own_tokens, own_lengths = tokens.view(-1, WIDTH)[place :: len(settings)], lengths[place :: len(settings)]
        for depth in range(WIDTH):
            emitted = own_tokens[own_lengths > depth, depth]
            if len(emitted) >= 1000:
                expected = distribution(by_depth[depth], *setting) * len(emitted)
                counts = torch.bincount(emitted, minlength=len(expected))
                assert not counts[expected == 0].any(), "a token outside top_p, top_k or min_p"
                errors.append(((counts - expected).abs() / (expected + 1).sqrt()).max().item())
    return max(errors)


def draw_as_a_rank(package, rank, folder):
    torch.distributed.init_process_group("gloo", f"file://{folder}/ranks", rank=rank, world_size=2)
    eagle_sample = load(package, SimpleNamespace(broadcast=torch.distributed.broadcast))
    torch.manual_seed(rank)
    drafts = torch.zeros(50, WIDTH, dtype=torch.int64, device=DEVICE)
    tokens, *_ = eagle_sample(*step(torch.zeros(50 * WIDTH, 12, device=DEVICE), drafts, [SETTINGS["top_p"]] * 50))
    Path(folder, f"rank-{rank}").write_text(str(tokens.tolist()))


def ranks_agree(package, folder):
    context = multiprocessing.get_context("spawn")
    ranks = [context.Process(target=draw_as_a_rank, args=(package, rank, folder)) for rank in range(2)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    return Path(folder, "rank-0").read_text() == Path(folder, "rank-1").read_text()


def milliseconds(steps, requests):
    """Of one step with GLM-5.2's vocabulary, for each function and setting. They take turns, so that drift hits all."""
    drafts = torch.zeros(requests, WIDTH, dtype=torch.int64, device=DEVICE)
    logits = torch.randn(requests * WIDTH, 154880, device=DEVICE)
    arguments = {name: step(logits, drafts, [setting] * requests) for name, (_, setting) in steps.items()}
    times = {name: [] for name in steps}
    for _ in range(1000):
        for name in random.sample(list(steps), len(steps)):
            started = time.perf_counter()
            steps[name][0](*arguments[name])[0].cpu()
            times[name].append(time.perf_counter() - started)
    return {name: statistics.median(each) * 1000 for name, each in times.items()}


def main(wheel, folder):
    stock, patched = Path(wheel, "sglang"), Path(folder, "python/sglang")
    for part in ("speculative/eagle_utils.py", "layers/sampler.py"):
        (patched / "srt" / part).parent.mkdir(parents=True)
        shutil.copy(stock / "srt" / part, patched / "srt" / part)
    patch = PROJECT / "patches/sglang/0003-sample-under-speculation.patch"
    subprocess.run(["patch", "-p1", "-s", "-i", patch], cwd=folder, check=True)
    print(f"torch {torch.__version__} on {torch.cuda.get_device_name() if DEVICE == 'cuda' else 'the CPU'}")
    is_right = ranks_agree(patched, folder)
    print(f"two ranks with other seeds take the same tokens: {is_right}")

    one_rank = SimpleNamespace(broadcast=lambda tensor, src: None)
    batches = {"a temperature alone": [SETTINGS["temperature"]], "every setting in one batch": list(SETTINGS.values())}
    functions = {}
    for name, package in (("stock", stock), ("patched", patched)):
        eagle_sample = functions[name] = load(package, one_rank)
        for batch, settings in batches.items():
            error = largest_error(eagle_sample, settings, requests=20000)
            print(f"{name}, {batch}: frequencies are off by up to {error:.1f} standard errors")
            is_right &= (error < 5) == (name == "patched")
    steps = {"stock, greedy": (functions["stock"], SETTINGS["greedy"])}
    steps |= {f"patched, {kind}": (functions["patched"], SETTINGS[kind]) for kind in ("greedy", "temperature", "top_p")}
    for requests in (1, 48) if "--speed" in sys.argv else ():
        for name, taken in milliseconds(steps, requests).items():
            print(f"{requests} requests, {name}: {taken:.3f} ms")
    return is_right


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(not main(sys.argv[1], scratch))
