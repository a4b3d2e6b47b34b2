"""A task's options: rendered by Airflow, and shown by it without their secrets."""

from __future__ import annotations

import inspect
import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from datetime import date
from typing import Any, TypeVar
from urllib.parse import unquote

from airflow.providers.common.compat.sdk import conf, mask_secret
from airflow.sdk import BaseOperator, XComArg

from pcaqs_airflow.config import HIDDEN, OPTIONS, Settings, check_names, parsers
from pcaqs_airflow.errors import SettingsError
from pcaqs_airflow.redaction import redact

Function = TypeVar("Function", bound=Callable[..., Any])

TASK_ARGUMENTS = frozenset(inspect.signature(BaseOperator.__init__).parameters) - {*OPTIONS}


@dataclass(frozen=True, repr=False)
class TaskOptions:
    """Not a dict, which Airflow would store and display whole."""

    given: dict[str, Any]

    def serialize(self) -> dict[str, Any]:
        """What the serialized DAG and the rendered fields hold."""
        return {
            name: HIDDEN if OPTIONS[name].private else _shown(value)
            for name, value in self.given.items()
            if value is not None
        }

    def __repr__(self) -> str:
        return repr(self.serialize())

    def mask_secrets(self) -> None:
        """Have Airflow mask them wherever a library repeats them, such as in a traceback."""
        texts = [value for value in self.given.values() if isinstance(value, str)]
        mappings = [value for value in self.given.values() if isinstance(value, Mapping)]
        texts += [f"{name}={item}" for each in mappings for name, item in each.items()]
        mask_secret([secret for text in texts for secret in _secrets_in(text)])


def take_options(arguments: dict[str, Any]) -> dict[str, Any]:
    """Remove from `arguments`, and return, those that are not Airflow's."""
    names = [n for n in arguments if n not in TASK_ARGUMENTS and not n.startswith("_airflow")]
    check_names(names)
    return {name: arguments.pop(name) for name in names}


def lists_every_option(init: Function) -> Function:
    """Name the options in a signature, where `default_args`, `partial` and `help` look."""
    *named, rest = inspect.signature(init).parameters.values()
    options = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None)
        for name in OPTIONS
        if name != "job"
    ]
    init.__signature__ = inspect.Signature([*named, *options, rest])  # type: ignore[attr-defined]
    return init


def workdir_or_default(given: Any) -> str:
    configured = conf.get("pcaqs", "workdir", fallback=None)
    if workdir := Settings.parse({"workdir": given}).workdir or configured:
        return str(workdir)
    raise SettingsError(
        "workdir is required, since tasks may run on different machines. Give a folder or URI "
        "that every worker can reach, or set [pcaqs] workdir in Airflow's configuration."
    )


def _shown(value: Any) -> Any:
    """JSON that is the same at every parse, so that the DAG's version is too."""
    if value is None or isinstance(value, bool | int | float):
        return value
    if isinstance(value, Mapping):
        return {str(key): _shown(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_shown(item) for item in value]
    if isinstance(value, str | date | XComArg):
        return redact(str(value))
    if isinstance(value, os.PathLike) or hasattr(value, "conn_id"):
        return redact(parsers.location(value))
    return f"<{type(value).__name__}>"


def _secrets_in(text: str) -> Iterator[str]:
    """What `redact` hides in `text`, as written and percent-decoded."""
    kept = map(re.escape, redact(text).split(HIDDEN))
    if match := re.fullmatch("(.*)".join(kept), text, re.DOTALL):
        for secret in match.groups():
            yield from {secret, unquote(secret)}
