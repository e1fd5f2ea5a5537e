"""An engine's volumes for compiled kernels."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

import docker.errors

from builder.oci.engine.client import Engine
from builder.runners.interface import lost_if_unreachable
from builder.runners.kernel_caches import KernelCaches
from builder.support.errors import Unavailable
from builder.support.files import content_key

LABEL = "dayzero.kernels"
KEPT_VOLUMES = 4  # or a bisection would leave one for each candidate


@contextmanager
def kernel_volume(engine: Engine, caches: KernelCaches) -> Iterator[str]:
    """A volume of this image's that no other job uses. The label tells ours from those of the node's other users."""
    owner = content_key(str(caches.cache.root))[:12]
    with caches.claim(engine.host) as store:
        name = f"dayzero-kernels-{owner}-{store}"
        with lost_if_unreachable(), engine.failing_as(Unavailable, "make a volume for compiled kernels"):
            engine.api.create_volume(name, labels={LABEL: owner})
            ours = engine.api.volumes(filters={"label": f"{LABEL}={owner}"})["Volumes"] or []
            others = sorted((each["CreatedAt"], each["Name"]) for each in ours if each["Name"] != name)
            for _, old in others[: 1 - KEPT_VOLUMES]:
                with suppress(docker.errors.APIError):  # it is in use
                    engine.api.remove_volume(old)
        yield name
