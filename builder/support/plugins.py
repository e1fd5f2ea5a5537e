"""The kinds of content and of runner. Each is one module and one line here, and is imported when it is first used."""

from pkgutil import resolve_name
from typing import Any

# A subclass of builder.image.contents.kind.ContentKind. If it has settings, its name here is their key in a manifest.
CONTENT_KINDS = {
    "patches": "builder.image.contents.patches:Patches",
    "tuned-tables": "builder.image.contents.tuned_tables:TunedTables",
    "serve-profiles": "builder.image.contents.serve_profiles:ServeProfiles",
    "scripts": "builder.image.contents.scripts:Scripts",
    "gpu-checks": "builder.image.contents.gpu_checks:GpuChecks",
    # Each of these has a layer of its own, and they lie in this order.
    "python": "builder.image.contents.python_packages:PythonPackages",
    "aiter-overlay": "builder.image.contents.overlay:Overlay",
    "sglang-overlay": "builder.image.contents.overlay:Overlay",
    "files": "builder.image.contents.files:PlainFiles",
    "kernels": "builder.image.kernels.kind:Kernels",
}

# A subclass of builder.runners.site.Site, under the word that --runner takes.
RUNNERS = {
    "engine": "builder.runners.engine_site:EngineSite",
    "kubernetes": "builder.runners.kubernetes.site:KubernetesSite",
    "local": "builder.runners.local_site:LocalSite",
    "slurm": "builder.runners.slurm_site:SlurmSite",
}


def content_kind(name: str) -> Any:
    return resolve_name(CONTENT_KINDS[name])(name)


def runner_class(name: str) -> Any:
    return resolve_name(RUNNERS[name])
