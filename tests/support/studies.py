"""Records a study over runs that exist, without running it."""

import os
from pathlib import Path

from pbench.config import OUTPUT_DIR
from pbench.store.study import StudyRecord, StudyRun, write_study


def record_study(name, arms, text=None, **fields):
    """`arms` has each arm's folders, in the order of the matrix. Returns the study's file."""
    file = Path(f"{name}.toml")
    file.write_text(text or f'name = "{name}"\n')
    runs = [
        StudyRun(run_id=folder.info.run_id, path=os.path.relpath(folder.path, OUTPUT_DIR), arm=arm, cell=cell)
        for arm, folders in arms.items()
        for cell, folder in enumerate(folders)
    ]
    record = {"created": "2026", "updated": "2026", "file": str(file.absolute()), "text": file.read_text()}
    write_study(OUTPUT_DIR, StudyRecord(name=name, arms=tuple(filter(None, arms)), runs=tuple(runs), **record | fields))
    return file
