"""Says which runs an index covers and where it is kept, without importing DuckDB."""

from pathlib import Path

from pbench.config import LOG_DIR, OUTPUT_DIR, absolute, index_file, probe_twin


class IndexPaths:
    def __init__(
        self,
        output_dir: Path = OUTPUT_DIR,
        log_dir: Path = LOG_DIR,
        db: Path | None = None,
        input_dir: Path | None = None,
    ) -> None:
        """Works out the paths. The scenarios in `input_dir` tell the naming of the reference's runs."""
        self.input_dir = input_dir
        self.output_dir = absolute(output_dir)
        self.log_dir = absolute(log_dir)
        self.db = absolute(db) if db else index_file(output_dir)
        self.wal = Path(f"{self.db}.wal")
        self.parts = Path(f"{self.db}.parts")

    @property
    def has_output(self) -> bool:
        return self.output_dir.is_dir() or probe_twin(self.output_dir).is_dir()
