"""The files that come with dayzero. A workspace that lacks one of the checks or figures gets ours."""

from pathlib import Path

CHECKS_FOLDER = "patches/checks"
_PACKAGE = Path(__file__).resolve().parent.parent


def shipped_root() -> Path:
    """Where our own recipes are: inside the installed package, or at the top of a checkout."""
    installed = _PACKAGE / "_workspace"
    return installed if installed.is_dir() else _PACKAGE.parent


def check_files(own: Path | None) -> dict[str, Path]:
    """The file of each GPU check by its name: ours, and those of a workspace's folder, which replace ours."""
    folders = filter(None, [shipped_root() / CHECKS_FOLDER, own])
    return dict(sorted({file.stem: file for folder in folders for file in folder.glob("[!_.]*.py")}.items()))
