"""Configure Sphinx, and fill in the pages that are generated."""

import re
from importlib.metadata import version as get_version
from inspect import isfunction
from pathlib import Path

import typer.cli
import typer.main
from sphinx.application import Sphinx

import fairveil
from fairveil.runner.cli.main import app as cli

project = html_title = "fairveil"
release = get_version("fairveil")
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
html_show_copyright = False
html_copy_source = False
default_role = "literal"  # docstrings quote code in single backticks
highlight_language = "none"
myst_heading_anchors = 4  # the anchors that git hosts give to headings
myst_enable_extensions = ["html_image"]
autodoc_member_order = "bysource"
autodoc_typehints = "none"
smartquotes = False  # it would turn the `--` of an option into a dash

# These classes also list the methods that they inherit from classes that are not exported.
_BASE_CLASSES = {"FairClassifier", "FairRegressor"}
_INHERITED_METHODS = ["fit", "fit_predictor", "score"]


def render_home_page() -> str:
    """Return the README, followed by the navigation that its section "The manual" lists."""
    readme = (Path(__file__).parents[1] / "README.md").read_text(encoding="utf-8")
    manual = readme.partition("\n## The manual\n")[2].partition("\n## ")[0]
    page = re.sub(r'(\]\(|src=")(?!http|#)', r"\1../", readme).replace("../docs/", "")
    for caption, section in re.findall(r"^### (.*)\n((?:(?!#).*\n)*)", manual, re.M):
        names = "\n".join(re.findall(r"^\| \[.*?\]\(docs/(\S+)\.md\)", section, re.M))
        page += f"\n```{{toctree}}\n:hidden:\n:caption: {caption}\n\n{names}\n```\n"
    return page


def render_commands() -> str:
    """Return a section for each command, with its help text."""
    group = typer.main.get_command(cli)
    parent = typer.Context(group, info_name="fairveil")
    return "\n".join(
        typer.cli.get_docs_for_click(
            obj=command, ctx=typer.Context(command, parent), indent=1, call_prefix="fairveil"
        )
        for command in group.commands.values()
    )


def render_api() -> str:
    """Return a section for each exported name, with the directive that reads its docstring."""
    page = ""
    for name in fairveil.__all__:
        directive = f".. autofunction:: fairveil.{name}"
        if isinstance(value := getattr(fairveil, name), type):
            directive = f".. autoclass:: fairveil.{name}"
            # `isfunction` omits the `set_*_request` methods, which scikit-learn documents itself.
            methods = {key for key, item in vars(value).items() if isfunction(item)}
            methods.update(_INHERITED_METHODS if name in _BASE_CLASSES else [])
            if public := sorted(key for key in methods if not key.startswith("_")):
                directive += f"\n   :members: {', '.join(public)}"
        page += f"\n## {name}\n\n```{{eval-rst}}\n{directive}\n```\n"
    return page


def generate_page(app: Sphinx, name: str, source: list[str]) -> None:
    """Replace or extend the `source` of the page `name`, if that page is generated."""
    if name == "index":
        source[0] = render_home_page()
    elif render := {"commands": render_commands, "api-reference": render_api}.get(name):
        source[0] += f"\n{render()}"


def setup(app: Sphinx) -> None:
    app.connect("source-read", generate_page)
