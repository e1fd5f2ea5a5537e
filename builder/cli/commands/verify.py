import argparse

from builder import api
from builder.cli.options import add_common, given, open_recipe
from builder.cli.output import EXIT_CODES, Outcome, columns


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("image", metavar="REF")
    parser.add_argument("--key", help="the signer's public key")
    parser.add_argument("--certificate-identity", help="the signer of a keyless signature")
    parser.add_argument("--certificate-oidc-issuer")
    parser.add_argument(
        "--no-transparency-log", action="store_true", help="accept a signature that is not in the public log"
    )
    add_common(parser, run)


def run(args: argparse.Namespace) -> Outcome:
    signer = given(args, "key", "certificate_identity", "certificate_oidc_issuer")
    found = api.verify(open_recipe(args), args.image, transparency_log=not args.no_transparency_log, **signer)
    lines = columns((check.name, check.result.replace("-", " "), check.detail) for check in found.checks)
    limit = "" if any(signer.values()) else ", without a check of the signature"
    lines += [*found.accept.lines(), f"digest: {found.digest}", f"verdict: {found.verdict.replace('-', ' ')}{limit}"]
    return Outcome(found.to_json(), lines, EXIT_CODES[found.verdict])
