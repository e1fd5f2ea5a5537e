"""SLSA provenance and a CycloneDX SBOM, made from what the image records. Neither holds a time or a path."""

import base64
from typing import Any

from packaging.utils import canonicalize_name

from builder.image.contents.image_recipe import recipe_in
from builder.image.labels import BASE_DIGEST_LABEL
from builder.image.recorded import ImageRecord, table_hash
from builder.oci.referrers import Attachment
from builder.recipe.upstreams import UPSTREAMS
from builder.release.attached import PROVENANCE_TYPE, SBOM_TYPE
from builder.release.base_checks import BaseDocuments
from builder.support.files import hex_of, readable_json, sha256

_LICENCES = {"sglang": "Apache-2.0", "aiter": "MIT"}


def _components(recorded: ImageRecord) -> list[dict[str, Any]]:
    return [each for kind, record in recipe_in(recorded) for each in kind.components(record)]


def provenance(recorded: ImageRecord, repository: str, base: BaseDocuments) -> Attachment:
    image = recorded.image
    inputs: list[dict[str, Any]] = []
    # With the base's manifest and config here, a verifier need not reach the base's registry.
    if base_digest := image.labels.get(BASE_DIGEST_LABEL):
        content = {"content": base64.b64encode(base.manifest).decode()} if base.manifest else {}
        inputs.append({"name": "base", "digest": {"sha256": hex_of(base_digest)}, **content})
    if base.config:
        content = {"content": base64.b64encode(base.config).decode()}
        inputs.append({"name": "base config", "digest": {"sha256": sha256(base.config)}, **content})
    for name, upstream in UPSTREAMS.items():
        commit, release, git = (recorded.label(f"{name}.{part}") for part in ("commit", "release", "git"))
        if commit:
            inputs.append({"name": name, "digest": {"gitCommit": commit}, **({"uri": f"git+{git}"} if git else {})})
        if release:
            inputs.append({"name": name, "uri": f"pkg:pypi/{upstream.distribution}@{release}"})
    inputs += [
        {"name": f"patches/{p['upstream']}/{p['name']}", "digest": {"sha256": p["sha256"]}}
        for p in recorded.listed("patches")
    ]
    inputs += [{"name": table["name"], "digest": {"sha256": table_hash(table)}} for table in recorded.listed("tables")]
    for each in _components(recorded):
        digest = {"digest": {"sha256": each["hashes"][0]["content"]}} if "hashes" in each else {}
        if digest:
            inputs.append({"name": each["name"], **digest, **({"uri": each["purl"]} if "purl" in each else {})})
    definition = {
        "buildType": f"urn:dayzero:build:{recorded.label('method')}:v1",
        "externalParameters": {name: recorded.label(name) for name in ("manifest", "model", "gpu", "kind")},
        "resolvedDependencies": inputs,
    }
    statement = {
        "_type": "https://in-toto.io/Statement/v1",
        "subject": [{"name": repository, "digest": {"sha256": hex_of(image.digest)}}],
        "predicateType": "https://slsa.dev/provenance/v1",
        "predicate": {"buildDefinition": definition, "runDetails": {"builder": {"id": "urn:dayzero:builder"}}},
    }
    return Attachment(PROVENANCE_TYPE, "provenance.json", readable_json(statement))


def sbom(recorded: ImageRecord, repository: str) -> Attachment:
    def hashes(content: str) -> list[dict[str, str]]:
        return [{"alg": "SHA-256", "content": content}]

    def described(patch: dict[str, Any]) -> dict[str, Any]:
        text = recorded.patch_text(patch)
        if text:
            diff = {
                "diff": {
                    "text": {
                        "contentType": "text/x-diff",
                        "encoding": "base64",
                        "content": base64.b64encode(text).decode(),
                    }
                }
            }
        else:
            diff = {}
        return {"type": "unofficial", **diff, "resolves": [{"type": "defect", "name": patch["name"]}]}

    stocks: list[dict[str, Any]] = [
        {
            "type": "library",
            "name": name,
            "version": recorded.version_of(name),
            "licenses": [{"license": {"id": licence}}],
        }
        for name, licence in _LICENCES.items()
    ]
    stocks += _components(recorded)
    patched = {canonicalize_name(patch["upstream"]) for patch in recorded.listed("patches")}
    stocks += [{"type": "library", "name": name} for name in sorted(patched - {stock["name"] for stock in stocks})]
    components = []
    for stock in stocks:
        patches = [
            described(p) for p in recorded.listed("patches") if canonicalize_name(p["upstream"]) == stock["name"]
        ]
        components.append({**stock, "pedigree": {"ancestors": [stock], "patches": patches}} if patches else stock)
    components += [
        {"type": "data", "name": table["name"], "hashes": hashes(table_hash(table))}
        for table in recorded.listed("tables")
    ]
    files = recorded.document("contents.json").get("files", ())
    components += [
        {"type": "file", "name": file["path"], "hashes": hashes(file["after"])} for file in files if file["after"]
    ]
    subject = {"type": "container", "name": repository, "hashes": hashes(hex_of(recorded.image.digest))}
    document = {
        "bomFormat": "CycloneDX",
        "specVersion": "1.6",
        "version": 1,
        "metadata": {"component": subject},
        "components": components,
    }
    return Attachment(SBOM_TYPE, "sbom.json", readable_json(document))


def subject_of(artifact_type: str, document: dict[str, Any]) -> str:
    """The image digest that a document speaks of."""
    if artifact_type == PROVENANCE_TYPE:
        return f"sha256:{document['subject'][0]['digest']['sha256']}"
    if artifact_type == SBOM_TYPE:
        return f"sha256:{document['metadata']['component']['hashes'][0]['content']}"
    return str(document["image_digest"])
