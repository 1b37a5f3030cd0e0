"""The `headrace` command. Each subcommand has a file, and uses only headrace's public names."""

import sys
from importlib.metadata import version
from typing import Annotated

import typer

import headrace as hr
from headrace.cli.demo import demo
from headrace.cli.text import printable

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
app.command()(demo)


@app.callback(invoke_without_command=True)
def _options(
    context: typer.Context,
    show_version: Annotated[bool, typer.Option("--version", help="Print the version and exit.")] = False,
) -> None:
    """An asyncio streaming data engine for ML training."""
    if show_version or context.invoked_subcommand is None:
        print(f"headrace {version('headrace')}" if show_version else context.get_help())
        raise typer.Exit


def main() -> int:
    try:
        return app(standalone_mode=False) or 0
    except (hr.Error, OSError) as error:
        message, status = str(error), 1
    except Exception as error:
        # A usage error. Its class is Click's or Typer's own, depending on Typer's version.
        if not hasattr(error, "format_message"):
            raise
        message, status = error.format_message(), 2
    print(f"headrace: {printable(message)}", file=sys.stderr)
    return status
