"""Importing an image for pyxis once, where it would import tens of gigabytes for every job."""

import os
from pathlib import Path

from builder.oci.reference import RegistryReference
from builder.runners.interface import Job, JobLost, Runner, last_lines
from builder.runners.slurm_containers import enroot_name
from builder.support.context import Context
from builder.support.files import hex_of


def squashfs_of(image: RegistryReference, runner: Runner, context: Context) -> Path:
    """The cached squashfs file of an image that is named by digest. `runner` runs jobs outside any container."""
    assert image.digest
    cache = context.cache
    path = cache.new_entry("images", f"{hex_of(image.digest)}.sqsh")
    with cache.lock(path.name):
        if not path.is_file():
            with cache.scratch() as folder:
                # On a node: login nodes often lack enroot, and the memory for it.
                command = ["enroot", "import", "--output", "image.sqsh", f"docker://{enroot_name(image)}"]
                job = Job(command, folder, folder / "import.log", gpus=1)
                with context.progress.task(f"importing {image}, once"), runner.start(job) as running:
                    status = running.wait()
                if status != 0 or "image.sqsh" not in os.listdir(folder):  # a listing sees past NFS's cache
                    raise JobLost(
                        f"enroot could not import {image}",
                        details=last_lines(job.log, 3),
                        hint="check that the nodes can pull the image, and the free space in the cache",
                    )
                path.parent.mkdir(exist_ok=True)
                (folder / "image.sqsh").rename(path)
        os.utime(path)  # `clean` goes by last use
    return path
