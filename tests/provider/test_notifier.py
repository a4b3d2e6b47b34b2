"""The manual's notifier, with Airflow's SMTP provider and a mail server on loopback."""

import email.policy
import html
import json
import re
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace

import pytest
from aiosmtpd.controller import Controller

import pcaqs_airflow
from tests.provider.home import ROOT
from tests.samples import mixed_table, write_files
from tests.servers import free_port


@pytest.fixture
def inbox(monkeypatch):
    messages = []

    async def keep(server, session, envelope):
        messages.append(email.message_from_bytes(envelope.content, policy=email.policy.default))
        return "250 OK"

    server = Controller(SimpleNamespace(handle_DATA=keep), "127.0.0.1", free_port())
    connection = {"conn_type": "smtp", "host": "127.0.0.1", "port": server.port}
    connection["extra"] = {"disable_ssl": True, "disable_tls": True}
    monkeypatch.setenv("AIRFLOW_CONN_SMTP_DEFAULT", json.dumps(connection))
    server.start()
    yield messages
    server.stop()


@pytest.mark.skipif(
    version("apache-airflow").startswith("3.1."),
    reason="In Airflow 3.1, a real worker gives callbacks the exception, but dag.test() does not.",
)
def test_a_refusal_reaches_the_manual_s_notifier(airflow, options, inbox, tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/airflow.md").read_text(), re.S)
    (example,) = [block for block in blocks if "SmtpNotifier" in block]
    pcaqs_airflow.run(**options, as_of="2020-01-01")
    write_files(mixed_table(1000), Path(options["source"]), files=2)

    run = airflow.run_code(example.replace("/data/", f"{tmp_path}/"), "orders")

    (message,) = inbox
    verdict, body = run.xcoms["validate"], message.get_body().get_content()
    assert message["Subject"] == "orders: orders.validate failed"
    assert "1,000" in verdict["reasons"][0]
    assert verdict["reasons"][0] in html.unescape(body)
    assert verdict["report_url"] in html.unescape(body)
    assert "press Trigger" in body
