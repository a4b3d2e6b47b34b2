"""The run folder: checksummed files, and a manifest for each finished stage."""

from pcaqs_airflow.artifacts.run_folder import Manifest, RunFolder, folder_name
from pcaqs_airflow.artifacts.shelf import Shelf, Stored

__all__ = ["Manifest", "RunFolder", "Shelf", "Stored", "folder_name"]
