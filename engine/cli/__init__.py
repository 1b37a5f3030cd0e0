"""The `headrace` command. It learns of each format from a `formats.Format`."""

import io
import logging
import os
import re
import sys
from collections.abc import Sequence
from importlib.metadata import version
from typing import Annotated

import typer

import headrace as hr
from headrace.cli import cache
from headrace.cli.bench import bench
from headrace.cli.check import check
from headrace.cli.convert import convert
from headrace.cli.dataset import listening, sample_error
from headrace.cli.demo import demo
from headrace.cli.inspect import inspect
from headrace.cli.mean import mean
from headrace.cli.output import quiet_decoders, warn
from headrace.cli.preview import preview

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
for _command in (inspect, preview, check, bench, convert, mean, demo):
    app.command()(_command)
app.add_typer(cache.app, name="cache")


@app.callback(invoke_without_command=True)
def _options(
    context: typer.Context,
    show_version: Annotated[bool, typer.Option("--version", help="Print the version and exit.")] = False,
) -> None:
    """An asyncio streaming data engine for ML training."""
    if show_version or context.invoked_subcommand is None:
        print(f"headrace {version('headrace')}" if show_version else context.get_help())
        raise typer.Exit
    if context.invoked_subcommand != "bench":  # `bench` may run the user's code, whose stderr must show.
        context.with_resource(quiet_decoders())


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command with `arguments`, or else with `sys.argv`, and return the exit status."""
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
    warn(_with_options(message))
    return status


def _show_warning(record: logging.LogRecord) -> None:
    if sample_error(record) is None:  # Each command reports bad samples in its own way.
        warn(_with_options(record.getMessage()))


def _with_options(message: str) -> str:
    """A source's message, with the command's options in place of the arguments path=, label= and root=."""
    message = re.sub(r"\blabel=\[\]", "--label ''", message)
    return re.sub(
        r"(?:(?<=with )|(?<=and ))(path|label|root)=(?=[. ])",
        lambda found: "--" + found[1].replace("path", "image"),
        message,
    )
