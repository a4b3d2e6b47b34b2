"""Airflow's simple logins, with one user who may see every DAG but the training set's."""

from airflow.api_fastapi.auth.managers.simple.simple_auth_manager import SimpleAuthManager


class AuthManagerByDag(SimpleAuthManager):
    def is_authorized_dag(self, *, user, details=None, **kwargs):
        if user.username == "outsider" and details and details.id == "training_set_refresh":
            return False
        return super().is_authorized_dag(user=user, details=details, **kwargs)
