from tests.servers import postgres, postgres_server  # noqa: F401
