"""Puts the kernels in place as sglang's modules are imported. No file of sglang is changed."""

import importlib
import importlib.machinery
import sys


def _kernels(name):
    """Imported late, so that a Python which never imports sglang does not wait for torch."""
    return importlib.import_module(f"cpu_kernels.{name}")


def _linear_layers(module):
    gemm = _kernels("gemm")
    module.UnquantizedLinearMethod.apply = lambda self, layer, x, bias=None: gemm.linear(layer, x)


def _lm_head(module):
    gemm = _kernels("gemm")
    module.LogitsProcessor._compute_lm_head = lambda self, x, lm_head, *_, **__: gemm.linear(lm_head, x)


def _keep_intel_amx(module):
    """On a CPU without AMX, 0.5.23 would swap this backend for one that cannot speculate."""
    module._attention_backend_platform_fallbacks.__code__ = (lambda view: {}).__code__


def _triton_extend(module):
    module.extend_attention_fwd = _kernels("attention").extend_attention_fwd


def _triton_decode(module):
    module.decode_attention_fwd = _kernels("attention").decode_attention_fwd


def _as_on_rocm(module):
    """0.5.14 has no way through these modules for a CPU, so it takes ROCm's."""
    if not hasattr(module, "_is_cpu"):
        module._is_hip = True
        module.sgl_build_tree_kernel_efficient = _kernels("drafts").build_tree


def _faults(module):
    module.Scheduler.flush_cache = _kernels("faults").switching_faults(module.Scheduler.flush_cache)


_HOOKS = {
    "sglang.srt.managers.scheduler": _faults,
    "sglang.srt.layers.quantization.unquant": _linear_layers,
    "sglang.srt.layers.logits_processor": _lm_head,
    "sglang.srt.arg_groups.overrides": _keep_intel_amx,
    "sglang.srt.layers.attention.triton_ops.extend_attention": _triton_extend,
    "sglang.srt.layers.attention.triton_ops.decode_attention": _triton_decode,
    "sglang.srt.speculative.eagle_utils": _as_on_rocm,
    "sglang.srt.speculative.triton_ops.cache_locs": _as_on_rocm,
}


class _Loader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module):
        super().exec_module(module)
        _HOOKS[self.name](module)


class _Finder:
    def find_spec(self, name, path, target=None):
        if name not in _HOOKS:
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        if spec:
            spec.loader = _Loader(name, spec.origin)
        return spec


sys.meta_path.insert(0, _Finder())
