"""Thin sessions over the `dayzero` command. Arguments after `--` are passed on."""

import hashlib
from pathlib import Path

import nox

nox.options.sessions = ["lint", "tests"]
nox.options.reuse_venv = "yes"

CONSTRAINTS = ".ci/constraints.txt"
QUICK = "quick and not (upstream or outside or long)"


def install(session: nox.Session, extra: str = "") -> None:
    """Install the project, unless this environment already has these very requirements."""
    wanted = hashlib.sha256(Path("pyproject.toml").read_bytes() + Path(CONSTRAINTS).read_bytes()).hexdigest()
    stamp = session.cache_dir.parent / session.name / "installed"
    if session.venv_backend != "none" and not (stamp.is_file() and stamp.read_text() == wanted):
        session.install("--constraint", CONSTRAINTS, "--editable", f".[{extra}]" if extra else ".")
        if stamp.parent.is_dir():
            stamp.write_text(wanted)


def dayzero(session: nox.Session, command: str, *default_arguments: str, always: tuple[str, ...] = ()) -> None:
    install(session)
    session.run("dayzero", command, *(session.posargs or default_arguments), *always)


@nox.session
def build(session: nox.Session) -> None:
    """Build the image; with no arguments, as much of it as this machine allows."""
    dayzero(session, "build", "--partial", always=("--smoke",))


@nox.session
def smoke(session: nox.Session) -> None:
    """Run the GPU gate on the latest build."""
    dayzero(session, "smoke")


@nox.session
def rebase(session: nox.Session) -> None:
    """Move the pins and carry the patches; with no arguments, to the newest sglang release."""
    dayzero(session, "rebase", "--sglang", "latest")


@nox.session
def publish(session: nox.Session) -> None:
    """Push the latest build with its evidence: nox -s publish -- REGISTRY/NAME [--candidate]."""
    dayzero(session, "publish")


@nox.session
def ship(session: nox.Session) -> None:
    """The GPU day, from the dry run to a release: nox -s ship -- REGISTRY/NAME [--dry-run]."""
    dayzero(session, "ship")


@nox.session
def quantize(session: nox.Session) -> None:
    """Make an MXFP4 checkpoint: nox -s quantize -- MODEL --out DIR."""
    dayzero(session, "quantize")


@nox.session
def bisect(session: nox.Session) -> None:
    """Find the change behind a regression: nox -s bisect -- --good A --bad B --run CMD."""
    dayzero(session, "bisect")


@nox.session
def demo(session: nox.Session) -> None:
    """Build, gate and publish in Docker, with a small model speculating on the CPU: nox -s demo [-- 0.5.23]."""
    install(session, "test")
    session.run("bash", "tests/setup-tools.sh", external=True)
    session.run("python", "-m", "tests.demo", *session.posargs)


@nox.session
def unit(session: nox.Session) -> None:
    """Run the quick tests, which need no network and no program but git."""
    install(session, "unit")
    # A test that reaches for a tool or a release fails here.
    no_tools = str(session.cache_dir.absolute() / "no-tools")
    nothing = {"DAYZERO_TEST_TOOLS": no_tools, "DAYZERO_TEST_REQUIRE_TOOLS": "1", "PIP_NO_INDEX": "1"}
    # The other files are not even imported, since they need packages that this session lacks.
    files = [file for file in sorted(Path("tests").rglob("test_*.py")) if b"pytest.mark.quick" in file.read_bytes()]
    session.run("pytest", "--numprocesses=2", "-m", QUICK, *files, *session.posargs, env=nothing)


@nox.session
def tests(session: nox.Session) -> None:
    """Set up the outside tools that the tests use, and run the tests."""
    install(session, "test")
    session.run("bash", "tests/setup-tools.sh", external=True)
    # Many tests wait for a server, so three workers keep two cores busy.
    session.run("pytest", *(session.posargs or ["--numprocesses=3", "--dist=loadfile", "--no-loadscope-reorder"]))


@nox.session
def benchmark(session: nox.Session) -> None:
    """Measure speed and memory against the targets and other tools; name benchmarks to run only those."""
    install(session, "test")
    session.run("bash", "tests/setup-tools.sh", external=True)
    session.run("python", "-m", "tests.benchmarks", *session.posargs)


@nox.session
def lint(session: nox.Session) -> None:
    """Check style, types and the direction of imports."""
    install(session, "lint")
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("mypy")
    session.run("lint-imports")
