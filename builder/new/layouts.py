"""Finding profiles that fit and start, by dry-running them and answering sglang's refusals."""

from collections.abc import Iterator
from dataclasses import replace

from builder.dryrun.analysis import analyse_run
from builder.dryrun.findings import Finding
from builder.dryrun.model_files import ModelFiles
from builder.dryrun.record import DryRun
from builder.dryrun.runner import DryRunner
from builder.dryrun.simulator.events import Error, ServerStarted
from builder.runners.server.profile import GPUS_IN_A_NODE, Profile, Speculation
from builder.support.errors import CheckFailed

_MAX_TRIES = 8
_PARSERS = {"--tool-call-parser": "tool_call_parser", "--reasoning-parser": "reasoning_parser"}
# The first request compiles kernels, for longer than sglang's own 300 s.
_WATCHDOG = ("--watchdog-timeout", "1800")
_PLAINER_WAYS = (("--disable-radix-cache",), ("--attention-backend", "triton"))
_FUSED_DECODE = "SGLANG_ROCM_FUSED_DECODE_MLA"  # upstream's image sets it, and Triton's backend breaks under it
# A replica's weights leave the rest of the memory to the KV cache.
_MOST_FOR_WEIGHTS = 0.6


class LayoutSearch:
    def __init__(self, model: ModelFiles, runner: DryRunner, notes: list[str]) -> None:
        self._model = model
        self._runner = runner
        self._notes = notes

    def profiles(self) -> list[Profile]:
        """One for a single stream on the fewest GPUs that hold the model, and one of replicas that fill the node."""
        checkpoint = self._model.checkpoint
        args = (*_WATCHDOG, *(("--revision", checkpoint.revision) if checkpoint.revision else ()))
        if "auto_map" in checkpoint.config:
            args += ("--trust-remote-code",)
            self._notes.append("the profiles pass --trust-remote-code, since the config names code of the model's own")
        if not any(
            part.get(key) for part in (checkpoint.config, checkpoint.language) for key in ("dtype", "torch_dtype")
        ):
            args += ("--dtype", "bfloat16")
            self._notes.append(
                "the profiles ask for bfloat16: the config names no dtype, and sglang would take float16"
            )
        first = Profile("single-stream", GPUS_IN_A_NODE, args=args)
        first = replace(first, args=(*self._parsers(first), *args), speculation=self._speculation(first))
        run = self._first_that_starts(first)
        alone = self._smallest(run, run.profile) or run.profile
        plain = Profile("throughput", run.profile.tp, ep=run.profile.ep, args=run.profile.args, env=run.profile.env)
        replicas = self._smallest(run, plain, fills_the_node=True)
        if alone.tp < run.profile.tp:
            self._notes.append(
                f"{alone.name} is {alone.layout}, the smallest that fits; `dayzero search` finds the fastest"
            )
        return [alone, *filter(None, [replicas])]

    def _resolved(self, profile: Profile, *args: str) -> DryRun:
        """sglang may refuse the plain profile for another cause, which is the search's to fix."""
        for plainer in ((), *_PLAINER_WAYS):
            asking = replace(profile, args=(*profile.args, *args, *plainer))
            (run,) = self._runner.run_all(self._model, [asking], "resolved")
            if run.settings or run.refusal_of_the_flags:
                break
        return run

    def _parsers(self, profile: Profile) -> list[str]:
        run = self._resolved(profile, *(word for flag in _PARSERS for word in (flag, "auto")))
        if not run.settings:
            self._notes.append(
                "this sglang cannot choose parsers: add the model's --tool-call-parser and --reasoning-parser"
            )
            return []
        settings = self._model.files.get("tokenizer_config.json", b"")
        if "chat_template.jinja" not in self._model.files and b'"chat_template"' not in settings:
            self._notes.append("the parsers are `auto`: no chat template is at hand, so sglang chooses when it starts")
            return [word for flag in _PARSERS for word in (flag, "auto")]
        return [
            word for flag, name in _PARSERS.items() if run.settings.get(name) for word in (flag, run.settings[name])
        ]

    def _speculation(self, profile: Profile) -> Speculation | None:
        """A chain of drafts from the model's own MTP layer, as deep as sglang would make it."""
        if not self._model.checkpoint.has_mtp:
            return None
        run = self._resolved(profile, "--speculative-algorithm", "EAGLE")
        if not (steps := run.settings.get("speculative_num_steps")):
            error = run.last(Error)
            self._notes.append(f"no speculation: {error.message if error else 'sglang chose no depth'}")
            return None
        return Speculation(steps, 1, steps + 1)

    def _fault_of(self, run: DryRun) -> Finding | None:
        """No layout fixes a fault in loading, which is the checkpoint's or the patches', or an aiter that does not fit."""
        findings = analyse_run(run, self._model, self._runner).findings
        stopping = (finding for finding in findings if finding.stops and finding.facts.get("stage") != "load")
        return next((finding for finding in stopping if "needs" not in finding.facts), None)

    def _repairs(self, run: DryRun, fault: Finding) -> Iterator[Profile]:
        profile = run.profile
        if fault.kind != "memory":
            for way in _PLAINER_WAYS:
                if way[0] not in profile.args and fault.facts.get("stage") not in ("build", "forward"):
                    yield replace(profile, args=(*profile.args, *way))
        if fault.facts.get("stage") == "forward" and _FUSED_DECODE not in profile.env:
            yield replace(profile, env={**profile.env, _FUSED_DECODE: "0"})
        if profile.speculation:
            yield replace(profile, speculation=None)
        if fault.kind != "memory" and fault.facts.get("stage") != "flags":
            if profile.ep == 1 and profile.tp > 1 and any("experts" in key for key in self._model.checkpoint.language):
                yield replace(profile, ep=profile.tp)
            if profile.tp > 1:
                yield replace(profile, tp=profile.tp // 2, ep=1)

    def _first_that_starts(self, wanted: Profile) -> DryRun:
        """A repair that only meets the same fault again is given up."""
        pending: list[tuple[Profile, list[Finding]]] = [(wanted, [])]
        faults: list[str] = []
        while pending and len(faults) < _MAX_TRIES:
            profile, mended = pending.pop(0)
            (run,) = self._runner.run_all(self._model, [profile])
            if (fault := self._fault_of(run)) is None:
                self._notes += [f"the profile is changed to get past this: {earlier.message}" for earlier in mended]
                return run
            faults.append(fault.message)
            repairs = [(repair, [*mended, fault]) for repair in self._repairs(run, fault)]
            if not mended or (fault.file, fault.line) != (mended[-1].file, mended[-1].line):
                pending = repairs + pending
            elif profile.tp < wanted.tp:
                pending += [(repair, mended) for repair, _ in repairs if repair.tp < profile.tp]
        raise CheckFailed(
            f"no layout of {GPUS_IN_A_NODE} {self._runner.manifest.gpu_model.model} starts this model",
            details=list(dict.fromkeys(faults)),
            hint="adopt a published command with --from-command, or try another --sglang or --gpu",
        )

    def _has_room_for_the_context(self, run: DryRun) -> bool:
        started = run.last(ServerStarted)
        context = run.settings.get("context_length") or self._model.checkpoint.number("max_position_embeddings") or 0
        return started is not None and (started.kv_tokens is None or started.kv_tokens >= context)

    def _smallest(self, first: DryRun, wanted: Profile, *, fills_the_node: bool = False) -> Profile | None:
        """On part of the node. `first` is a run that starts, and shows the size of the weights."""
        room = self._runner.manifest.gpu_model.memory * _MOST_FOR_WEIGHTS
        whole = first.weight_bytes_of("target") * first.profile.tp
        for tp in (1, 2, 4):
            if not whole or tp > first.profile.tp or whole / tp > room:
                continue
            profile = replace(wanted, tp=tp, dp=GPUS_IN_A_NODE // tp if fills_the_node else 1, ep=min(wanted.ep, tp))
            (run,) = self._runner.run_all(self._model, [profile])
            if self._has_room_for_the_context(run) and self._fault_of(run) is None and run.weight_bytes <= room:
                return profile
        return None
