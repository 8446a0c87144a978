"""The software, hardware and time of a run."""

import json
import os
import platform
import shutil
import subprocess
import time
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any

_LIBRARIES = ("oodbench", "torch", "torchdiffeq", "numpy", "scipy", "scikit-learn", "pillow")


class Stopwatch:
    def __init__(self) -> None:
        self.started, self._clock = datetime.now(UTC).isoformat(timespec="seconds"), time.monotonic()
        self._commit = _commit()

    def provenance(self, hardware: str) -> dict[str, Any]:
        return {
            "started": self.started,
            "seconds": round(time.monotonic() - self._clock, 1),
            "device": hardware,
            "commit": self._commit,
            "versions": {"python": platform.python_version()} | {name: metadata.version(name) for name in _LIBRARIES},
        } | ({"workflow_run": run} if (run := workflow_run()) else {})


def workflow_run() -> str | None:
    """The number of the run of a GitHub workflow that this process is part of."""
    return os.environ.get("GITHUB_RUN_ID")


def _commit() -> str | None:
    """oodbench's own commit, from its checkout or from pip's record of a git URL. A plain wheel has none."""
    checkout = Path(__file__).resolve().parents[2]
    if (checkout / ".git").exists() and shutil.which("git"):

        def git(*words: str) -> str:
            return subprocess.run(["git", "-C", checkout, *words], capture_output=True, text=True).stdout.strip()

        commit = git("describe", "--always", "--abbrev=40", "--exclude=*")
        # Only code counts, since each run changes the leaderboard.
        changed = git("diff", "--name-only", "HEAD", "--", "*.py", "*.cpp", "*.h")
        return f"{commit}-dirty" if commit and changed else commit or None
    origin = json.loads(metadata.distribution("oodbench").read_text("direct_url.json") or "{}")
    return origin.get("vcs_info", {}).get("commit_id")
