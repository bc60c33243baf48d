"""The folders that the TUI works in, and the runs that it has open."""

from collections import OrderedDict
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from pbench.config import DEFAULT_DATA_DIR, LOG_DIR, OUTPUT_DIR
from pbench.store.find import Listed
from pbench.store.folder import RunFolder

if TYPE_CHECKING:
    from pbench.index.paths import IndexPaths
    from pbench.store.reader import RunReader

_READERS_KEPT = 4


@dataclass
class Workspace:
    output_dir: Path = OUTPUT_DIR
    log_dir: Path = LOG_DIR
    db: Path | None = None
    data_dir: Path = DEFAULT_DATA_DIR
    sql: str = ""  # what the SQL pane's editor holds, kept while the user is elsewhere
    _readers: "OrderedDict[tuple[str, str | None], RunReader]" = field(default_factory=OrderedDict)

    @property
    def settings(self) -> dict[str, str]:
        """Returns the folders that are not the usual ones, as settings of `pbench run`."""
        usual = {"output_dir": OUTPUT_DIR, "log_dir": LOG_DIR, "db": None, "data_dir": DEFAULT_DATA_DIR}
        return {name: str(getattr(self, name)) for name, value in usual.items() if getattr(self, name) != value}

    @property
    def flags(self) -> list[str]:
        return [f"--{name.replace('_', '-')}={value}" for name, value in self.settings.items()]

    @property
    def index(self) -> "IndexPaths":
        from pbench.index.paths import IndexPaths

        return IndexPaths(self.output_dir, self.log_dir, self.db)

    def reader(self, run: Listed) -> "RunReader":
        from pbench.store.reader import RunReader

        key = run.path, run.run_id
        reader = self._readers.pop(key, None) or RunReader(RunFolder(Path(run.path)), self.output_dir, self.log_dir)
        self._readers[key] = reader
        while len(self._readers) > _READERS_KEPT:
            self._readers.popitem(last=False)
        return reader
