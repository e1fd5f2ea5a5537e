"""From the names of runners to workers."""

from builder.runners.site import Site
from builder.runners.workers import MAX_WORKERS, Where, Worker
from builder.support import plugins
from builder.support.errors import BadInput
from builder.support.shorten import counted


def site_of(worker: Worker) -> Site:
    site: Site = plugins.runner_class(worker.kind)(worker)
    return site


def _worker(name: str, where: Where) -> Worker:
    if name in plugins.RUNNERS:
        named: Worker = plugins.runner_class(name).worker_for(name, None, where)
        return named
    sites: dict[str, type[Site]] = {kind: plugins.runner_class(kind) for kind in plugins.RUNNERS}
    for kind, site in sites.items():
        if site.scheme and name.startswith(f"{site.scheme}://"):
            return site.worker_for(kind, name, where)
    *others, last = [*sites, *(f"{site.scheme}://HOST" for site in sites.values() if site.scheme)]
    raise BadInput(f"--runner is none of {', '.join(others)} and {last}", hint="check the spelling")


def workers_for(where: Where, default: str = "engine", *, may_share_machine: bool = False) -> list[Worker]:
    workers = list(dict.fromkeys(_worker(name, where) for name in where.runners or [default]))
    if len({worker.kind for worker in workers}) > 1:
        raise BadInput("--runner mixes kinds of runner", hint="name one kind; only engines can be several")
    site = site_of(workers[0])
    if not site.takes_slurm_options and (where.slurm_options or where.slurm_container != "auto"):
        raise BadInput("the Slurm options go with --runner slurm", hint="add it")
    if where.has_kubernetes_options and not site.takes_kubernetes_options:
        raise BadInput("the Kubernetes options go with --runner kubernetes", hint="add it")
    if where.workers is None or where.workers == len(workers):
        return workers
    if not 1 <= where.workers <= MAX_WORKERS:
        raise BadInput(f"--workers is {where.workers}", hint=f"give 1 to {MAX_WORKERS}")
    if not (site.queues_jobs or (site.runs_processes_here and may_share_machine)):
        machines = counted(len(workers), "machine")
        raise BadInput(
            f"--workers {where.workers} does not fit {machines}: each takes one GPU job at a time",
            hint="leave it out and give --runner ssh://HOST for each node, or use --runner slurm or kubernetes",
        )
    return workers * where.workers
