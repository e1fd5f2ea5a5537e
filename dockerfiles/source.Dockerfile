# sglang and aiter from source, at the paths of upstream's ROCm image; docs/concepts/building.md lists the differences.
# `dayzero build --method source` writes the context (the pinned, patched trees) and appends the
# recipe's ENV and LABEL lines. No BuildKit syntax: the docker SDK drives the classic builder.
ARG BASE
FROM ${BASE}
ARG GPU_ARCH
ARG PIP_NO_CACHE_DIR=1
ARG PIP_ROOT_USER_ACTION=ignore
USER root
WORKDIR /sgl-workspace

# The recipe's constraints pin every package that is not named with a version below.
# `pip-install` is pip's install, which fails the build if a download lacks the hash that they give it.
ARG PIP_CONSTRAINT=/sgl-workspace/constraints.txt
COPY constraints.txt constraints.txt
COPY steps.py hashes.json /opt/dayzero/
# pip 23 takes `srt_hip` for an unknown extra and goes on without it. setuptools 80 deprecates `setup.py install`.
RUN python3 /opt/dayzero/steps.py hold-base >> constraints.txt \
 && python3 /opt/dayzero/steps.py pip-install pip==26.1.2 \
 && python3 /opt/dayzero/steps.py pip-install setuptools==79.0.1 setuptools-scm==10.2.0 setuptools-rust==1.13.0 wheel==0.47.0 \
 && python3 -m pip uninstall -y sglang sgl-kernel sglang-kernel aiter amd-aiter sccache

# sglang reads the GPUs' links through amdsmi, which ROCm 7.2 ships but does not install.
RUN python3 -m pip show -q amdsmi || python3 /opt/dayzero/steps.py pip-install --no-build-isolation /opt/rocm/share/amd_smi

ARG AITER_VERSION
COPY aiter aiter
RUN cd aiter \
 && export GPU_ARCHS="$GPU_ARCH" AITER_USE_SYSTEM_TRITON=1 SETUPTOOLS_SCM_PRETEND_VERSION="$AITER_VERSION" \
 && python3 /opt/dayzero/steps.py pip-install -r requirements.txt \
 && PREBUILD_KERNELS=1 python3 setup.py build_ext --inplace \
 && python3 /opt/dayzero/steps.py pip-install --no-build-isolation --config-settings editable_mode=compat -e .

# Later releases keep the ahead-of-time kernels inside the package, and have extensions in Rust.
ARG SGLANG_VERSION
COPY sglang sglang
ENV PATH=/root/.cargo/bin:$PATH
RUN if grep -q setuptools-rust sglang/python/pyproject_other.toml && ! command -v cargo; then \
      curl --proto =https --tlsv1.2 --retry 5 -fsS -o /tmp/rustup.sh https://sh.rustup.rs \
      && sh /tmp/rustup.sh -y --no-modify-path --profile minimal --default-toolchain 1.92.0 \
      && rm /tmp/rustup.sh; \
    fi
RUN kernels=sglang/sgl-kernel \
 && if [ ! -d "$kernels" ]; then kernels=sglang/python/sglang/kernels/aot; fi \
 && cd "$kernels" \
 && cp pyproject_rocm.toml pyproject.toml \
 && AMDGPU_TARGET="$GPU_ARCH" python3 setup_rocm.py install
RUN cd sglang/python \
 && cp pyproject_other.toml pyproject.toml \
 && SETUPTOOLS_SCM_PRETEND_VERSION="$SGLANG_VERSION" \
    python3 /opt/dayzero/steps.py pip-install --no-build-isolation --config-settings editable_mode=compat -e ".[srt_hip]"

# The recipe's extra packages compile against the base's torch, so their build tools are installed beside it.
# The next z3-solver has no wheel, and the base's compiler cannot build it. Unless it is told to build,
# fast_hadamard_transform looks for a wheel by torch's CUDA version, which ROCm's torch lacks.
COPY packages.txt packages.txt
RUN if [ -s packages.txt ]; then \
      python3 /opt/dayzero/steps.py pip-install cmake==4.3.4 cython==3.2.6 ninja==1.13.0 patchelf==0.17.2.4 \
        scikit-build-core==0.12.2 z3-solver==4.15.4.0 \
      && CMAKE_ARGS="-DUSE_CUDA=OFF -DUSE_ROCM=ON -DROCM_PATH=/opt/rocm -DSKBUILD_SABI_VERSION=" \
         PYTORCH_ROCM_ARCH="$GPU_ARCH" FAST_HADAMARD_TRANSFORM_FORCE_BUILD=TRUE \
         python3 /opt/dayzero/steps.py pip-install --no-build-isolation -r packages.txt; \
    fi

# [python] packages, [[files]], and patches to other packages.
COPY extras /opt/dayzero/extras
RUN python3 /opt/dayzero/steps.py install-extras /opt/dayzero/extras && rm -r /opt/dayzero/extras

# Keep this the last install.
RUN python3 /opt/dayzero/steps.py upgrade-triton triton==3.6.0

COPY dayzero /dayzero
RUN python3 /opt/dayzero/steps.py check-imports "$GPU_ARCH" \
 && python3 /dayzero/overlay check \
 && python3 -m pip freeze --all > /dayzero/installed-packages.txt \
 && python3 /opt/dayzero/steps.py list-packages >> /dayzero/constraints.txt

# The run-time settings of upstream's ROCm image. Without SGLANG_USE_AITER no tuned table is read.
ENV HIP_FORCE_DEV_KERNARG=1 \
    HSA_NO_SCRATCH_RECLAIM=1 \
    NCCL_MIN_NCHANNELS=112 \
    PYTORCH_ROCM_ARCH=$GPU_ARCH \
    ROCM_QUICK_REDUCE_QUANTIZATION=INT8 \
    SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN=1 \
    SGLANG_DISABLE_CUDNN_CHECK=1 \
    SGLANG_INT4_WEIGHT=0 \
    SGLANG_MOE_PADDING=1 \
    SGLANG_ROCM_DISABLE_LINEARQUANT=0 \
    SGLANG_ROCM_FUSED_DECODE_MLA=1 \
    SGLANG_SET_CPU_AFFINITY=1 \
    SGLANG_USE_AITER=1 \
    SGLANG_USE_ROCM700A=1 \
    TORCHINDUCTOR_MAX_AUTOTUNE=1 \
    TORCHINDUCTOR_MAX_AUTOTUNE_POINTWISE=1
