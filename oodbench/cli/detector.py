"""The commands that start, check, save and use one detector."""

import contextlib
import shlex
import sys
from pathlib import Path
from typing import Any

import click

from .._util.errors import OodbenchError
from .._util.files import refuse_other_file, refuse_other_format, write_text
from ..config.run_config import TO_FIT
from .options import option, options_of, typed

_ACCEPT = click.option(
    "--accept",
    type=click.FloatRange(0, 1, min_open=True),
    default=0.95,
    show_default=True,
    help="The share of new ID images that the threshold accepts.",
)
_CONFORMAL = click.option(
    "--conformal/--no-conformal", default=True, help="Off, it is the plain quantile of the held-out scores."
)


@click.command()
@click.argument("detector")
@click.option("--ood", metavar="DATA", help="The OOD set. The ID set has a default.")
@options_of(TO_FIT, without=("detector",))
def check(detector: str, **options: Any) -> None:
    """Test a detector's contract: shape, sign, batch independence, gradients, saving and loading."""
    from ..commands.check import findings

    with contextlib.redirect_stdout(sys.stderr):
        found = dict(findings(detector, **typed(options)))
    for name, problem in found.items():
        click.echo(f"{name:<20} {f'FAILED  {problem}' if problem else 'ok'}")
    if failed := [name for name, problem in found.items() if problem]:
        raise OodbenchError(f"{detector} fails: {', '.join(failed)}.")


@click.command()
@option("detector", required=True)
@click.option("--save", required=True, type=click.Path(path_type=Path), metavar="FILE", help="For the fitted detector.")
@click.option("--held-out", metavar="DIR", help="Other ID images, on which to set the stored threshold.")
@option("ood", help="An OOD set, to learn what share of it the threshold catches; repeatable.")
@options_of(TO_FIT, without=("detector",))
def fit(save: Path, **options: Any) -> None:
    """Fit a detector and save it, with its backbone and its threshold, as one file."""
    from ..commands.fit import fit_and_describe
    from ..fitting.fitted_detector import claim_file
    from ..results.wording import backbone_summary

    claim_file(save)
    with contextlib.redirect_stdout(sys.stderr):
        fitted, sentences = fit_and_describe(**typed(options))
        fitted.save(save)
    click.echo("\n".join([f"Backbone: {backbone_summary(fitted.facts['backbone'])}", *fitted.notes, *sentences]))
    click.echo(f"Saved: {save}")


@click.command()
@click.argument("paths", nargs=-1, required=True, type=click.Path(path_type=Path))
@option("load", help="A detector saved by `oodbench fit`. Without it, one is fitted.")
@click.option("--out", type=click.Path(path_type=Path, dir_okay=False), help="The CSV file, if not standard output.")
@_ACCEPT
@click.option("--held-out", type=click.Path(path_type=Path), metavar="DIR", help="Other ID images to set it on.")
@_CONFORMAL
@click.option("--robust", is_flag=True, help="Set it on attacked images.")
@options_of(TO_FIT)
def score(paths: tuple[Path, ...], out: Path | None, **options: Any) -> None:
    """Score the image files and folders PATHS, and write a CSV with a verdict on each image."""
    from ..commands.score import score
    from ..evaluation.score_table import is_table

    if out:
        refuse_other_format(out, ".csv")
        refuse_other_file(out, "a table of scores", is_table)
    with contextlib.redirect_stdout(sys.stderr):
        table, summary = score(paths, **typed(options))
    if out:
        write_text(out, table)
    else:
        click.echo(table, nl=False)
    click.echo(summary, err=True)


@click.command()
@option("load", required=True, help="A detector saved by `oodbench fit`.")
@click.option("--save", required=True, type=click.Path(path_type=Path), metavar="FILE", help="FILE.onnx or FILE.pt2.")
@_ACCEPT
@_CONFORMAL
@option("detector", help="The saved detector's class, if it is your own.")
@option("backbone", help="Its network, if that is your own.")
def export(**options: Any) -> None:
    """Write a saved detector, with its preprocessing and threshold, as a file that runs without oodbench."""
    from ..commands.export import export

    click.echo(f"Checked and saved: {export(**options)}")


@click.command()
@click.argument("name")
def new(name: str) -> None:
    """Write NAME.py, a working detector to start from."""
    from ..commands.new import write_detector

    detector = shlex.quote(write_detector(name))
    click.echo(f"Edit its score, then:\n  oodbench check {detector}\n  oodbench run --detector {detector}")


COMMANDS = [new, check, fit, score, export]
