from ._util import progress
from ._util.errors import OodbenchError, blamed_on, needing, require, unknown_name
from ._util.randomness import seeded
from .api.attack import Attack
from .api.benchmark import Benchmark
from .api.detector import Card, Detector, Reported
from .api.objective import Objective
from .api.protocol import Assessment, Materials, Protocol
from .api.task import Task
from .api.threat import Threat
from .commands.check import CHECKS, check
from .commands.compare import compare
from .commands.export import export
from .commands.fit import fit
from .commands.metrics import metrics
from .commands.report import report
from .commands.run import run
from .commands.sweep import sweep
from .commands.verify import verify
from .config.run_config import RunConfig
from .data.source import Contents, DataSource, Split
from .fitting.fitted_detector import FittedDetector, load
from .fitting.openood import from_openood
from .fitting.pytorch_ood import from_pytorch_ood
from .reporting.comparison import Comparison
from .reporting.report_attacks import Exhibit
from .results.result import Result

__version__: str
__all__ = [
    "CHECKS",
    "Assessment",
    "Attack",
    "Benchmark",
    "Card",
    "Comparison",
    "Contents",
    "DataSource",
    "Detector",
    "Exhibit",
    "FittedDetector",
    "Materials",
    "Objective",
    "OodbenchError",
    "Protocol",
    "Reported",
    "Result",
    "RunConfig",
    "Split",
    "Task",
    "Threat",
    "blamed_on",
    "check",
    "compare",
    "export",
    "fit",
    "from_openood",
    "from_pytorch_ood",
    "load",
    "metrics",
    "needing",
    "progress",
    "report",
    "require",
    "run",
    "seeded",
    "sweep",
    "unknown_name",
    "verify",
]
