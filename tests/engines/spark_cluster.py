"""A Spark cluster on loopback: two executor processes, and a Spark Connect server."""

import json
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import pytest

from tests.servers import free_port, unavailable


@dataclass(frozen=True)
class Cluster:
    session: Any
    folder: Path
    connect_port: int

    def executors(self):
        driver = psutil.Process(self.session.sparkContext._gateway.proc.pid)
        return [
            child
            for child in driver.children()
            if child.status() != psutil.STATUS_ZOMBIE
            and any("ExecutorBackend" in word for word in child.cmdline())
        ]

    def active_jobs(self):
        return self.session.sparkContext.statusTracker().getActiveJobsIds()

    def events(self, kind):
        self.session.sparkContext._jsc.sc().listenerBus().waitUntilEmpty()
        (log,) = (self.folder / "events").glob("app-*")
        lines = log.read_text().split("\n")[:-1]
        return [event for event in map(json.loads, lines) if event["Event"].endswith(kind)]

    def failed_tasks(self):
        reasons = [event["Task End Reason"]["Reason"] for event in self.events("TaskEnd")]
        return [reason for reason in reasons if reason not in ("Success", "TaskKilled")]

    def logs(self):
        """The event log, and all that the driver and the executors have logged."""
        places = [*self.folder.glob("events/app-*"), *self.folder.glob("home/work/*/*/std*")]
        return {path: path.read_bytes() for path in [*places, self.folder / "driver.log"]}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Started as a job starts it, from an Airflow connection, which must stop it again."""
    try:
        import pyspark
    except ImportError:
        unavailable("pyspark")
    if not shutil.which("java"):
        unavailable("Java")
    from pcaqs_airflow.engines.spark_session import open_session
    from pcaqs_airflow.provider.connections import AirflowConnections

    folder, port = tmp_path_factory.mktemp("spark"), free_port()
    home = _spark_home(folder, Path(pyspark.__file__).parent)
    (folder / "events").mkdir()
    quick_start = "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC"
    extra = {
        "spark.plugins": "org.apache.spark.sql.connect.SparkConnectPlugin",
        "spark.connect.grpc.binding.address": "127.0.0.1",
        "spark.connect.grpc.binding.port": port,
        "spark.connect.session.manager.maintenanceInterval": "1s",
        "spark.master.rest.enabled": "false",
        "spark.default.parallelism": 2,
        "spark.eventLog.enabled": "true",
        "spark.eventLog.dir": str(folder / "events"),
        "spark.eventLog.compress": "false",
        "spark.eventLog.rolling.enabled": "false",
        "spark.sql.warehouse.dir": str(folder / "warehouse"),
        "spark.driver.extraJavaOptions": f"{quick_start} -Dlog.file={folder}/driver.log",
        "spark.executor.extraJavaOptions": f"{quick_start} -Dlog.file=stdlog",
        # What an executor would use if it fell back on its surroundings.
        "spark.executorEnv.AWS_ENDPOINT_URL": f"http://127.0.0.1:{free_port()}",
        "spark.executorEnv.AWS_ACCESS_KEY_ID": "ambient",
        "spark.executorEnv.AWS_SECRET_ACCESS_KEY": "ambient",
    }
    connection = {"conn_type": "spark", "host": "local-cluster[2,1,1024]", "extra": extra}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AIRFLOW_CONN_CLUSTER", json.dumps(connection))
        patch.setenv("SPARK_HOME", str(home))
        patch.setenv("SPARK_LOCAL_IP", "127.0.0.1")
        patch.setenv("SPARK_LOCAL_DIRS", str(folder / "local"))
        patch.setenv("SPARK_SCALA_VERSION", "2.13")
        patch.setenv("PYSPARK_PYTHON", sys.executable)
        with open_session("cluster", AirflowConnections()) as session:
            java = session.sparkContext._gateway.proc
            yield Cluster(session, folder, port)
    was_stopped = pyspark.SparkContext._active_spark_context is None
    pyspark.SparkContext._gateway.shutdown()
    pyspark.SparkContext._gateway = pyspark.SparkContext._jvm = None
    java.stdin.close()
    java.wait(60)
    assert was_stopped


def _spark_home(folder, installed):
    """Workers write their logs in Spark's home, so give them one outside the installed package."""
    home = folder / "home"
    (home / "conf").mkdir(parents=True)
    (home / "RELEASE").touch()
    for name in ("bin", "jars", "python"):
        (home / name).symlink_to(installed / name)
    (home / "conf/log4j2.properties").write_text(
        "rootLogger.level = info\n"
        "rootLogger.appenderRef.file.ref = file\n"
        "appender.file.type = File\n"
        "appender.file.name = file\n"
        f"appender.file.fileName = ${{sys:log.file:-{folder}/launcher.log}}\n"
    )
    return home
