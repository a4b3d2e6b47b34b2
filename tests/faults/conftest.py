from tests.servers import postgres, postgres_server  # noqa: F401
from tests.tables.conftest import bench  # noqa: F401
