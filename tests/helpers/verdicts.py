"""The audit's verdict on JIT kernels beside the compiler's."""

from concurrent.futures import ThreadPoolExecutor

from builder.audit.includes import IncludeScanner
from builder.audit.kernels import jit_folder, kernel_files, package_reader
from builder.patches.patched_tree import PatchedTree
from builder.proofs.hip import cuda_headers_reached
from builder.proofs.toolchain import set_up_toolchain
from tests.helpers import releases


def kernel_verdicts(release, choose=lambda kernels: kernels):
    """For each kernel: whether we call it CUDA-only, and whether the compiler does (None: it stopped earlier)."""
    source, toolchain = PatchedTree(releases.sglang_tree(release)), set_up_toolchain(releases.CONTEXT)
    folder = jit_folder(source)
    scanner, kernels = IncludeScanner(package_reader(source, folder), "gfx950"), choose(kernel_files(source, folder))
    with ThreadPoolExecutor(2) as pool:
        root = source.tree.package_folder / folder
        answers = pool.map(
            lambda kernel: cuda_headers_reached(toolchain, root, "gfx950", kernel.removeprefix("csrc/")), kernels
        )
    return {
        kernel: (bool(scanner.scan(kernel)[0]), None if answer is None else bool(answer))
        for kernel, answer in zip(kernels, answers, strict=True)
    }
