"""Count a run's requests and bytes against S3, as served by moto on loopback.

python -m benchmarks.speed.s3_reads FOLDER
"""

from __future__ import annotations

import logging
import os
import sys
from collections import Counter
from pathlib import Path
from threading import Thread
from typing import Any

import fsspec
from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import make_server

import pcaqs_airflow

moto = DomainDispatcherApplication(create_backend_app)
requests: Counter[str] = Counter()
served: Counter[str] = Counter()


def counting(environ: dict[str, Any], start_response: Any) -> list[bytes]:
    bucket = environ["PATH_INFO"].split("/")[1]
    body = list(moto(environ, start_response))
    requests[bucket] += 1
    served[bucket] += sum(map(len, body))
    return body


if __name__ == "__main__":
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = make_server("127.0.0.1", 0, counting, threaded=True)
    Thread(target=server.serve_forever, daemon=True).start()
    endpoint = f"http://127.0.0.1:{server.port}"
    fsspec.config.conf["s3"] = {"key": "dummy", "secret": "dummy", "endpoint_url": endpoint}
    fs = fsspec.filesystem("s3")
    fs.mkdir("source")
    fs.mkdir("work")
    fs.put(f"{sys.argv[1]}/", "source/table/", recursive=True)
    requests.clear()
    served.clear()

    places = ("s3://source/table", "s3://work/sample.parquet")
    rows = pcaqs_airflow.run(*places, workdir="s3://work/runs", rate=0.05, key="id")["source_rows"]

    size = sum(file.stat().st_size for file in Path(sys.argv[1]).iterdir())
    print(f"{rows:,} rows: the source was read {served['source'] / size:.3f} times", end=" ")
    print(f"in {requests['source']} requests; workdir and destination took {requests['work']}.")
    strata = sum(i["size"] for p, i in fs.find("work", detail=True).items() if "/strata" in p)
    print(f"Artifacts that grow with the source: {strata / rows:.2f} bytes a row.")
