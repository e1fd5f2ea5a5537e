"""The options that say where jobs run."""

import argparse

from builder.runners.workers import Where
from builder.support.plugins import RUNNERS


def add_pod_options(parser: argparse.ArgumentParser) -> list[argparse.Action]:
    add = parser.add_argument_group("pods").add_argument
    return [
        add("--kube-namespace", metavar="NAME", help="default: that of kubectl's context"),
        add("--kube-claim", metavar="NAME", help="the PersistentVolumeClaim for the weights"),
        add("--kube-secret", action="append", default=[], metavar="NAME", help="its entries become variables"),
        add("--kube-pull-secret", action="append", default=[], metavar="NAME", help="the login to the registry"),
        add("--kube-pod-template", metavar="FILE", help="YAML that is laid over dayzero's pod"),
    ]


def pod_options_of(args: argparse.Namespace) -> Where:
    return Where(
        kube_namespace=args.kube_namespace,
        kube_claim=args.kube_claim,
        kube_secrets=args.kube_secret,
        kube_pull_secrets=args.kube_pull_secret,
        kube_pod_template=args.kube_pod_template,
    )


def add_worker_options(parser: argparse.ArgumentParser, default: str = "engine") -> list[argparse.Action]:
    add = parser.add_argument_group("where jobs run").add_argument
    places = f"{', '.join(RUNNERS)}, or ssh://HOST, which may be given once for each node (default: {default})"
    containers = ["auto", "pyxis", "apptainer", "none"]
    return [
        add("--runner", action="append", default=[], metavar="WHERE", help=places),
        add("--workers", type=int, metavar="N", help="jobs at a time (default: one for each runner)"),
        add("--slurm-option", action="append", default=[], metavar="OPTION", help="as in --slurm-option=--time=90"),
        add("--slurm-container", choices=containers, default="auto", help="`none` runs what the nodes have installed"),
        add("--kube-context", metavar="NAME", help="default: kubectl's current one"),
        *add_pod_options(parser),
    ]


def add_runner_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--image", metavar="REF", help="default: the manifest's latest build")
    add_worker_options(parser)


def where_of(args: argparse.Namespace) -> Where:
    return pod_options_of(args)._replace(
        runners=args.runner,
        workers=args.workers,
        slurm_options=args.slurm_option,
        slurm_container=args.slurm_container,
        kube_context=args.kube_context,
    )
