"""Puts the assets together into one HTML document that needs nothing else."""

import base64
import hashlib
import html
from importlib.resources import files
from string import Template

# They become one script, with one scope.
SHARED_SCRIPTS = (
    "dom.js", "format.js", "model.js", "rows.js", "axis.js", "sheet.js", "sequence.js", "detail.js", "timeline.js",
    "findings.js", "header.js", "load.js",
)  # fmt: skip
# No title can hold this, because titles are escaped.
_DATA = "<the data>"


def live_page() -> str:
    return _document("h2scope", "live.js", connect_to="'self'", data="null")


def report_page(title: str, data: bytes) -> bytes:
    """`data` is JSON. It stays bytes, since as text it would take several times the memory."""
    before, _, after = _document(title, "report.js", connect_to="'none'", data=_DATA).encode().partition(_DATA.encode())
    # Inside a script element only `<` can start markup, and in JSON it occurs only in strings.
    return b"".join((before, data.replace(b"<", b"\\u003c"), after))


def _document(title: str, main_script: str, connect_to: str, data: str) -> str:
    style = "".join(map(_asset, ("page.css", "timeline.css", "print.css")))
    script = '"use strict";\n' + "\n".join(map(_asset, (*SHARED_SCRIPTS, main_script)))
    # Should text from the wire ever become markup, it can still run nothing and fetch nothing.
    policy = (
        f"default-src 'none'; script-src {_digest(script)}; style-src {_digest(style)}; img-src data:; "
        f"connect-src {connect_to}; base-uri 'none'; form-action 'none'"
    )
    shell = Template(_asset("page.html"))
    return shell.substitute(title=html.escape(title), policy=policy, style=style, script=script, data=data)


def _asset(name: str) -> str:
    return files("h2scope.page").joinpath("assets", name).read_text(encoding="utf-8")


def _digest(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
