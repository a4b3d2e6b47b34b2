"""Command-line options made from the one declaration of each setting."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection
from typing import Any, TypeVar

import click

from pcaqs_airflow.config import OPTIONS, Settings, parsers
from pcaqs_airflow.config.files import load_settings
from pcaqs_airflow.errors import SettingsError

Command = TypeVar("Command", bound=Callable[..., Any])

_ARGUMENTS = ("source", "destination")
_TEMPLATE = re.compile(r"\{\{.*\}\}|\{%.*%\}")


def setting_options(names: Collection[str]) -> Callable[[Command], Command]:
    """Add --config, and an option for each named setting."""

    def decorate(command: Command) -> Command:
        for name in reversed(OPTIONS):
            if name in names and name not in _ARGUMENTS:
                command = _click_option(name)(command)
        return click.option(
            "--config", metavar="FILE", help="A YAML file of options. The command line wins."
        )(command)

    return decorate


def output_options(command: Command) -> Command:
    command = click.option("--quiet", "-q", is_flag=True, help="Log only warnings.")(command)
    return click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")(
        command
    )


def gather(given: dict[str, Any], names: Collection[str]) -> dict[str, Any]:
    """The options from the command line, over those of `names` in the --config file."""
    config = given.pop("config")
    typed = {name: _joined(name, value) for name, value in given.items() if value not in (None, ())}
    filed = load_settings(config) if config else {}
    if "exclude" in typed:  # Excluding one more column must not let the others through.
        typed["exclude"] += Settings.parse({"exclude": filed.get("exclude")}).exclude
    if typed.keys() & {"rate", "rows"}:
        filed |= {"rate": None, "rows": None}
    filed = {name: value for name, value in filed.items() if name in names and name not in typed}
    for name, value in filed.items():
        if _TEMPLATE.search(str(value)):
            raise SettingsError(
                f"In {config}, {name} is a template, which only Airflow renders. "
                "Give its value on the command line."
            )
    return filed | typed


def _click_option(name: str) -> Callable[[Command], Command]:
    option, spelling = OPTIONS[name], f"--{name.replace('_', '-')}"
    default = getattr(Settings(), name)
    help = option.help if default in (None, ()) else f"{option.help} Default: {default}."
    if option.parse is parsers.flag:
        return click.option(spelling, name, is_flag=True, default=None, help=option.help)
    if option.parse is parsers.names:
        return click.option(spelling, name, multiple=True, metavar="A,B", help=help)
    if isinstance(option.parse, parsers.Pairs):
        return click.option(spelling, name, multiple=True, metavar="NAME=VALUE|JSON", help=help)
    return click.option(spelling, name, metavar="VALUE", help=help)


def _joined(name: str, value: Any) -> Any:
    """One value for an option that was given several times."""
    if not isinstance(value, tuple):
        return value
    parts = [OPTIONS[name].read(name, part) for part in value]
    if OPTIONS[name].parse is parsers.names:
        return [item for part in parts for item in part]
    return {key: item for part in parts for key, item in part.items()}
