"""The user's own pod template: reading it, and laying it over ours."""

import json
from pathlib import Path
from typing import Any

import yaml
from msgspec import Struct, field

from builder.runners.container_settings import GPU_RESOURCE
from builder.support.errors import BadInput
from builder.support.files import MB, read_utf8
from builder.support.formats import Section, as_written
from builder.support.secrets import has_url_credentials, tokens_in

MAX_BYTES = MB
MAX_DEPTH = 32
MAX_VALUES = 20_000
CONTAINER = "sglang"
Document = dict[str, Any]
_FORM = "give a Pod or a PodTemplate, or only `metadata` and `spec`"
# The lists that are merged, each with the key by which an item of the user's replaces ours. Other lists are joined.
_MERGE_KEYS = {"env": "name", "volumes": "name", "volumeMounts": "mountPath", "imagePullSecrets": "name"}


class _Named(Struct):
    name: str


class _Mount(Struct, rename="camel"):
    mount_path: str


class _Resources(Struct):
    limits: dict[str, Any] = {}
    requests: dict[str, Any] = {}


class _Container(Struct, rename="camel"):
    env: list[_Named] = []
    volume_mounts: list[_Mount] = []
    resources: _Resources = field(default_factory=_Resources)


class _Spec(Struct, rename="camel"):
    containers: list[_Container] = []
    volumes: list[_Named] = []
    image_pull_secrets: list[_Named] = []


class _Metadata(Struct):
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}


class _Template(Section):
    """The parts that dayzero looks at. The API server judges the rest."""

    metadata: _Metadata = field(default_factory=_Metadata)
    spec: _Spec = field(default_factory=_Spec)


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """PyYAML would keep the last of two, and drop the other in silence."""
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def _check_size(document: object, path: Path) -> None:
    """Aliases let a small file stand for a huge one."""
    waiting = [(document, 0)]
    for _ in range(MAX_VALUES):
        if not waiting:
            return
        value, depth = waiting.pop()
        if depth > MAX_DEPTH:
            break
        if isinstance(value, dict):
            value = list(value.values())
        if isinstance(value, list):
            waiting += [(item, depth + 1) for item in value]
    raise BadInput(f"{path} has over {MAX_VALUES} values or {MAX_DEPTH} levels", hint=_FORM)


def _without_nulls(value: Any) -> Any:
    """To Kubernetes, a key with no value is one that is absent."""
    if isinstance(value, dict):
        return {str(key): _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return list(map(_without_nulls, value))
    return value if isinstance(value, str | int | float | None) else str(value)


def _only_document(path: Path) -> Document:
    text = read_utf8(path, MAX_BYTES)
    if has_url_credentials(text) or any(tokens_in(text)):
        raise BadInput(f"{path} holds a credential", hint="put it into a Secret, and name that with --kube-secret")
    try:
        documents = [each for each in yaml.load_all(text, _Loader) if each is not None]
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise BadInput(f"{path}, line {line}: it is not valid YAML: {error.problem}", hint=_FORM) from error
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise BadInput(f"{path} is not valid YAML: {error}", hint=_FORM) from error
    if len(documents) != 1 or not isinstance(documents[0], dict):
        raise BadInput(f"{path} does not hold exactly one pod template", hint=_FORM)
    _check_size(documents[0], path)
    document: Document = _without_nulls(documents[0])
    return document


def _refuse_what_is_ours(template: Document, checked: _Template, path: Path) -> None:
    spec = template.get("spec", {})
    if len(checked.spec.containers) > 1:
        raise BadInput(
            f"{path} has several containers, and the others would hold the GPUs after sglang's has ended",
            hint="make them sidecars: `initContainers` with `restartPolicy: Always`",
        )
    if spec.get("hostNetwork"):
        raise BadInput(f"{path} sets hostNetwork, which would open the server to the node", hint="leave it out")
    ours = [key for key in ("restartPolicy",) if key in spec]
    for container, typed in zip(spec.get("containers", []), checked.spec.containers, strict=True):
        ours += [key for key in ("image", "command", "args", "workingDir") if key in container]
        vendor = GPU_RESOURCE.partition("/")[0]
        ours += [name for name in {**typed.resources.limits, **typed.resources.requests} if name.startswith(vendor)]
    if ours:
        raise BadInput(f"{path} sets {', '.join(ours)}, which dayzero sets itself", hint="leave that out")


def read_pod_template(path: Path) -> str:
    """As JSON, with only its `metadata` and `spec`."""
    template = _only_document(path)
    kind = template.pop("kind", "Pod")
    for key in ("apiVersion", "status"):  # as `kubectl get` writes them
        template.pop(key, None)
    if kind == "PodTemplate":
        template = template.get("template", {})
    elif kind != "Pod":
        raise BadInput(f"{path} holds a {kind}", hint=_FORM)
    checked = as_written(template, _Template, path)
    _refuse_what_is_ours(template, checked, path)
    metadata = {"labels": checked.metadata.labels, "annotations": checked.metadata.annotations}
    spec = template.get("spec", {})
    if containers := spec.pop("containers", None):
        spec["containers"] = [{**containers[0], "name": CONTAINER}]
    return json.dumps({"metadata": {key: value for key, value in metadata.items() if value}, "spec": spec})


def merged(ours: Any, theirs: Any, key: str = "") -> Any:
    if isinstance(ours, dict) and isinstance(theirs, dict):
        return {**ours, **{name: merged(ours.get(name), value, name) for name, value in theirs.items()}}
    if not (isinstance(ours, list) and isinstance(theirs, list)) or key == "add":  # capabilities can be given up
        return theirs
    if key == "containers":
        return [merged(ours[0], theirs[0])]
    if merge_key := _MERGE_KEYS.get(key):
        return list({item[merge_key]: item for item in [*ours, *theirs]}.values())
    return [*ours, *(item for item in theirs if item not in ours)]
