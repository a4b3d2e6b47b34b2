"""The user's suite as JSON, which the first task can read without Great Expectations."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

from pcaqs_airflow.config import GateConfig, parsers
from pcaqs_airflow.errors import SettingsError
from pcaqs_airflow.storage import Connections, locate


def suite_entries(config: GateConfig, connections: Connections) -> list[Any]:
    """Its expectations, each with the file's parameters. An empty suite would pass, so fails."""
    suite = config.suite
    entries = _read(suite, connections) if isinstance(suite, str) else suite
    if suite is not None and not entries:
        raise SettingsError("The suite has no expectations. Add one, or leave suite unset.")
    return entries or []


def _read(uri: str, connections: Connections) -> Any:
    places = [locate(uri, connections)]
    if places[0].is_local and "://" not in uri and not Path(uri).expanduser().is_absolute():
        home = Path(os.environ.get("AIRFLOW_HOME", "~/airflow"))
        places.append(locate(str(home / uri), connections))
    place = next((place for place in places if place.info()), None)
    if place is None:
        raise SettingsError(
            f"There is no suite at {' or '.join(map(str, places))}. Check the path."
        )
    try:
        document = json.loads(place.read_bytes())
        return parsers.suite(document if isinstance(document, dict) else list(document))
    except (ValueError, KeyError, TypeError, IsADirectoryError):
        raise SettingsError(
            f'{place} is not a GX suite. It must be JSON with a list of "expectations".'
        ) from None
