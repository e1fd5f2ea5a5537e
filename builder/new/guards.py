"""Drafting an include guard for a kernel, kept only if the compiler then accepts the kernel."""

import difflib
from dataclasses import dataclass

from builder.audit.kernels import jit_folder
from builder.dryrun.findings import Finding
from builder.patches.parser import split_lines
from builder.patches.patched_tree import PatchedTree
from builder.proofs.hip import compile_kernel
from builder.proofs.toolchain import Toolchain
from builder.recipe.sources.tree import FileState
from builder.support.context import Context

_HIP_HEADERS = {f"cuda_{name}.h": f"hip/hip_{name}.h" for name in ("runtime", "runtime_api", "fp16", "bf16", "fp8")}
_PATCH = """From 0000000000000000000000000000000000000000 Mon Sep 17 00:00:00 2001
From: dayzero <dayzero@localhost>
Subject: [PATCH] Guard the CUDA includes of {kernel}

ROCm has no {headers}, so this kernel's JIT compile fails there.
Drafted by `dayzero new`. With the guard it compiles for {gpu}; templates whose
arguments are chosen at run time were not instantiated, and it has not been run.

Upstream-Status: not submitted
---
"""
_PROOF = '''"""The kernel compiles as HIP, with no CUDA header in reach."""

# needs: hip
# reads: jit_kernel/ kernels/
from builder.proofs import kit

kit.compile_for_rocm([{kernel!r}], {wrappers!r})
print(f"compiled for {{kit.gpu()}}")
'''


@dataclass(frozen=True)
class DraftedGuard:
    patch: bytes
    proof: bytes


def _guarded(data: bytes, headers: dict[int, str]) -> bytes:
    lines = split_lines(data)
    for number, header in headers.items():
        line = lines[number - 1].rstrip(b"\n") + b"\n"
        hip = _HIP_HEADERS.get(header)
        lines[number - 1] = (
            (b"#ifdef USE_ROCM\n#include <%s>\n#else\n" % hip.encode() if hip else b"#ifndef USE_ROCM\n")
            + line
            + b"#endif\n"
        )
    return b"".join(lines)


def draft_guard(
    finding: Finding, source: PatchedTree, gpu: str, toolchain: Toolchain, context: Context
) -> DraftedGuard | str:
    """The patch and its proof, or why a guard is not enough."""
    kernel, includes, wrappers = (finding.facts[key] for key in ("kernel", "includes", "wrappers"))
    top = f"{source.tree.upstream.package}/{jit_folder(source)}"
    changes = {}
    diff = b""
    for file in dict.fromkeys(include["file"] for include in includes):
        state = source.read(top + file)
        path = (top + file).encode()
        assert state is not None
        guarded = _guarded(
            state.data, {include["line"]: include["header"] for include in includes if include["file"] == file}
        )
        changes[top + file] = FileState(guarded, state.mode)
        lines = difflib.diff_bytes(
            difflib.unified_diff, split_lines(state.data), split_lines(guarded), b"a/" + path, b"b/" + path
        )
        diff += b"diff --git a/%s b/%s\n" % (path, path)
        diff += b"".join(line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n" for line in lines)
    with context.cache.scratch() as folder, context.progress.task(f"compiling {kernel} with a guard"):
        source.tree.copy_to(folder, {**source.changes, **changes})
        compiled = compile_kernel(toolchain, folder / top, gpu, [kernel], wrappers)
    if compiled.code_object is None:
        return f"a guard alone does not repair it: {(compiled.errors or compiled.cuda_headers)[0]}"
    headers = ", ".join(dict.fromkeys(include["header"] for include in includes))
    return DraftedGuard(
        _PATCH.format(kernel=kernel, headers=headers, gpu=gpu).encode() + diff,
        _PROOF.format(kernel=kernel, wrappers=wrappers).encode(),
    )
