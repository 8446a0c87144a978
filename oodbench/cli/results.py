"""The commands that compare, publish and check results."""

import contextlib
import json
import sys
from pathlib import Path
from typing import Any

import click

from .._util.errors import OodbenchError
from ..config.run_config import TO_RUN, Stage
from .options import as_json, option, options_of, own_files, typed


@click.command()
@click.argument("results", nargs=-1, metavar="[RESULT.json]...")
@option("detector", multiple=True, help="Repeatable. See `oodbench list`.")
@option("seed", multiple=True, default=(), show_default=False, help="Repeatable; by default 0.")
@option("eps", multiple=True, help="A budget, with pixels in [0, 1]; repeatable.")
@option("train_eps", help="The budget that detectors train against. By default --eps, or the usual one for several.")
@options_of(TO_RUN, without=("detector", "seed", "eps", "train_eps"))
@as_json
def compare(results: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Compare detectors over seeds and budgets, or stored results, and write tables and figures for a paper."""
    from ..commands.compare import compare

    with contextlib.redirect_stdout(sys.stderr):
        comparison = compare(*results, **typed(options))
    click.echo(json.dumps(comparison.as_json()) if as_json else comparison)
    if comparison.failures:
        raise OodbenchError(f"{len(comparison.failures):,} of the runs failed, and their detectors are left out.")


@click.command()
@click.argument("directory", default="leaderboard", type=click.Path(path_type=Path))
@click.option("--check", is_flag=True, help="Write nothing, and fail if a page is not what the scores give.")
def leaderboard(directory: Path, check: bool) -> None:
    """Write the leaderboard in DIRECTORY, as Markdown, HTML, CSV and LaTeX, from the result files there."""
    if not (directory / "results").is_dir():
        raise OodbenchError(f"There is no folder {directory / 'results'}. Results come from `oodbench run`.")
    from ..reporting.leaderboard.pages import check_leaderboard, update_leaderboard

    if check:
        if problems := check_leaderboard(directory):
            advice = "Restore any damaged or edited result, and then run `oodbench leaderboard`."
            raise OodbenchError("\n".join(["The leaderboard fails its check.", *problems, advice]))
        click.echo(f"Every figure in {directory} is what the stored scores give.")
        return
    page, unreadable = update_leaderboard(directory)
    click.echo(page)
    if unreadable:
        raise OodbenchError(f"The leaderboard was written without {unreadable} of the result files.")


@click.command()
@click.argument("id_scores")
@click.argument("ood_scores")
@click.option("--lower-is-ood", is_flag=True, help="For confidences. By default a higher score means more OOD.")
@click.option("--column", metavar="NAME|N", help="The scores' heading, or their place counted from 1.")
@as_json
def metrics(as_json: bool, **options: Any) -> None:
    """Give the AUROC, AUPR and FPR95 of scores from elsewhere, in two .csv, .txt, .npy or .npz files."""
    from ..commands.metrics import described, metrics

    found = metrics(**options)
    # With --json the words go to standard error, so that they still say which way the scores were read.
    click.echo(described(found, options["lower_is_ood"]), err=as_json)
    if as_json:
        click.echo(json.dumps(found))


@click.command()
@click.argument("result", default="leaderboard")
@click.option("--detector", metavar="NAME|FILE.py:Class", help="Picks among the results, and names your own code.")
@own_files("checkpoint", "outliers", "set")
@click.option("--out", metavar="DIR|FILE.html", help="By default a folder in reports/, named after the result.")
@click.option("--samples", default=64, show_default=True, help="Images a set, for the plots that attack anew.")
@click.option("--refit", is_flag=True, help="Fit the detector if it is not in the cache.")
@options_of(Stage.MACHINE)
def report(**options: Any) -> None:
    """Write an HTML report and PNGs on RESULT: a result file, or your last run in a leaderboard's folder."""
    from ..commands import report as writing

    with contextlib.redirect_stdout(sys.stderr):
        page = writing.report(**options)
    click.echo(page)


@click.command()
@click.argument("images", type=click.Path(path_type=Path))
@click.option("--weights", required=True, metavar="FILE", help="An entry's fitted detector.")
@click.option("--name", default="submitted", show_default=True, help="The attack's name on the leaderboard.")
@click.option("--write-clean", is_flag=True, help="Only write the entry's clean test images to IMAGES, to start from.")
@click.option("--norm", default="linf", show_default=True, metavar="linf|l2", help="The entry's norm.")
@click.option("--eps", metavar="8/255", help="The entry's budget, if it is not the default one.")
@click.option("--detector", metavar="FILE.py:Class", help="As in the run, if it was your own.")
@own_files()
@option("out")
@options_of(Stage.MACHINE)
def rescore(images: Path, write_clean: bool, name: str, **options: Any) -> None:
    """Score the attacked images in the folder IMAGES with an entry's weights, and add them to that entry."""
    from ..commands.rescore import Rescoring

    with contextlib.redirect_stdout(sys.stderr):
        challenge = Rescoring(**options)
        done = "\n".join(map(str, challenge.write_clean(images))) if write_clean else challenge.rescore(images, name)
    click.echo(done)


@click.command()
@click.argument("results", nargs=-1, required=True, metavar="RESULT.json...")
@click.option("--weights", metavar="FILE|DIR", help="Saved detectors, to take in place of a fit.")
@click.option("--detector", metavar="FILE.py:Class", help="As in the run, if it was your own.")
@own_files("checkpoint", "outliers", "set")
@options_of(Stage.MACHINE)
def verify(results: tuple[str, ...], **options: Any) -> None:
    """Score each result's images again, and attack a random 32 of them.

    The exit status is 1 if any result fails, and otherwise 3 if any cannot be checked.
    """
    from ..commands.verify import verify

    with contextlib.redirect_stdout(sys.stderr):
        found = verify(*results, **options)
    for file, outcome, reason in found:
        click.echo(f"{file}: {outcome}. {reason}")
    outcomes = {each.outcome for each in found}
    sys.exit(1 if "failed" in outcomes else 3 if "unchecked" in outcomes else 0)


COMMANDS = [compare, leaderboard, metrics, report, rescore, verify]
