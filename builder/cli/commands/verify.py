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
        "--transparency-log",
        action=argparse.BooleanOptionalAction,
        help="demand that the signature is in sigstore's public log (default: only for a keyless one)",
    )
    add_common(parser, run)


def run(args: argparse.Namespace) -> Outcome:
    signer = given(args, "key", "certificate_identity", "certificate_oidc_issuer")
    found = api.verify(open_recipe(args), args.image, transparency_log=args.transparency_log, **signer)
    lines = columns((check.name, check.result.replace("-", " "), check.detail) for check in found.checks)
    limit = "" if any(signer.values()) else ", without a check of the signature"
    lines += [*found.accept.lines(), f"digest: {found.digest}", f"verdict: {found.verdict.replace('-', ' ')}{limit}"]
    return Outcome(found.to_json(), lines, EXIT_CODES[found.verdict])
