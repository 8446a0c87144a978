"""The file that `oodbench new` writes."""

import keyword
import re
import sys
from pathlib import Path

from .._util.errors import OodbenchError
from .._util.files import refuse_other_file, write_text

_DETECTOR = """\
import oodbench


class {name}(oodbench.Detector):
    def __init__(self, temperature: float = 1.0):  # --set temperature=2
        super().__init__()
        self.temperature = temperature

    def fit(self, task):  # also task.train, task.features(task.train) and task.outliers
        self.backbone = task.backbone

    def score(self, x):  # images in [0, 1] to one score each, higher for more OOD
        return -(self.backbone(x) / self.temperature).logsumexp(dim=1)
"""


def write_detector(given: str) -> str:
    """Write the file, and return its name as `--detector` takes it."""
    path = Path(given.removesuffix(".py") + ".py").expanduser()
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_-]*", path.stem):
        raise OodbenchError(f"A detector's name is a letter and then letters, digits, - or _, not {path.stem!r}.")
    name = "".join(word[:1].upper() + word[1:] for word in re.split(r"[-_]", path.stem))
    if keyword.iskeyword(name) or path.stem in (*sys.stdlib_module_names, "oodbench", "torch", "numpy"):
        raise OodbenchError(f"Python already uses the name {path.stem}. Choose another.")
    refuse_other_file(path, "an empty file")
    write_text(path, _DETECTOR.format(name=name))
    return f"{path}:{name}"
