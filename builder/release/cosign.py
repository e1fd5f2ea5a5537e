"""Signing and checking signatures, which cosign does."""

import os
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from builder.oci.credentials import IDENTITY_TOKEN_USER, find_credentials
from builder.oci.model import Descriptor
from builder.oci.reference import RegistryReference
from builder.oci.referrers import EVIDENCE_ANNOTATION, fallback_tag, list_referrers
from builder.oci.registry import RegistryStore
from builder.support import process
from builder.support.authorities import bundle_for
from builder.support.context import Context
from builder.support.errors import NotFound, Unavailable

_SECONDS = 600
_SIGNATURE_TYPES = (b"vnd.dev.sigstore.bundle", b"vnd.dev.cosign.artifact.sig")


@cache
def _has_signing_config() -> bool:
    return "--use-signing-config" in process.run(["cosign", "sign", "--help"]).stdout


def has_signature(store: RegistryStore, digest: str) -> bool:
    """By anyone. cosign 3 attaches it as a referrer, and cosign 2 under a tag."""
    for entry in list_referrers(store.transport, digest)[0]:
        if EVIDENCE_ANNOTATION not in (entry.get("annotations") or {}):
            manifest = store.read_document(Descriptor.from_json(entry))
            if any(media_type in manifest for media_type in _SIGNATURE_TYPES):
                return True
    try:
        store.fetch_manifest(f"{fallback_tag(digest)}.sig")
    except NotFound:
        return False
    return True


def access_to(reference: RegistryReference, context: Context) -> dict[str, str]:
    """The login and the authorities that we use, as cosign's variables: other users can read a command line."""
    if any(name == "COSIGN_REPOSITORY" or name.startswith("COSIGN_REGISTRY_") for name in os.environ):
        return {}  # the user has set cosign up, maybe for another host, which must not get this login
    access: dict[str, str] = {}
    login = find_credentials(reference.registry, reference.repository)
    if login and login.username != IDENTITY_TOKEN_USER:  # cosign trades such a token itself, from Docker's file
        access |= {"COSIGN_REGISTRY_USERNAME": login.username, "COSIGN_REGISTRY_PASSWORD": login.secret}
    if bundle := bundle_for(reference.registry, context.cache):
        access["COSIGN_REGISTRY_CACERT"] = str(bundle)
    return access


@dataclass(frozen=True)
class Cosign:
    key: str | None = None  # None for keyless
    identity: str | None = None
    issuer: str | None = None
    transparency_log: bool | None = None  # by default only for a keyless signature, which cannot do without

    @property
    def uses_log(self) -> bool:
        return self.key is None if self.transparency_log is None else self.transparency_log

    def __post_init__(self) -> None:
        if not process.is_installed("cosign"):
            raise Unavailable("cosign is not installed", hint="install it, or leave the signature options out")

    def complaint(self, reference: RegistryReference, access: dict[str, str]) -> str | None:
        """Why cosign does not accept the signature, or None if it does."""
        if self.key:
            signer = [f"--key={self.key}"]
        else:
            signer = [f"--certificate-identity={self.identity}", f"--certificate-oidc-issuer={self.issuer}"]
        private = [] if self.uses_log else ["--insecure-ignore-tlog=true"]
        command = ["cosign", "verify", *signer, *private, str(reference)]
        finished = process.run(command, env=access, timeout=_SECONDS)
        return None if finished.returncode == 0 else " ".join(finished.last_lines(1)) or "cosign failed"

    def write_public_key(self, path: Path) -> None:
        """It raises for a private key that cannot be used."""
        if self.key:
            hint = "check the key; an encrypted one needs COSIGN_PASSWORD"
            self._run("public-key", f"--key={self.key}", f"--outfile={path}", hint=hint)

    def sign(self, repository: RegistryReference, digests: list[str], context: Context) -> None:
        """What this key has signed already is left alone."""
        options = ["--yes", *([f"--key={self.key}"] if self.key else [])]
        if not self.uses_log:
            options += ["--tlog-upload=false", *(["--use-signing-config=false"] if _has_signing_config() else [])]
        with context.cache.scratch() as folder, context.progress.task("signing"):
            self.write_public_key(folder / "key.pub")
            checker = Cosign(str(folder / "key.pub"), transparency_log=self.uses_log)
            access = access_to(repository, context)
            for reference in map(repository.pinned, digests):
                if not self.key or checker.complaint(reference, access):
                    self._run(
                        "sign",
                        *options,
                        str(reference),
                        env=access,
                        hint="fix that and run the command again; the tag has not moved",
                    )

    @staticmethod
    def _run(*arguments: str, hint: str, env: dict[str, str] | None = None) -> None:
        if (finished := process.run(["cosign", *arguments], env=env, timeout=_SECONDS)).returncode != 0:
            raise Unavailable(f"cosign {arguments[0]} failed", details=finished.last_lines(2), hint=hint)
