"""On ROCm, the tokens that a verify step emits are computed from the request's temperature and top_p."""

# reads: srt/speculative/ srt/arg_groups/
import importlib
import inspect
from types import SimpleNamespace

from builder.proofs import kit, standins
from builder.proofs.standins import StandIn, Traced


class Record(SimpleNamespace):
    """A field that is not given is switched off."""

    def __getattr__(self, name):
        return None


class Tensors(SimpleNamespace):
    """A field that is not given is a tensor."""

    def __getattr__(self, name):
        return Traced()


def emitted_from(is_greedy):
    """The inputs that reach the tokens of one verify step."""
    settings = Record(
        is_all_greedy=is_greedy,
        need_top_p_sampling=not is_greedy,
        facts=Record(all_greedy=is_greedy, need_top_p=not is_greedy),  # where 1.0 keeps those two
        **{name: Traced(name) for name in ("temperatures", "top_ps", "top_ks", "min_ps")},
    )
    batch = Tensors(sampling_info=settings, forward_mode=StandIn(), seq_lens=[8])
    drafts = Tensors(draft_token=Traced("drafts"), draft_token_num=6, max_tree_depth=6, tree_topk=1)
    logits = Traced("logits")
    arguments = {"verify_input": drafts, "batch": batch, "logits_output": Record(next_token_logits=logits)}
    if "sampling_info" in inspect.signature(eagle_utils.eagle_sample).parameters:  # from 1.0
        arguments |= {"logits": logits, "sampling_info": settings, "watermark": False}
    tokens, *_ = eagle_utils.eagle_sample(**arguments)
    if not isinstance(tokens, Traced) or "logits" not in tokens.inputs:
        kit.cannot_run("the verify step's tokens cannot be followed back to the target's logits")
    return tokens.inputs


package, server_args = kit.package_dir(), Record()
standins.install(
    package,
    r"sglang\.srt\.(speculative\.(eagle_utils|target_sampling)|arg_groups\.speculative_hook)",
    {"is_hip": lambda: True, "get_global_server_args": lambda: server_args, "get_spec": lambda: server_args},
)
eagle_utils = importlib.import_module("sglang.srt.speculative.eagle_utils")
if "eagle_sample" not in vars(eagle_utils):
    kit.cannot_run("this sglang has no eagle_sample")

# Later releases switch a sampler on for some profiles. Ask about an MTP chain, as the shipped recipes have.
defaults = vars(importlib.import_module("sglang.srt.arg_groups.speculative_hook"))
if switches_on := defaults.get("_should_auto_enable_hip_rejection_sampling"):
    server_args.speculative_use_rejection_sampling = switches_on(
        is_hip=True,
        use_rejection_sampling=False,
        algorithm="EAGLE",
        token_map=None,
        eagle_topk=1,
        accept_threshold_single=1.0,
        accept_threshold_acc=1.0,
        enable_deterministic_inference=False,
    )

ignored = sorted({"temperatures", "top_ps"} - emitted_from(is_greedy=False))
assert not ignored, f"on ROCm, eagle_sample computes a sampled request's tokens without its {' and '.join(ignored)}"
assert "temperatures" not in emitted_from(is_greedy=True), "a batch of greedy requests pays for sampling"
print("on ROCm, eagle_sample computes a sampled request's tokens from its temperature and top_p")
