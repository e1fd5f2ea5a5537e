"""Docker, Podman and buildah."""
