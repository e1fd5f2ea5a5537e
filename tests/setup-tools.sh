#!/usr/bin/env bash
# Puts the programs that check our work into a private folder. It needs no root and starts no service.
# Tests whose tool cannot be had are skipped, with the reason.
set -euo pipefail
tools="${DAYZERO_TEST_TOOLS:-${XDG_CACHE_HOME:-$HOME/.cache}/dayzero-test-tools}"
mkdir -p "$tools/bin"

from_conda=(buildah skopeo crane cosign actionlint apptainer etcd docker-compose)
kubernetes=(kubectl kube-apiserver kube-scheduler kube-controller-manager)
if [ "$(cat "$tools/conda/.whole" 2>/dev/null)" != "${from_conda[*]}" ]; then
  if command -v micromamba >/dev/null; then
    rm -rf "$tools/conda"
    micromamba create -q -y -p "$tools/conda" -c conda-forge "${from_conda[@]}" netavark \
      kubernetes-client=1.34 kubernetes-server=1.34 >/dev/null
    for name in "${from_conda[@]}" "${kubernetes[@]}"; do ln -sf "$tools/conda/bin/$name" "$tools/bin/$name"; done
    echo "${from_conda[*]}" >"$tools/conda/.whole"
  else
    echo "micromamba is not installed, so ${from_conda[*]} ${kubernetes[*]} are used only if they are on PATH" >&2
  fi
fi

from_debian=(docker-registry quilt slurmctld slurmd slurm-client slurm-wlm-basic-plugins munge)
from_debian+=(openssh-server openssh-client libnss-wrapper)
if [ "$(cat "$tools/debian/.whole" 2>/dev/null)" != "${from_debian[*]}" ]; then
  if command -v apt-get >/dev/null; then
    work="$tools/debian-download"
    mkdir -p "$work/lists/partial" "$tools/debian"
    apt=(apt-get -qq -o "Dir::State::Lists=$work/lists" -o "Dir::Cache=$work" -o "APT::Sandbox::User=$(id -un)")
    "${apt[@]}" update 2>/dev/null || echo "some apt sources did not answer; trying with the others" >&2
    # The libraries that they need and this machine lacks.
    mapfile -t libraries < <("${apt[@]}" --simulate --no-install-recommends install "${from_debian[@]}" |
      awk '/^Inst lib/ && $3 !~ /^\[/ {print $2}')
    (cd "$work" && "${apt[@]}" download "${from_debian[@]}" "${libraries[@]}")
    for package in "$work"/*.deb; do dpkg -x "$package" "$tools/debian"; done
    ln -sf "$tools/debian/usr/bin/docker-registry" "$tools/bin/docker-registry"
    printf '#!/bin/sh\nQUILT_DIR="%s/usr/share/quilt" exec "%s/usr/bin/quilt" "$@"\n' "$tools/debian" "$tools/debian" >"$tools/bin/quilt"
    chmod +x "$tools/bin/quilt"
    rm -rf "$work"
    echo "${from_debian[*]}" >"$tools/debian/.whole"
  else
    echo "apt is not installed, so ${from_debian[*]} are used only if they are on PATH" >&2
  fi
fi
