import argparse
from contextlib import suppress

from builder.cli.options import add_common, open_recipe
from builder.cli.output import EXIT_CODES, Outcome, columns
from builder.errors import BadInput, CheckFailed
from builder.oci.reference import parse_reference
from builder.oci.stores import open_image
from builder.pipeline.verifying import SIGNATURE, verify
from builder.proofs.model import overall
from builder.recipe.accept import Accept
from builder.release.cosign import Cosign
from builder.release.needs import need_of
from builder.release.recorded import Recorded


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("image", metavar="REF")
    parser.add_argument("--key", help="the signer's public key")
    parser.add_argument("--certificate-identity", help="the signer of a keyless signature")
    parser.add_argument("--certificate-oidc-issuer")
    parser.add_argument(
        "--no-transparency-log", action="store_true", help="accept a signature that is not in the public log"
    )
    add_common(parser, run)


def _accepted_by(recorded: Recorded) -> Accept:
    with suppress(CheckFailed):  # a damaged record fails a check
        return need_of(recorded).accept
    return Accept()


def run(args: argparse.Namespace) -> Outcome:
    identity, issuer = args.certificate_identity, args.certificate_oidc_issuer
    if bool(identity) != bool(issuer) or (args.key and identity):
        raise BadInput(
            "the signer is not clear", hint="give --key, or --certificate-identity with --certificate-oidc-issuer"
        )
    recipe, reference = open_recipe(args), parse_reference(args.image)
    signer = Cosign(args.key, identity, issuer, not args.no_transparency_log) if args.key or identity else None
    image = open_image(reference, recipe.context)
    recorded = Recorded(image, args.image)
    checks, accept = verify(recorded, reference, recipe.inputs, signer), _accepted_by(recorded)
    # With no signer named, the signature is shown as not run, and the verdict is about the rest.
    verdict = overall({check.result for check in checks if signer or check.name != SIGNATURE})
    lines = columns((check.name, check.result.replace("-", " "), check.detail) for check in checks)
    lines += [
        *accept.lines(),
        f"digest: {image.digest}",
        f"verdict: {verdict.replace('-', ' ')}{'' if signer else ', without a check of the signature'}",
    ]
    return Outcome(
        {
            "digest": image.digest,
            "verdict": verdict,
            "checks": [vars(check) for check in checks],
            "accepted": accept.to_json(),
        },
        lines,
        EXIT_CODES[verdict],
    )
