"""Starting sglang's server as its launcher does."""

import argparse
import importlib
import itertools
import os
import runpy
import socket
import sys
from collections.abc import Callable
from typing import Any

from . import device, jit_kernels, layers, processes, requests, switches, weights
from .events import (
    AttentionBackendBuilt,
    ChatTemplateNamed,
    Error,
    FilesFound,
    FlagsListed,
    ImportFailed,
    JobFinished,
    ServerStarted,
    SettingsResolved,
    TritonConfigLookedUp,
    WeightsSized,
)
from .hooks import hooks
from .reporting import call_site, emit, frames_of, here
from .state import enter, state
from .tensors import bytes_of

_watched: list[layers.Watched] = []
_captured: set[int] = set()  # the batch sizes that a real server makes a graph for


def _free_port() -> int:
    """Below the ports that the system hands out, since sglang takes others at fixed distances above it."""
    for port in itertools.count(10000 + os.getpid() % 1000 * 20):
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)):
                break
    return port


def launch() -> None:
    enter("import")
    argparse.ArgumentParser.error = _refuse_flags  # type: ignore[method-assign, assignment]
    words = [word.replace("{folder}", state.job["folder"]) for word in state.job["args"]]
    sys.argv = ["sglang.launch_server", *words, "--host", "127.0.0.1", "--port", str(_free_port())]
    runpy.run_module("sglang.launch_server", run_name="__main__")


def _refuse_flags(parser: Any, message: str) -> None:
    emit(Error("refusal", "flags", "target", message, here(), by_parser=True))
    processes.finish()


def _prepare_server_args(prepare: Callable[..., Any]) -> Callable[..., Any]:
    def prepared(*args: Any, **kwargs: Any) -> Any:
        enter("flags")
        parse = argparse.ArgumentParser.parse_args

        def parse_and_list(parser: Any, *args: Any, **kwargs: Any) -> Any:
            emit(_flags_of(parser._actions))
            parsed = parse(parser, *args, **kwargs)
            _list_files(parsed)
            if state.job["until"] == "parsed":
                emit(JobFinished())
                processes.finish()
            return parsed

        argparse.ArgumentParser.parse_args = parse_and_list  # type: ignore[method-assign, assignment]
        try:
            server_args = prepare(*args, **kwargs)
        finally:
            argparse.ArgumentParser.parse_args = parse  # type: ignore[method-assign]
        processes.before_the_next.append(lambda: _describe_settings(server_args))
        return server_args

    return prepared


def _flags_of(actions: list[Any]) -> FlagsListed:
    names = {flag: action.dest for action in actions for flag in action.option_strings}
    retired: dict[str, str] = {}
    refused: list[str] = []
    defaults = {}
    for action in actions:
        if "Deprecated" in type(action).__name__:
            refusal = getattr(action, "error_message", None)
            new = getattr(action, "new_flag", None)
            retired |= dict.fromkeys(
                action.option_strings, refusal or (f"use {new}" if new else action.help or "it is deprecated")
            )
            if refusal:
                refused += action.option_strings
        elif isinstance(action.default, bool | int | float | str | None):
            defaults[action.dest] = action.default
    return FlagsListed(names, retired, refused, defaults)


def import_each() -> None:
    enter("import")
    for module in state.job["imports"]:
        try:
            importlib.import_module(module)
        except (Exception, SystemExit) as error:
            site = call_site(frames_of(error))
            emit(ImportFailed(module, f"{type(error).__name__}: {error}"[:300], site.file))
    emit(JobFinished())


def _list_files(parsed: argparse.Namespace) -> None:
    if template := getattr(parsed, "chat_template", None):
        from sglang.srt.parser.conversation import chat_template_exists

        emit(ChatTemplateNamed(template, bool(chat_template_exists(template))))
    emit(FilesFound([path for path in state.job["paths"] if os.path.exists(path)]))


def _describe_settings(server_args: Any) -> None:
    resolved = getattr(server_args, "resolved_dict", None)
    values = resolved() if resolved else vars(server_args)
    plain = {name: value for name, value in values.items() if isinstance(value, bool | int | float | str | None)}
    emit(SettingsResolved(plain))
    if state.job["until"] == "resolved":
        emit(JobFinished())
        processes.finish()


def _initialize_model(initialize: Callable[..., Any]) -> Callable[..., Any]:
    def initialized(model_config: Any, *args: Any, **kwargs: Any) -> Any:
        model = initialize(model_config, *args, **kwargs)
        layers.describe(model)
        device.models.append(model)
        emit(WeightsSized(state.role, sum(bytes_of(model).values())))
        enter("prepare")
        if state.job["tensors"]:
            weights.watch_loading(model)
        else:
            weights.finish_loading(model, model_config)
        return model

    return initialized


def _loader(loader: Any) -> Any:
    load = loader.load_model

    def load_model(self: Any, *args: Any, **kwargs: Any) -> Any:
        state.role = "draft" if device.models else "target"
        enter("build")
        model = load(self, *args, **kwargs)
        emit(WeightsSized(state.role, sum(bytes_of(model).values())))
        _watched.append(layers.Watched(model, kwargs["model_config"]))
        enter("start-up")
        return model

    loader.load_model = load_model
    loader._get_all_weights = weights.stored
    return loader


def _dummy_loader(loader: Any) -> Any:
    """It stands in for the profile's loader, whose options it would refuse."""
    loader.__init__ = loader.__base__.__init__
    return _loader(loader)


def _scheduler(scheduler: Any) -> Any:
    start = scheduler.__init__
    process = scheduler.process_input_requests

    def started(self: Any, *args: Any, **kwargs: Any) -> None:
        enter("start-up")
        processes.last_words.append(_conclude)
        start(self, *args, **kwargs)
        emit(ServerStarted(getattr(self, "max_total_num_tokens", None)))
        self.our_requests = requests.in_turn(self)

    def process_input_requests(self: Any, received: Any, *args: Any, **kwargs: Any) -> Any:
        enter("forward")
        if (arrived := next(self.our_requests, None)) is None:
            emit(JobFinished())
            processes.finish()
        result = process(self, arrived, *args, **kwargs)
        requests.admitted |= {request.rid: request for request in self.waiting_queue}
        return result

    scheduler.__init__ = started
    scheduler.process_input_requests = process_input_requests
    return scheduler


def _sizes_of_the_graphs() -> list[int]:
    """In tokens. The draft takes one for each request, and the target all that it verifies."""
    return sorted({size * width for size in _captured for width in (1, state.job["draft_tokens"])})


def _conclude() -> None:
    for model in _watched:
        model.call_the_rest()
    if "aiter" in state.job["packages"]:
        from . import aiter_keys

        largest = max((model.largest_batch for model in _watched), default=0)
        # A log is to show the lookups of the graphs that were left out, and none that no server makes.
        sizes = _sizes_of_the_graphs() if state.job["keeps_log"] else state.job["tokens"]
        aiter_keys.ask_about_each_size(sizes, largest)
    switches.describe()


def _get_moe_configs(find: Callable[..., Any]) -> Callable[..., Any]:
    def get_moe_configs(*args: Any, **kwargs: Any) -> Any:
        found = find(*args, **kwargs)
        emit(TritonConfigLookedUp(state.role, _config_names[-1] if _config_names else "", found is not None))
        return found

    return get_moe_configs


_config_names: list[str] = []


def _get_config_file_name(name_of: Callable[..., str]) -> Callable[..., str]:
    def get_config_file_name(*args: Any, **kwargs: Any) -> str:
        _config_names.append(name_of(*args, **kwargs))
        return _config_names[-1]

    return get_config_file_name


def _smallest_and_largest(sizes_of: Callable[..., Any]) -> Callable[..., Any]:
    def get_batch_sizes_to_capture(*args: Any, **kwargs: Any) -> Any:
        state.stage = "forward"
        captured, _ = sizes_of(*args, **kwargs)
        _captured.update(captured)
        return sorted({captured[0], captured[-1]}), []

    return get_batch_sizes_to_capture


def _attention_backend(base: Any) -> Any:
    def made(kind: type, *_: Any, **__: Any) -> Any:
        emit(AttentionBackendBuilt(kind.__module__, kind.__name__))
        return object.__new__(kind)

    base.__new__ = made
    return base


def _quark_config(config: Any) -> Any:
    choose = config.get_quant_method

    def get_quant_method(self: Any, layer: Any, prefix: str, *args: Any, **kwargs: Any) -> Any:
        parent, dot, last = prefix.rpartition(".")
        layer.looked_up_as = [parent + dot + part for part in self.packed_modules_mapping.get(last) or [last]]
        return choose(self, layer, prefix, *args, **kwargs)

    config.get_quant_method = get_quant_method
    return config


def install() -> None:
    hooks.update(
        prepare_server_args=_prepare_server_args,
        _initialize_model=_initialize_model,
        DefaultModelLoader=_loader,
        DummyModelLoader=_dummy_loader,
        Scheduler=_scheduler,
        AttentionBackend=_attention_backend,
        GroupCoordinator=device.group_coordinator,
        QuarkConfig=_quark_config,
        load_jit=jit_kernels.loading_nothing,
        make_cpp_args=jit_kernels.with_any_value,
        get_moe_configs=_get_moe_configs,
        get_config_file_name=_get_config_file_name,
        get_batch_sizes_to_capture=_smallest_and_largest,
    )
    for name in ("initialize_dummy_weights", "set_gpu_proc_affinity", "kill_process_tree", "assert_pkg_version"):
        hooks[name] = lambda _: lambda *_, **__: None
    hooks["get_amdgpu_memory_capacity"] = lambda _: lambda: state.job["gpu"]["memory"] / 2**20  # it needs grep and awk
    hooks["in_the_same_node_as"] = lambda _: lambda group, *_, **__: [True] * group.size()
