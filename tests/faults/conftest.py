from tests.io.conftest import bench  # noqa: F401
from tests.servers import postgres, postgres_server  # noqa: F401
