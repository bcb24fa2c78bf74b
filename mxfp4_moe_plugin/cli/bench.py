"""`mxfp4-moe bench`."""

import typer

from mxfp4_moe_plugin.cli.bench_accuracy import accuracy
from mxfp4_moe_plugin.cli.bench_layer import layer
from mxfp4_moe_plugin.cli.bench_serve import serve

bench = typer.Typer(help="Measure speed and accuracy against stock.", no_args_is_help=True)
bench.command()(layer)
bench.command()(serve)
bench.command()(accuracy)
