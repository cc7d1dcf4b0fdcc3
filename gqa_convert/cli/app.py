"""Typer commands, made from the options classes so that each flag is defined once."""

import atexit
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import MISSING, Field
from inspect import Parameter, Signature
from typing import Annotated, Any, get_args, get_origin

import typer

import gqa_convert
from gqa_convert.api import COMMANDS, Command
from gqa_convert.validation import choices, flag, is_count
lazy from gqa_convert.cli.outcome import execute

# Plain help keeps rich's import out of `--help`.
app = typer.Typer(add_completion=False, no_args_is_help=True, rich_markup_mode=None)


def _version(asked: bool) -> None:
    if asked:
        typer.echo(f"gqa-convert {gqa_convert.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Turn a multi-head-attention checkpoint into a grouped-query one.

    Counts accept 250k and 5M. Exit status: 0 done, 1 failed, 2 refused, 3 a gate failed,
    130 interrupted.
    """


def _parameter(item: Field[Any]) -> Parameter:
    kind: Any = str
    text, default, origin = item.metadata["help"], item.default, get_origin(item.type)
    metavar = "N" if is_count(item) else "|".join(choices(item)) or "TEXT"
    if item.type is bool:
        kind = bool
    elif origin is Sequence:
        kind, default = list[str], None
    elif float in (item.type, *get_args(item.type)):
        kind, metavar = float, "X"
    shown = kind is not bool and default not in (None, MISSING)
    info = (
        typer.Option(
            flag(item.name),
            help=text,
            metavar=None if kind is bool else metavar,
            show_default=shown,
        )
        if item.kw_only
        else typer.Argument(help=text, metavar=item.name.upper())
    )
    default = Parameter.empty if default is MISSING else default
    return Parameter(
        item.name, Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, info]
    )


def _switch(name: str, option: str, text: str) -> Parameter:
    annotation = Annotated[bool, typer.Option(option, help=text)]
    return Parameter(name, Parameter.KEYWORD_ONLY, default=False, annotation=annotation)


def _handler(command: Command) -> Callable[..., None]:
    items = command.fields

    def handle(as_json: bool, debug: bool, **given: Any) -> None:
        def job() -> Any:
            return command.call(**{name: one for name, one in given.items() if one is not None})

        raise typer.Exit(execute(job, as_json, debug))

    switches = [
        _switch("as_json", "--json", "Print one JSON object."),
        _switch("debug", "--debug", "Show the traceback of an error."),
    ]
    vars(handle)["__signature__"] = Signature([*map(_parameter, items), *switches])
    handle.__annotations__ = {}
    return handle


for _name, _command in COMMANDS.items():
    app.command(_name, help=_command.call.__doc__)(_handler(_command))


def main() -> None:
    # torch then asks for huge pages, which makes its many large CPU allocations much cheaper.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    status = 1

    # Tearing down all that torch imported takes seconds. As the first to be registered, this runs
    # after every library's own cleanup.
    @atexit.register
    def leave() -> None:
        for stream in filter(None, (sys.stdout, sys.stderr)):
            with suppress(OSError):
                stream.flush()
        os._exit(status)

    try:
        app(prog_name="gqa-convert")
    except SystemExit as end:
        status = end.code if isinstance(end.code, int) else int(end.code is not None)
        raise
