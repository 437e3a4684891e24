"""Keeps the ports between a server's own processes on loopback, unless it spans hosts.

Those ports have no password, and what arrives on some of them is unpickled.
"""

from __future__ import annotations

import contextlib
import importlib
import inspect
import ipaddress
import socket
from typing import Any

from vllm_neuron.compat import versions
from vllm_neuron.machine.interpreter import temporary_variables
from vllm_neuron.patches.wrapping import around, needed_by

_GLOO_ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo"}


def install() -> None:
    _bind_vllms_stores()
    _start_workers_on_loopback()
    _start_replicas_on_loopback()


@needed_by("0.9.2", "0.13.0", "0.16.0", "0.24.0", "0.35.0")
def bind_torchs_stores() -> None:
    """A TCPStore listens on every address, even if its clients are told to meet on loopback.

    The platform calls this as it loads, because the replicas of a model with experts meet before
    vLLM loads its general plugins.
    """
    around(importlib.import_module("torch.distributed.rendezvous"), "TCPStore")(_open_store)


@needed_by("0.24.0", "0.35.0")
def _bind_vllms_stores() -> None:
    """vLLM opens one more store, through which replicas agree on ports."""
    from vllm.distributed import utils

    if hasattr(utils, "create_tcp_store"):
        around(utils, "TCPStore")(_open_store)


def _open_store(original: Any, *args: Any, **options: Any) -> Any:
    given = dict(zip(("host_name", "port", "world_size", "is_master"), args, strict=False))
    given |= options
    host = given["host_name"]
    if not given.get("is_master") or given.get("master_listen_fd") or not _is_loopback(host):
        return original(*args, **options)
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, given["port"]), family=family)
    except OSError:
        # The port is taken. torch shares a store that this process has there, or raises its error.
        return original(*args, **options)
    given["port"] = listener.getsockname()[1]
    # In torch 2.7, libuv cannot take over a socket.
    return original(**given | {"master_listen_fd": listener.detach(), "use_libuv": False})


@needed_by("0.9.2", "0.13.0", "0.16.0", "0.24.0", "0.35.0")
def _start_workers_on_loopback() -> None:
    """vLLM would take the host's outward address, and Gloo the address of the host's name."""
    if versions.IS_V0:
        executor = importlib.import_module("vllm.executor.executor_base").ExecutorBase
    else:
        executor = importlib.import_module("vllm.v1.executor.abstract").Executor

    @around(executor, "__init__")
    def _(original: Any, executor: Any, vllm_config: Any, *args: Any, **kwargs: Any) -> None:
        # The program may go on to start an engine on many hosts, so the variables do not stay.
        loopback = _GLOO_ON_LOOPBACK | {"VLLM_HOST_IP": "127.0.0.1"}
        with temporary_variables(loopback if _is_on_one_host(vllm_config.parallel_config) else {}):
            original(executor, vllm_config, *args, **kwargs)


@needed_by("0.13.0", "0.16.0", "0.24.0", "0.35.0")
def _start_replicas_on_loopback() -> None:
    """The replicas of a model with experts form a Gloo group of their own, before any worker."""
    if versions.IS_V0:
        return
    from vllm.v1.engine.utils import CoreEngineProcManager

    @around(CoreEngineProcManager, "__init__")
    def _(original: Any, *args: Any, **kwargs: Any) -> None:
        config = inspect.signature(original).bind(*args, **kwargs).arguments["vllm_config"]
        is_local = _is_on_one_host(config.parallel_config)
        with temporary_variables(_GLOO_ON_LOOPBACK if is_local else {}):
            original(*args, **kwargs)


def _is_on_one_host(parallel: Any) -> bool:
    """Ray may put a stage on any host of its cluster."""
    return (
        getattr(parallel, "nnodes", 1) == 1
        and not parallel.use_ray
        and (parallel.data_parallel_size == 1 or _is_loopback(parallel.data_parallel_master_ip))
    )


def _is_loopback(host: str) -> bool:
    """A host's own name does not count. It may resolve to loopback only on that host."""
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"
