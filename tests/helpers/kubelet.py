"""A stand-in for the kubelet, which runs pods in this machine's Docker. The real one would change the machine's sysctls.

It follows Kubernetes 1.34 in what dayzero relies on: the expansion of `$(NAME)`, the reasons for which a container
waits, SIGTERM to the first process alone, and the `v5.channel.k8s.io` protocol of `exec`. A pod has no network.
"""

import asyncio
import base64
import contextlib
import datetime
import json
import re
import threading
import time

import docker.errors
from aiohttp import web
from docker.types import Mount

from builder.oci.reference import parse_reference
from builder.support.errors import DayzeroError
from builder.support.progress import Progress
from tests.helpers.tools import free_port, tool

_STDIN, _STDOUT, _STDERR, _STATUS, _CLOSE = 0, 1, 2, 3, 255
GPUS = "amd.com/gpu"


class CannotStart(Exception):
    pass


def expanded(text, variables):
    return re.sub(
        r"\$\$|\$\(([^)]*)\)", lambda found: "$" if found[0] == "$$" else variables.get(found[1], found[0]), text
    )


def _now():
    return datetime.datetime.now(datetime.timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ")


class Kubelet:
    """It stands for some nodes of eight GPUs. A pod with GPUs sees the `driver` folders, as it would amdgpu's."""

    def __init__(self, namespace, sandbox, folder, driver):
        self.namespace = namespace
        self.request = namespace.cluster.request
        self.sandbox = sandbox
        self.folder = folder
        self.driver = driver
        self.port = free_port()
        self.nodes = []
        self.started = []  # each pod that has run, as it was specified
        self.lost = set()  # nodes that have stopped answering
        self._states = {}

    def add_node(self):
        name = f"{self.namespace.name}-node-{len(self.nodes)}"
        self.request("POST", "/api/v1/nodes", {"metadata": {"name": name, "labels": {"kubernetes.io/hostname": name}}})
        self.nodes.append(name)
        self._report_node(name)
        return name

    def _report_node(self, name):
        resources = {"cpu": "64", "memory": "512Gi", "pods": "100", GPUS: "8"}
        status = {
            "capacity": resources,
            "allocatable": resources,
            "conditions": [{"type": "Ready", "status": "True", "lastHeartbeatTime": _now()}],
            "addresses": [{"type": "InternalIP", "address": "127.0.0.1"}],
            "daemonEndpoints": {"kubeletEndpoint": {"Port": self.port}},
        }
        self.request("PATCH", f"/api/v1/nodes/{name}/status", {"status": status})

    def _secret(self, name):
        if not (secret := self.request("GET", f"{self.namespace.core}/secrets/{name}")):
            raise CannotStart("CreateContainerConfigError", f'secret "{name}" not found')
        return {key: base64.b64decode(value).decode() for key, value in secret["data"].items()}

    def _folder_of(self, pod, volume):
        if claim := volume.get("persistentVolumeClaim"):
            bound = self.request("GET", f"{self.namespace.core}/persistentvolumeclaims/{claim['claimName']}")
            return self.request("GET", f"/api/v1/persistentvolumes/{bound['spec']['volumeName']}")["spec"]["hostPath"][
                "path"
            ]
        folder = self.folder / pod["metadata"]["name"] / volume["name"]
        folder.mkdir(parents=True, exist_ok=True)
        folder.chmod(0o777)
        for key, value in (self._secret(volume["secret"]["secretName"]) if "secret" in volume else {}).items():
            (folder / key).write_text(value)
        return str(folder)

    def _start(self, pod):
        api = self.sandbox.api
        [container] = pod["spec"]["containers"]
        try:
            if not self.sandbox.engine.inspect(container["image"]):
                self.sandbox.engine.pull(parse_reference(container["image"]), Progress())
        except DayzeroError as error:
            raise CannotStart("ErrImagePull", error.message) from error
        env = {}
        for source in container.get("envFrom", []):
            env |= self._secret(source["secretRef"]["name"])
        for variable in container["env"]:
            env[variable["name"]] = expanded(variable.get("value", ""), env)
        volumes = {volume["name"]: volume for volume in pod["spec"]["volumes"]}
        mounts = []
        for mount in container["volumeMounts"]:
            source = f"{self._folder_of(pod, volumes[mount['name']])}/{mount.get('subPath', '')}"
            mounts.append(Mount(mount["mountPath"], source, "bind", mount.get("readOnly", False)))
        if GPUS in container["resources"].get("limits", {}):
            mounts += [Mount(str(folder), str(folder), "bind", read_only=True) for folder in self.driver]
        security = container["securityContext"]
        host_config = api.create_host_config(
            mounts=mounts,
            network_mode="none",
            cap_drop=security["capabilities"]["drop"],
            cap_add=security["capabilities"]["add"],
        )
        api.create_container(
            container["image"],
            name=pod["metadata"]["name"],
            entrypoint=[expanded(word, env) for word in container["command"]],
            environment=env,
            working_dir=container.get("workingDir"),
            user=security.get("runAsUser"),
            host_config=host_config,
        )
        api.start(pod["metadata"]["name"])
        self.started.append(pod)

    def _report(self, pod, phase, state):
        name = pod["metadata"]["name"]
        if self._states.get(name) != (phase, state):
            self._states[name] = (phase, state)
            [container] = pod["spec"]["containers"]
            status = {
                "name": container["name"],
                "image": container["image"],
                "state": state,
                "ready": phase == "Running",
            }
            self.request(
                "PATCH",
                f"{self.namespace.core}/pods/{name}/status",
                {"status": {"phase": phase, "containerStatuses": [status]}},
            )

    def _sync(self, pod):
        api = self.sandbox.api
        name = pod["metadata"]["name"]
        phase = self._states.get(name, (None,))[0]
        is_deleted = "deletionTimestamp" in pod["metadata"]
        if phase is None and not is_deleted:
            try:
                self._start(pod)
                self._report(pod, "Running", {"running": {"startedAt": _now()}})
            except CannotStart as error:
                self._report(pod, "Pending", {"waiting": {"reason": error.args[0], "message": error.args[1]}})
            except docker.errors.APIError as error:
                self._report(pod, "Pending", {"waiting": {"reason": "CreateContainerError", "message": str(error)}})
        if phase == "Running":
            if is_deleted:
                api.stop(name, pod["spec"]["terminationGracePeriodSeconds"])
            if not (state := api.inspect_container(name)["State"])["Running"]:
                ended = {"exitCode": state["ExitCode"], "reason": "Error" if state["ExitCode"] else "Completed"}
                self._report(pod, "Failed" if state["ExitCode"] else "Succeeded", {"terminated": ended})
        if is_deleted and phase != "Deleted":
            with contextlib.suppress(docker.errors.NotFound):
                api.remove_container(name, force=True)
            self._states[name] = ("Deleted", None)
            self.request("DELETE", f"{self.namespace.core}/pods/{name}", {"gracePeriodSeconds": 0})

    def sync_until(self, stopped):
        reported = time.monotonic()
        while not stopped.wait(0.2):
            answering = [node for node in self.nodes if node not in self.lost]
            for pod in self.namespace.pods():
                if pod["spec"].get("nodeName") in answering:
                    self._sync(pod)
            if time.monotonic() - reported > 10:
                reported = time.monotonic()
                for node in answering:
                    self._report_node(node)

    async def exec(self, request):
        name = request.match_info["pod"]
        [pod] = [each for each in self.started if each["metadata"]["name"] == name]
        if pod["spec"]["nodeName"] in self.lost:
            raise web.HTTPBadGateway
        socket = web.WebSocketResponse(protocols=["v5.channel.k8s.io"])
        await socket.prepare(request)
        pipe = asyncio.subprocess.PIPE
        command = [tool("docker"), "--host", self.sandbox.host, "exec", "-i", name, *request.query.getall("command")]
        running = await asyncio.create_subprocess_exec(*command, stdin=pipe, stdout=pipe, stderr=pipe)

        async def receive():
            async for message in socket:
                if message.data[0] == _STDIN:
                    running.stdin.write(message.data[1:])
                elif message.data[0] == _CLOSE:
                    running.stdin.close()
            running.stdin.close()

        async def send(channel, stream):
            while data := await stream.read(1 << 15):
                if pod["spec"]["nodeName"] not in self.lost:
                    with contextlib.suppress(ConnectionError):
                        await socket.send_bytes(bytes([channel]) + data)

        receiving = asyncio.create_task(receive())
        await asyncio.gather(send(_STDOUT, running.stdout), send(_STDERR, running.stderr))
        status = {"status": "Success"}
        if code := await running.wait():
            causes = [{"reason": "ExitCode", "message": str(code)}]
            status = {"status": "Failure", "reason": "NonZeroExitCode", "details": {"causes": causes}}
        with contextlib.suppress(ConnectionError):
            await socket.send_bytes(bytes([_STATUS]) + json.dumps(status).encode())
        await socket.close()
        await receiving
        return socket

    async def serve_until(self, stopped):
        application = web.Application(handler_args={"max_line_size": 1 << 16})
        application.router.add_get("/exec/{namespace}/{pod}/{container}", self.exec)
        server = web.AppRunner(application, shutdown_timeout=1)
        await server.setup()
        await web.TCPSite(server, "127.0.0.1", self.port, ssl_context=self.namespace.cluster.tls).start()
        while not stopped.is_set():
            await asyncio.sleep(0.1)
        await server.cleanup()


@contextlib.contextmanager
def stand_in_kubelet(namespace, sandbox, folder, driver=()):
    kubelet = Kubelet(namespace, sandbox, folder, driver)
    stopped = threading.Event()
    threads = [
        threading.Thread(target=kubelet.sync_until, args=(stopped,)),
        threading.Thread(target=lambda: asyncio.run(kubelet.serve_until(stopped))),
    ]
    for thread in threads:
        thread.start()
    try:
        yield kubelet
    finally:
        stopped.set()
        for thread in threads:
            thread.join()
        for node in kubelet.nodes:
            kubelet.request("DELETE", f"/api/v1/nodes/{node}")
        for pod in kubelet.started:
            with contextlib.suppress(docker.errors.NotFound):
                sandbox.api.remove_container(pod["metadata"]["name"], force=True)
