"""Files as a source: one file, a folder or a glob."""

from __future__ import annotations

from dataclasses import dataclass

from pcaqs_airflow.config import Settings
from pcaqs_airflow.engines import Engine
from pcaqs_airflow.io.address import check_option_names, optional_import
from pcaqs_airflow.io.files.listing import FileSet, split_by_format
from pcaqs_airflow.io.parquet.footers import snapshot_files
from pcaqs_airflow.io.snapshot import Snapshot, SnapshotTable
from pcaqs_airflow.storage import Location


@dataclass(frozen=True)
class FileSource:
    files: FileSet
    settings: Settings

    def covers(self, place: object) -> bool:
        return isinstance(place, Location) and self.files.covers(place)

    def snapshot(
        self, folder: Location, engine: Engine, previous: Snapshot | None = None
    ) -> SnapshotTable:
        options = dict(self.settings.read_options or {})
        form, files = split_by_format(self.files.files(), options.pop("format", None), self.files)
        root = self.files.base
        if form != "parquet":
            with optional_import(f"Reading {form.upper()}"):
                from pcaqs_airflow.io.text.extraction import extract_text
            return extract_text(root, files, form, options, self.settings, folder, engine)
        check_option_names("For Parquet, read_options", options, ["format"])
        if self.settings.where:
            with optional_import("Filtering files with where"):
                from pcaqs_airflow.io.parquet.filtered import extract_matching
            return extract_matching(root, files, self.settings, folder, engine)
        return snapshot_files(root, files, self.settings, engine)
