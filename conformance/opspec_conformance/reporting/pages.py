"""Self-contained HTML pages. Every value is escaped."""

import functools
from typing import Any

import jinja2

from opspec_conformance.reporting.text import plain


def _finalize(value: Any) -> Any:
    return plain(value) if type(value) is str else value


@functools.cache
def _environment() -> jinja2.Environment:
    return jinja2.Environment(
        loader=jinja2.PackageLoader("opspec_conformance.reporting"),
        autoescape=True,
        finalize=_finalize,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )


def render(template: str, **context: Any) -> str:
    return _environment().get_template(template).render(**context)
