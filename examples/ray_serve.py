"""Serves a model with Ray Serve. Each replica holds NeuronCores of its own, and runs vLLM's routes.

    python examples/ray_serve.py MODEL --replicas 2 --cores 2 [flags of vllm serve]

It needs ray[serve], vLLM 0.16 or later, and a running Ray cluster. See docs/pipelines.md.
"""

import argparse
import contextlib
import os
import types
from typing import Any

import ray
from ray import serve


@serve.deployment(
    # Ray's default of 5 would leave most of the device's batch empty.
    max_ongoing_requests=256,
    health_check_period_s=2,
    max_constructor_retry_count=3,  # Each try may be a long compile.
)
@serve.ingress()
class Replica:
    def __init__(self, flags: list[str]) -> None:
        self._flags = flags
        self._closing = contextlib.AsyncExitStack()

    async def __serve_build_asgi_app__(self) -> Any:
        # Only replicas import vLLM, so the machine that deploys them needs no Neuron device.
        from vllm.entrypoints.openai import api_server

        print(f"Ray gave this replica NeuronCores {os.environ['NEURON_RT_VISIBLE_CORES']}.")
        args = parse_vllm_flags(self._flags)
        self._engine = await self._closing.enter_async_context(
            api_server.build_async_engine_client(args)
        )
        tasks = await self._engine.get_supported_tasks()
        app = api_server.build_app(args, tasks)
        await api_server.init_app_state(self._engine, app.state, args, tasks)
        # vLLM's error handlers tell its own HTTP server to exit. Here check_health does that job.
        app.state.server = types.SimpleNamespace()
        return app

    async def check_health(self) -> None:
        """Raises once the engine has died, and Ray then replaces the replica."""
        await self._engine.check_health()

    async def __del__(self) -> None:
        await self._closing.aclose()


def parse_vllm_flags(flags: list[str]) -> argparse.Namespace:
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    try:
        from vllm.entrypoints.common.cli_args import make_arg_parser
    except ImportError:  # This is its place in vLLM 0.16.
        from vllm.entrypoints.openai.cli_args import make_arg_parser

    return make_arg_parser(FlexibleArgumentParser()).parse_args(flags)


def application(model: str, replicas: int, cores: int, flags: list[str]) -> serve.Application:
    # Replicas get the variables of Ray's nodes, and not those of this shell.
    settings = {name: text for name, text in os.environ.items() if name.startswith("VLLM_NEURON_")}
    return Replica.options(
        num_replicas=replicas,
        ray_actor_options={
            "resources": {"neuron_cores": cores},
            "runtime_env": {"env_vars": settings},
        },
    ).bind(["--model", model, "--tensor-parallel-size", str(cores), *flags])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("--replicas", type=int, default=1)
    parser.add_argument("--cores", type=int, default=2, help="NeuronCores for each replica")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000)
    args, flags = parser.parse_known_args()
    ray.init("auto")
    serve.start(http_options={"host": args.host, "port": args.port})
    serve.run(application(args.model, args.replicas, args.cores, flags), blocking=True)


if __name__ == "__main__":
    main()
