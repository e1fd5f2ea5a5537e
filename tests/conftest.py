import os
import shutil

import pytest

from builder.gate.workload import ON_A_GPU
from builder.proofs.toolchain import set_up_toolchain
from builder.runners.gpu_memory import VISIBLE_DEVICES
from builder.support.cache import Cache
from builder.support.context import Context
from builder.support.errors import Unavailable
from tests.helpers import dry_runs, releases
from tests.helpers.cli import dayzero
from tests.helpers.docker_engine import sandbox
from tests.helpers.engine import fake_engine
from tests.helpers.gpus import use_idle_gpu
from tests.helpers.registry import real_registry
from tests.helpers.repos import write_files
from tests.helpers.runnable import Buildah, python_layer
from tests.helpers.scripted_clock import use_scripted_clock
from tests.helpers.scripted_image import runnable_layout, scripted_base
from tests.helpers.tools import lacking
from tests.helpers.toy import Toy


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "docker" in item.fixturenames:
            item.add_marker(pytest.mark.engine)
        if not {"docker", "registry"}.isdisjoint(item.fixturenames):
            item.add_marker(pytest.mark.outside)
    # The longest start first, so that no worker is left with one at the end.
    items.sort(key=lambda item: (item.path.parent.name != "e2e", item.path.parent.name != "ship"))


def pytest_sessionfinish(session):
    if not hasattr(session.config, "workerinput"):  # until all have ended, another worker may be using it
        shutil.rmtree(releases.SHARED_CACHE / "work", ignore_errors=True)


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """No test sees the user's cache, logins or engine, and git can reach only this machine."""
    for name in list(os.environ):
        if name.startswith("DAYZERO_") and not name.startswith("DAYZERO_TEST_"):
            monkeypatch.delenv(name)
    for name in ("REGISTRY_AUTH_FILE", "XDG_RUNTIME_DIR", "CONTAINER_HOST", *VISIBLE_DEVICES):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("DAYZERO_CACHE", str(tmp_path / "cache"))
    write_files(tmp_path, {"docker/config.json": "{}"})
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path / "docker"))
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/no-engine")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "models"))
    for name in ("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("GIT_ALLOW_PROTOCOL", "file:http")
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    monkeypatch.chdir(tmp_path)
    yield
    monkeypatch.undo()
    shutil.rmtree(tmp_path, ignore_errors=True)  # real source trees add up


@pytest.fixture(autouse=True)
def scripted_clock(monkeypatch):
    use_scripted_clock(monkeypatch)


@pytest.fixture(autouse=True)
def few_open_ended_prompts(monkeypatch):
    """The scripted model has no noise, so a few replies show as much as many."""
    monkeypatch.setattr("builder.gate.workload.ON_A_GPU", ON_A_GPU._replace(singly=1, batched=3, sampled=6))


@pytest.fixture
def context(tmp_path):
    return Context(Cache(tmp_path / "cache"))


@pytest.fixture
def toy(tmp_path, request):
    if "docker" in request.fixturenames:
        docker = request.getfixturevalue("docker")
        return Toy(tmp_path, docker.name, docker.labels)
    return Toy(tmp_path)


@pytest.fixture
def registry(tmp_path):
    with real_registry(tmp_path / "registry") as server:
        yield server


@pytest.fixture
def stand_in_engine(monkeypatch):
    with fake_engine() as server:
        monkeypatch.setenv("DOCKER_HOST", server.host)
        yield server


@pytest.fixture
def docker(tmp_path, monkeypatch):
    """The machine's own engine."""
    with sandbox(tmp_path / "cache") as share:
        monkeypatch.setenv("DOCKER_HOST", share.host)
        yield share
        assert share.containers() == [], "a container was left behind"


@pytest.fixture(scope="session")
def python_in_docker(python_rootfs, tmp_path_factory):
    """The layer with Python, which the engine keeps meanwhile so that no test waits for it to load."""
    folder = tmp_path_factory.mktemp("python")
    with sandbox(folder / "cache") as share:
        share.load(runnable_layout(folder / "layout", python_rootfs, [], share.labels))
        yield python_rootfs


@pytest.fixture
def scripted_toy(toy, docker, python_in_docker):
    """The toy recipe, on a base whose containers run the scripted server."""
    toy.base = scripted_base(toy.folder / "scripted", python_in_docker, docker.labels)
    toy.set(base={"image": toy.base})
    return toy


@pytest.fixture
def buildah(tmp_path, monkeypatch):
    program = Buildah(tmp_path / "buildah")
    monkeypatch.setenv("PATH", f"{program.bin}{os.pathsep}{os.environ['PATH']}")
    return program


@pytest.fixture(scope="session")
def python_rootfs(tmp_path_factory):
    return python_layer(tmp_path_factory.mktemp("rootfs"))


@pytest.fixture
def shipped(tmp_path, monkeypatch):
    """A copy of the shipped workspace as the current folder, with the real 0.5.14 wheel in a mirror."""
    dayzero("init", tmp_path / "shipped")
    monkeypatch.setenv("DAYZERO_MIRROR", str(releases.mirror_of(tmp_path / "mirror", "0.5.14")))
    monkeypatch.chdir(tmp_path / "shipped")
    return tmp_path / "shipped"


@pytest.fixture
def with_a_dry_run(shipped, tmp_path, monkeypatch):
    """The shipped workspace, with the environment for a dry run of 0.5.14."""
    for name, value in dry_runs.settings_for(tmp_path / "wheels", "0.5.14").items():
        monkeypatch.setenv(name, value)
    dry_runs.make_environment("0.5.14")
    return shipped


@pytest.fixture
def real_releases(shipped, monkeypatch):
    """The shipped workspace with a cache that outlives the test, since compilers and verdicts are slow to make."""
    monkeypatch.setenv("DAYZERO_CACHE", str(releases.SHARED_CACHE))
    for release in ("0.5.14", "0.5.15", "0.5.17"):
        releases.sglang_wheel(release)
        releases.CONTEXT.cache.remember("wheel", releases.release_key(release), vars(releases.WHEELS[release]))
    try:
        set_up_toolchain(releases.CONTEXT)
    except Unavailable as error:
        lacking(error.message)
    return shipped


@pytest.fixture
def amd_gpu(tmp_path, monkeypatch):
    use_idle_gpu(tmp_path, monkeypatch)


@pytest.fixture
def no_gpu(tmp_path, monkeypatch):
    monkeypatch.setattr("builder.runners.gpus.KFD_TOPOLOGY", tmp_path / "no-kfd")
