"""The run folder, and a workdir's history, rollback and pruning."""
