"""`mxfp4-moe bench`."""

import json
import signal
from typing import Annotated

import typer

from mxfp4_moe_plugin.settings import Settings
from mxfp4_moe_plugin.tuning.contenders import OURS, PEERS, choose_contenders
from mxfp4_moe_plugin.tuning.workloads import (
    DEFAULT_TOKENS,
    GEOMETRIES,
    Geometry,
    choose_workloads,
    named_geometry,
)

bench = typer.Typer(help="Measure speed on this GPU.", no_args_is_help=True)


@bench.command()
def layer(
    shape: Annotated[
        list[str] | None,
        typer.Option(metavar="NAMES", help=f"Named layers: {', '.join(GEOMETRIES)}."),
    ] = None,
    experts: Annotated[
        int | None, typer.Option(min=1, help="A layer of your own: its experts, on all ranks.")
    ] = None,
    hidden: Annotated[int | None, typer.Option(min=1, help="Its hidden size.")] = None,
    intermediate: Annotated[
        int | None, typer.Option(min=1, help="Its intermediate size on one GPU.")
    ] = None,
    top_k: Annotated[int | None, typer.Option(min=1, help="Its experts per token.")] = None,
    ep: Annotated[
        int | None, typer.Option(min=1, help="Time it as one of this many expert-parallel ranks.")
    ] = None,
    tokens: Annotated[
        list[str] | None,
        typer.Option(
            metavar="COUNTS",
            help=f"Batch sizes. Default for a chosen layer: {','.join(map(str, DEFAULT_TOKENS))}.",
        ),
    ] = None,
    routing: Annotated[
        list[str] | None,
        typer.Option(
            metavar="KINDS",
            help="uniform (default), or skewed: half the tokens go to the same few experts.",
        ),
    ] = None,
    precision: Annotated[
        str | None,
        typer.Option(help="Ours: bf16, fp8 or mxfp4. Default: MXFP4_MOE_PRECISION, else bf16."),
    ] = None,
    peers: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAMES",
            help=f"Stock vLLM backends: {', '.join(PEERS)}; or none. Default: those of our "
            "precision.",
        ),
    ] = None,
    jobs: Annotated[
        int | None,
        typer.Option(min=1, help="Most processes at once. Default: one per core."),
    ] = None,
    timeout: Annotated[
        int,
        typer.Option(min=1, help="Seconds that a process may take to import, compile or time."),
    ] = 600,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print JSON, and send the table to standard error.")
    ] = False,
) -> None:
    """Time one MoE layer beside stock vLLM's backends and the hardware's floor.

    All get the same random weights, inputs and routing, with SiLU. Without options it runs the
    seven DeepSeek-V3 shapes of GPU MODE's amd-moe-mxfp4 task. Lists are separated by commas.
    The exit status is 1 if our own layer fails.
    """
    geometries = [named_geometry(name) for name in _items(shape)]
    geometries += _own_geometry(experts, hidden, intermediate, top_k, ep)
    workloads = choose_workloads(geometries, _counts(tokens), _items(routing))
    settings = Settings.from_env()  # a bad variable is refused here, not in every process
    precision = (precision or settings.precision).strip().lower()
    contenders = choose_contenders("bf16" if precision == "auto" else precision, _items(peers))

    from rich.console import Console

    from mxfp4_moe_plugin.tuning import benchmark, report
    from mxfp4_moe_plugin.tuning.gpu import find_gpu

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that clean-up runs
    gpu = find_gpu()
    results = benchmark.run(
        gpu, workloads, contenders, jobs=jobs, timeout=timeout, progress=_progress
    )
    if as_json:
        typer.echo(json.dumps(report.document(gpu, results), indent=2, allow_nan=False))
    Console(stderr=as_json).print(report.table(gpu, results))
    if any(result.failure for result in results if result.contender.name == OURS):
        raise typer.Exit(1)


def _progress(message: str) -> None:
    typer.echo(message, err=True)


def _items(values: list[str] | None) -> list[str]:
    """The items of an option that may be repeated or hold a list."""
    return " ".join(values or []).replace(",", " ").lower().split()


def _counts(values: list[str] | None) -> list[int]:
    items = _items(values)
    if not all(item.isdecimal() and int(item) > 0 for item in items):
        raise ValueError(f"--tokens takes positive counts such as 1,16,512, not {','.join(items)}")
    return [int(item) for item in items]


def _own_geometry(
    experts: int | None,
    hidden: int | None,
    intermediate: int | None,
    top_k: int | None,
    ep: int | None,
) -> list[Geometry]:
    if experts and hidden and intermediate and top_k:
        name = f"e{experts}_h{hidden}_i{intermediate}_k{top_k}" + (f"_ep{ep}" if ep else "")
        return [Geometry(name, experts, hidden, intermediate, top_k, ranks=ep or 1)]
    if experts or hidden or intermediate or top_k or ep:
        raise ValueError(
            "a layer of your own needs all of --experts, --hidden, --intermediate and --top-k"
        )
    return []
