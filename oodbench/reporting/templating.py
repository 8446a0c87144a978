"""Pages from the files in templates/, and CSV. Every value is escaped for its format, so users' text stays text."""

import re
from typing import TYPE_CHECKING, Any

import jinja2
from markdown_it import MarkdownIt
from markupsafe import Markup

from .._util.files import as_cell
from ..results import wording

if TYPE_CHECKING:
    from pandas import DataFrame


def filled(template: str, **values: Any) -> str:
    if not template.endswith(".md"):
        return _HTML.get_template(template).render(**values)
    return re.sub(r"\n{3,}", "\n\n", _MARKDOWN.get_template(template).render(**values)).strip() + "\n"


def as_markdown(text: str) -> str:
    """On one line, and shown as it is."""
    line = " ".join(re.sub(r"[\x00-\x1f]", " ", text).split())
    return re.sub(r"([\\`*_\[\]<>|&~#!$@]|:(?! )|(?<=www)\.)", r"\\\1", line)


def as_html(markdown: str) -> Markup:
    """A page of the site from its Markdown."""
    html = MarkdownIt().enable("table").render(markdown)
    html = re.sub(r'(?<=<a href=")(\w+)\.md', lambda page: f"{'index' if page[1] == 'README' else page[1]}.html", html)
    html = re.sub(r'<p><a (id="[^"]+")></a></p>\n<(h\d)>', r"<\2 \1>", html)
    return Markup(html.replace("<table>", '<div class="scrolls"><table>').replace("</table>", "</table></div>"))


def as_csv(frame: "DataFrame") -> str:
    cells = frame.map(lambda cell: as_cell(" ".join(cell.split())) if isinstance(cell, str) else cell)
    return cells.to_csv(index=False, lineterminator="\n")


def _in_markdown(value: object) -> Markup:
    if isinstance(value, Markup):
        return value
    # At the start of a line, these would begin a list or underline a heading.
    return Markup(re.sub(r"^(\d+(?=[.)](?: |$))|(?=[-+=]))", r"\1\\", as_markdown(str(value))))


def _code(text: str) -> Markup:
    return _in_markdown(text) if re.search(r"[`|\x00-\x1f]", text) else Markup(f"`{text}`")


def _shell(lines: list[str]) -> Markup:
    text = "\n".join(dict.fromkeys(lines))
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return Markup(f"{fence}sh\n{text}\n{fence}")


def _prose(text: str) -> Markup:
    """A plugin's own words. Its code stays code, a link becomes its text, and an arXiv number becomes a link."""
    parts = re.split(r"(`[^`]*`|arXiv \d{4}\.\d{4,5}|\s+)", re.sub(r"\[([^]]+)\]\([^)]*\)", r"\1", text))

    def written(part: str) -> str:
        if part.startswith("arXiv "):
            return f"[{part}](https://arxiv.org/abs/{part.removeprefix('arXiv ')})"
        return _code(part.strip("`")) if part.startswith("`") else " " if part.isspace() else as_markdown(part)

    return Markup("".join(map(written, parts)))


_HTML = jinja2.Environment(
    loader=jinja2.PackageLoader("oodbench.reporting"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
_HTML.filters |= {"code": _code, "shell": _shell, "prose": _prose, "thousands": "{:,.0f}".format}
_HTML.filters |= {
    name: getattr(wording, name)
    for name in ("auroc", "counted", "duration", "interval", "listed", "percent", "with_deviation")
}
_MARKDOWN = _HTML.overlay(finalize=_in_markdown)
