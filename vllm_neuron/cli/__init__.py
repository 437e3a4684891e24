"""The vllm-neuron command.

Each subcommand imports its module only when it runs, so that --help is quick. Its function's
name ends in an underscore, or it would hide that module.
"""

import atexit
import gc
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from vllm_neuron.cli.output import Report, reporting

app = typer.Typer(
    help="Plan, compile, check and verify models for vLLM on AWS Inferentia2 and Trainium1.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
cache = typer.Typer(help="Look at and prune the compile cache.", no_args_is_help=True)
app.add_typer(cache, name="cache")

Json = Annotated[bool, typer.Option("--json", help="Print one JSON document.")]
Model = Annotated[str, typer.Argument(help="A hub id or a folder.")]
# With these settings, a command collects the arguments that it does not know in context.args.
_PASS_ON = {"allow_extra_args": True, "ignore_unknown_options": True}


@app.command("doctor")
def doctor_(as_json: Json = False) -> None:
    """Check the devices, the SDK and vLLM, and give each problem's remedy."""
    with reporting(as_json) as show:
        from vllm_neuron.cli import doctor

        show(doctor.examine())


@app.command("plan", context_settings=_PASS_ON, options_metavar="[OPTIONS] MODEL [FLAGS]")
def plan_(
    context: typer.Context,
    instance: Annotated[str, typer.Option(help="Such as inf2.48xlarge.")],
    cores: Annotated[
        str | None, typer.Option(help="Only some of its cores: a number, or a range such as 4-11.")
    ] = None,
    goal: Annotated[str | None, typer.Option(help="latency or throughput.")] = None,
    max_token_ms: Annotated[
        float | None, typer.Option(min=0.1, help="The longest wait between two tokens.")
    ] = None,
    requests_per_second: Annotated[
        float | None, typer.Option(min=0.001, help="A load to count instances for.")
    ] = None,
    input_tokens: Annotated[
        str | None,
        typer.Option(help="Of a typical request. By default 2048, or --max-model-len / 4."),
    ] = None,
    cached_tokens: Annotated[
        str | None, typer.Option(help="How many of those the prefix cache usually has.")
    ] = None,
    output_tokens: Annotated[
        str | None, typer.Option(help="Of a typical request. The default is 256.")
    ] = None,
    lengths: Annotated[
        Path | None,
        typer.Option(help="Prompt lengths as CSV or JSON Lines, to choose buckets for."),
    ] = None,
    column: Annotated[str | None, typer.Option(help="The column or key of --lengths.")] = None,
    buckets: Annotated[
        int | None,
        typer.Option(min=1, help="How many. The default is as many as the default buckets."),
    ] = None,
    multiple_of: Annotated[
        int | None,
        typer.Option(min=1, help="What each bucket is a multiple of. The default is 128."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Show what fits on an instance, or on several, and how to serve it. Reads no weights.

    Takes MODEL and the flags of `vllm serve`, or a whole line that starts a server.
    """
    with reporting(as_json) as show, _without_collecting():
        from vllm_neuron.cli import plan

        if not lengths and (column or buckets or multiple_of):
            raise ValueError("--column, --buckets and --multiple-of need --lengths.")
        multiple_of = multiple_of or 128
        traffic = plan.Traffic(lengths, column, buckets, multiple_of) if lengths else None
        request = plan.Request.parse(input_tokens, cached_tokens, output_tokens)
        aim = plan.Goal(goal, max_token_ms, requests_per_second)
        show(plan.plan(context.args, instance, cores, aim, request, traffic))


@contextmanager
def _without_collecting() -> Iterator[None]:
    """Imports and models without weights make many objects and little garbage.

    Python would spend a quarter of the command's time in looking for that.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()  # These two calls make them old, or the next collection would visit them all.
        gc.unfreeze()
        gc.enable()
        atexit.register(gc.freeze)


@app.command("compile", context_settings=_PASS_ON)
def compile_(
    context: typer.Context,
    newest: Annotated[
        bool, typer.Option("--newest", help="Add it beside an outdated NEURON_COMPILED_ARTIFACTS.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Compile into the cache without loading. Takes MODEL and the flags of `vllm serve`."""
    with reporting(as_json) as show:
        from vllm_neuron.cli import compile

        show(compile.compile_only(context.args, newest))


@app.command("verify", context_settings=_PASS_ON)
def verify_(
    context: typer.Context,
    report: Annotated[Path, typer.Option(help="Where to write.")] = Path("vllm-neuron-report.json"),
    compare_samplers: Annotated[
        bool, typer.Option(help="Also build and time the graphs that lack our exact sampler.")
    ] = True,
    as_json: Json = False,
) -> None:
    """Compare this machine's answers with Hugging Face's, and time a step.

    Takes MODEL and the flags of `vllm serve`.
    """
    with reporting(as_json) as show:
        from vllm_neuron.cli import verify

        show(verify.verify(context.args, report, compare_samplers))


@app.command("check")
def check_(
    model: Model,
    revision: str | None = None,
    trust_remote_code: bool = False,
    embed: Annotated[bool, typer.Option("--embed", help="As an embedding model.")] = False,
    max_model_len: Annotated[int, typer.Option(min=16)] = 256,
    tensor_parallel_size: Annotated[int, typer.Option(min=1)] = 1,
    as_json: Json = False,
) -> None:
    """Check that torch-xla can lower the model to static graphs. Needs no weights."""
    with reporting(as_json) as show:
        from vllm_neuron.cli import check

        sizes = max_model_len, tensor_parallel_size
        show(check.check(model, revision, trust_remote_code, embed, *sizes))


@app.command("lighteval", context_settings=_PASS_ON)
def lighteval_(context: typer.Context, as_json: Json = False) -> None:
    """Run Lighteval on this backend. Takes its own arguments: vllm "model_name=..." "task|0"."""
    with reporting(as_json, moves_logs=as_json) as show:
        from vllm_neuron.integrations.lighteval import launcher

        returned = launcher.run(context.args)
        scores = returned[0]["results"] if isinstance(returned, tuple) else {}
        show(Report({"results": scores}, []))


@cache.command("list")
def list_(as_json: Json = False) -> None:
    """List the builds in the local compile cache."""
    with reporting(as_json) as show:
        from vllm_neuron.cli import caches

        show(caches.listing())


@cache.command("show")
def show_(
    build: Annotated[str, typer.Argument(help="Its id, or the start of that.")],
    as_json: Json = False,
) -> None:
    """Show what a build was made for, and check its files."""
    with reporting(as_json) as show:
        from vllm_neuron.cli import caches

        show(caches.describe(build))


@cache.command()
def prune(
    unused_days: Annotated[
        float | None, typer.Option(min=0, help="Also builds unused for this long.")
    ] = None,
    max_gib: Annotated[
        float | None, typer.Option(min=0, help="Also the least recently used, down to this size.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would go.")] = False,
    as_json: Json = False,
) -> None:
    """Remove damaged builds and the leftovers of failed compiles. Builds in use are kept."""
    with reporting(as_json) as show:
        from vllm_neuron.cli import caches

        show(caches.prune(unused_days, max_gib, dry_run))
