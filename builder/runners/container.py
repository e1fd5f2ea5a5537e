"""Jobs as containers with the AMD GPUs, through the docker SDK, on this machine or over ssh."""

import io
import os
import sys
import tarfile
import threading
import time
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

import docker.errors
from docker.types import Mount

from builder.oci.engine.client import Engine
from builder.oci.engine.connection import SDK_ERRORS
from builder.runners.container_settings import HUB_CACHE, MODEL_CACHE, SERVER_PORT, engine_settings
from builder.runners.file_owners import node_time, return_to_owners
from builder.runners.gpu_memory import VISIBLE_DEVICES
from builder.runners.hidden_key import with_hidden_key
from builder.runners.interface import OWN_WARNING, Job, JobLost, Running, filled, lost_if_unreachable
from builder.runners.kernel_caches import KERNELS_AT, KernelCaches, packing, with_kernels_in
from builder.runners.kernel_volumes import kernel_volume
from builder.runners.mounts import locate
from builder.runners.nodes import Node, shell_of
from builder.support.errors import BadInput, Unavailable
from builder.support.files import write_atomic
from builder.support.lifelines import tied

_LOG_LAG_SECONDS = 0.3
_FETCH_SECONDS = 30
_REMOVAL_SECONDS = 600
_CREATION_SECONDS = 120
WORK_FOLDER = "/dayzero-work"
# They reach the container's environment and nothing else: no report and no log of ours.
_PASSED_ON = ("HF_TOKEN", "HF_ENDPOINT", "HF_HUB_OFFLINE", *VISIBLE_DEVICES)


def remove_container(engine: Engine, name: str) -> bool:
    """Returns once it is gone, and says whether it was there."""
    deadline = time.monotonic() + _REMOVAL_SECONDS
    was_there = False
    with engine.failing_as(Unavailable, f"remove the container {name}"):
        while True:
            try:
                engine.api.remove_container(name, v=True, force=True)
                return True
            except docker.errors.NotFound:
                return was_there
            except docker.errors.APIError as error:
                if error.status_code != 409 or time.monotonic() > deadline:  # 409: another thread is removing it
                    raise
            was_there = True
            time.sleep(0.1)


def _remove_orphan(host: str, name: str, image: str, since: str, *folders: str) -> None:
    """For the watcher. The engine goes on creating a container whose client has died, so it may be yet to appear."""
    engine = Engine(host)
    deadline = time.monotonic() + _CREATION_SECONDS
    while not remove_container(engine, name) and time.monotonic() < deadline:
        time.sleep(0.5)
    return_to_owners(engine, image, folders, int(since))


class ContainerRunner:
    """A remote engine cannot mount the job's folder, so it is sent there and the job's outputs are fetched."""

    def __init__(self, engine: Engine, node: Node, image: str, kernels: KernelCaches | None = None) -> None:
        self._engine = engine
        self._node = node
        self._image = image
        self._kernels = kernels

    def _reads(self, job: Job) -> tuple[list[Mount], list[str]]:
        """The mounts for what the job reads, and its command with those paths as the container has them."""
        real = {}
        sources = set()
        for path in map(str, job.reads):
            with lost_if_unreachable():
                found = locate(path, shell_of(self._engine.link))
            if found is None:
                where = self._engine.host if self._engine.link else "this machine"
                raise BadInput(f"there is no {path} on {where}", hint="give the folder's path there, or a hub id")
            real[path] = found.path
            sources.update(found.mounts)
        mounts = [Mount(source, source, "bind", read_only=True) for source in sorted(sources)]
        return mounts, [real.get(word, word) for word in filled(job.command, "0.0.0.0", SERVER_PORT)]

    def _create(self, job: Job, name: str, volume: str | None) -> None:
        api = self._engine.api
        node = self._node
        mounts, command = self._reads(job)
        env = {"PYTHONUNBUFFERED": "1"}
        if not job.is_isolated:
            env |= {variable: os.environ[variable] for variable in _PASSED_ON if variable in os.environ}
            mounts.append(Mount(MODEL_CACHE, node.model_cache, "bind"))
            env["HF_HOME"] = MODEL_CACHE
        if node.hub_cache and not job.is_isolated:
            mounts.append(Mount(HUB_CACHE, node.hub_cache, "bind"))
            env["HF_HUB_CACHE"] = HUB_CACHE
        if not self._engine.link:
            mounts.append(Mount(WORK_FOLDER, str(job.folder), "bind"))
        if volume:
            mounts.append(Mount(KERNELS_AT, volume))
            command = with_kernels_in(KERNELS_AT, command, job.start_with)
        host_config = api.create_host_config(
            network_mode="none" if job.is_isolated else None,
            mounts=mounts,
            port_bindings={SERVER_PORT: ("127.0.0.1",)} if job.serves else None,
            **engine_settings(has_gpus=bool(node.gpus), device_groups=node.device_groups),
        )
        if node.gpus and self._engine.is_podman:
            # `--group-add keep-groups`, which the API takes only in this form. With no root, /dev/kfd needs the user's groups.
            host_config["Annotations"] = {"run.oci.keep_original_groups": "1"}
        api.create_container(
            self._image,
            command[1:],
            name=name,
            entrypoint=command[:1],
            environment={**env, **job.env},
            working_dir=WORK_FOLDER,
            ports=[SERVER_PORT] if job.serves else None,
            host_config=host_config,
            labels={"dayzero.job": "1"},
        )
        if self._engine.link:
            packed = io.BytesIO()
            with tarfile.open(fileobj=packed, mode="w") as archive:
                archive.add(job.folder, WORK_FOLDER.lstrip("/"), recursive=not job.serves)
            api.put_archive(name, "/", packed.getvalue())

    def _written_folders(self, job: Job) -> list[str]:
        """The node's folders that the container may write to."""
        own_folder = None if self._engine.link else str(job.folder)
        return [folder for folder in (self._node.model_cache, self._node.hub_cache, own_folder) if folder]

    def _fetch_outputs(self, job: Job, name: str) -> None:
        for output in job.outputs if self._engine.link else ():
            with suppress(docker.errors.NotFound):
                packed = b"".join(self._engine.api.get_archive(name, f"{WORK_FOLDER}/{output}")[0])
                with tarfile.open(fileobj=io.BytesIO(packed)) as archive:
                    if (member := archive.next()) and member.isfile() and (content := archive.extractfile(member)):
                        write_atomic(job.folder / output, content.read())

    def _complete_log(self, job: Job, name: str) -> None:
        """A followed log can end short of the container's last lines, which hold the cause of a crash."""
        with lost_if_unreachable(), self._engine.failing_as(Unavailable, "read the container's log"):
            whole = self._engine.api.logs(name)
        with job.log.open("ab") as log:
            log.write(whole[log.tell() :])

    def _compiled(self, name: str, names_only: bool) -> bytes:
        api = self._engine.api
        with lost_if_unreachable(), self._engine.failing_as(Unavailable, "read what the server has compiled"):
            started = api.exec_create(name, packing(KERNELS_AT, names_only))["Id"]
            pieces = list(api.exec_start(started, stream=True, demux=True))
            status = api.exec_inspect(started)["ExitCode"]
        if status:
            complaint = b"".join(errors or b"" for _, errors in pieces).decode(errors="replace")
            raise JobLost("what the server has compiled cannot be read", details=complaint.splitlines()[-1:])
        return b"".join(output or b"" for output, _ in pieces)

    def _url(self, name: str) -> str:
        port = int(self._engine.api.port(name, SERVER_PORT)[0]["HostPort"])
        return f"http://127.0.0.1:{self._engine.link.forward(port) if self._engine.link else port}"

    @contextmanager
    def start(self, job: Job) -> Iterator[Running]:
        job = with_hidden_key(job)
        engine = self._engine
        name = f"dayzero-{uuid.uuid4().hex[:12]}"
        fetched = time.monotonic()
        creating = threading.Lock()
        stopped = threading.Event()

        def create(volume: str | None) -> None:
            with creating:
                if not stopped.is_set():
                    self._create(job, name, volume)

        def copy_log() -> None:
            with job.log.open("ab", buffering=0) as log, suppress(*SDK_ERRORS):  # it ends with the container
                for chunk in engine.api.logs(name, stream=True, follow=True):
                    log.write(chunk)

        def exit_code() -> int | None:
            nonlocal fetched
            with lost_if_unreachable(), engine.failing_as(Unavailable, "report on the container"):
                state = engine.api.inspect_container(name)["State"]
                if not state["Running"] or time.monotonic() - fetched > _FETCH_SECONDS:
                    self._fetch_outputs(job, name)
                    fetched = time.monotonic()
            if state["Running"]:
                return None
            copier.join(10)
            if not copier.is_alive():
                self._complete_log(job, name)
            return int(state["ExitCode"])

        def settle() -> None:
            time.sleep(_LOG_LAG_SECONDS)
            exit_code()

        def stop() -> None:
            """By name, so that an interrupt during creation is covered too."""
            with creating:  # a half-made container cannot be removed
                stopped.set()
            with lost_if_unreachable():
                try:
                    remove_container(engine, name)
                except Unavailable:  # it would keep the GPUs, so a broken connection is made anew
                    remove_container(Engine(engine.host), name)

        def return_files() -> None:
            try:
                return_to_owners(engine, self._image, folders, since)
            except Unavailable as error:  # the job's result still stands
                with job.log.open("a") as log:
                    log.write(f"\n{OWN_WARNING} {error.message}\n")

        folders = self._written_folders(job)
        with lost_if_unreachable():
            since = node_time(engine)
        job.log.write_bytes(b"")
        copier = threading.Thread(target=copy_log, daemon=True)
        with ExitStack() as stack:
            caches = self._kernels and self._kernels.of(job)
            volume = stack.enter_context(kernel_volume(engine, caches)) if caches else None
            stack.callback(return_files)
            if_we_die = [sys.executable, "-m", __name__, engine.host, name, self._image, str(since), *folders]
            stack.enter_context(tied(stop, if_we_die))
            advice = "check that /dev/kfd exists where the engine runs" if self._node.gpus else None
            with engine.failing_as(Unavailable, "start a container", advice):
                with ThreadPoolExecutor(1) as apart:  # where Ctrl-C cannot cut the request short
                    apart.submit(create, volume).result()
                engine.api.start(name)
                url = self._url(name) if job.serves and engine.api.port(name, SERVER_PORT) else None
            copier.start()
            yield Running(exit_code, url, settle, partial(self._compiled, name) if volume else None)


if __name__ == "__main__":
    _remove_orphan(*sys.argv[1:])
