"""The `headrace` command. Each subcommand has a file."""

import io
import logging
import os
import sys
from collections.abc import Sequence
from importlib.metadata import version
from typing import Annotated

import typer

import headrace as hr
from headrace.cli.bench import bench
from headrace.cli.check import check
from headrace.cli.convert import convert
from headrace.cli.demo import demo
from headrace.cli.descriptors import quiet_decoders
from headrace.cli.inspect import inspect
from headrace.cli.mean import mean
from headrace.cli.preview import preview
from headrace.cli.reading import listening, sample_error
from headrace.cli.tables import with_options
from headrace.cli.text import warn

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
for _command in (inspect, preview, check, bench, convert, mean, demo):
    app.command()(_command)


@app.callback(invoke_without_command=True)
def _options(
    context: typer.Context,
    show_version: Annotated[bool, typer.Option("--version", help="Print the version and exit.")] = False,
) -> None:
    """An asyncio streaming data engine for ML training."""
    if show_version or context.invoked_subcommand is None:
        print(f"headrace {version('headrace')}" if show_version else context.get_help())
        raise typer.Exit
    if context.invoked_subcommand != "bench":  # That may run the user's code, which must be heard.
        context.with_resource(quiet_decoders())


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command line, or `arguments` in its place, and give the exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A name may have letters that the locale lacks.
    try:
        with listening(_show_warning):
            status: int = app(arguments, prog_name="headrace", standalone_mode=False) or 0
        sys.stdout.flush()
        return status
    except (KeyboardInterrupt, typer.Abort):
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes again as it exits.
        return 1
    except (hr.Error, OSError) as error:
        message, status = str(error), 1
    except Exception as error:
        # A usage error. Its class is Click's or Typer's own, depending on Typer's version.
        if not hasattr(error, "format_message"):
            raise
        message, status = error.format_message().replace("\n\t", " "), 2
    warn(with_options(message))
    return status


def _show_warning(record: logging.LogRecord) -> None:
    if sample_error(record) is None:  # Each command reports bad samples in its own way.
        warn(with_options(record.getMessage()))
