"""Writes the parts of docs/ that come from the rows. `make docs` runs it."""

from collections import defaultdict
from pathlib import Path

from h2scope.builtin import CATALOGUE
from h2scope.diagnosis import symptoms
from h2scope.diagnosis.cause import Cause, Setting
from h2scope.diagnosis.measures import MEASURES
from h2scope.diagnosis.symptoms import Symptom
from h2scope.systems.etcd.errors import ERRORS, PREFIX

DOCS = Path(__file__).resolve().parent.parent / "docs"
MARK = "<!-- `make docs` writes the rest of this page from the rows in the source. -->\n"
ROWS = CATALOGUE.rows


def findings():
    for kind in sorted({cause.kind for cause in ROWS.causes}, key=lambda kind: kind.name):
        yield f"### {kind.name}\n\n{kind.meaning}\n"
        yield f"The usual severity is `{kind.usual_severity}`. {_with_every_hint(kind)}\n"
        if causes := [
            cause
            for cause in ROWS.causes
            if cause.kind is kind and cause is not kind and not isinstance(cause, Setting)
        ]:
            rows = [
                (f"`{cause.name}`" + (f" (`{cause.severity}`)" if cause.severity else ""), _advice(cause))
                for cause in causes
            ]
            yield _table(["Particular cause", "What to do"], rows)


def errors():
    printers, meanings = defaultdict(list), defaultdict(dict)

    def add(text, printer, *things):
        printers[text] += [printer] if printer not in printers[text] else []
        meanings[text] |= dict.fromkeys(map(_link, things))

    for product in CATALOGUE.products:
        for texts, meaning in product.prints.items():
            for text in texts.split(" | "):
                add(text, product.name, *(meaning if isinstance(meaning, list) else [meaning]))
        for text in (product.library.reset_text, *product.library.reset_texts.values()) if product.library else ():
            add(text.format(name="NAME", number="N"), product.name, symptoms.RESET)
    owners = {row.when: product.name for product in CATALOGUE.products for row in product.rows if hasattr(row, "when")}
    for cause in ROWS.causes:
        for sign in ROWS.signs.get(cause, ()):
            for text in sign.texts:
                add(text, owners.get(sign, "any server"), cause)
    for own in ROWS.settings:
        for text in (text for sign in own.says for text in sign.texts):
            add(text, ROWS.owners[own], own)
    yield "## Texts\n"
    rows = [
        (f"`{text}`", ", ".join(printers[text]), ", ".join(meanings[text])) for text in sorted(printers, key=str.lower)
    ]
    yield _table(["Text", "It comes from", "It can mean"], rows)
    for symptom in (value for value in vars(symptoms).values() if isinstance(value, Symptom)):
        yield f"## {symptom.title}\n"
        yield _table(
            ["It can mean", "What h2scope sees"], [(_link(cause), sign) for cause, sign in symptom.signs.items()]
        )
    yield "## etcd's own errors\n\nA call that ends with one of these has its meaning in `detail.meaning`.\n"
    yield _table(["Text", "Meaning"], [(f"`{PREFIX}{error.text}`", _sentence(error.meaning)) for error in ERRORS])


def settings():
    for product in sorted(CATALOGUE.products, key=lambda product: product.name.lower()):
        own = [cause for cause in ROWS.causes if ROWS.owners.get(cause) == product.name]
        limits = [
            (
                f"`{one.option}`" + " in the client" * one.in_client,
                _sentence(" or ".join(MEASURES[name].title for name in one.measures)),
                one.default or "none",
                "; ".join(dict.fromkeys(sign.looks for sign in (*one.says, *one.ends) if sign.looks))
                or "no ending of its own",
                f"{_link(one)}. {_with_every_hint(one)}",
                _source(one),
            )
            for one in own
            if isinstance(one, Setting)
        ]
        answers = [
            ("; ".join(looks), _link(one), _source(one))
            for one in own
            if (looks := [sign.looks for sign in ROWS.signs.get(one, ()) if sign.looks])
        ]
        if limits or answers:
            yield f"## {product.name}\n"
        if limits:
            yield _table(
                ["Setting", "What it limits", "Default", "On the wire", "Finding, and what to do", "Known from"], limits
            )
        if answers:
            yield _table(["Its own answer", "Finding", "Known from"], answers)


def _with_every_hint(cause):
    names = [product.name for product in CATALOGUE.products]
    return ROWS.advice(cause, names, names)


def _source(cause):
    return "a test" if cause.confirmed else "its source"


def _advice(cause):
    return "Follow the advice above." if cause.advice == cause.kind.advice else _with_every_hint(cause)


def _link(thing):
    if not isinstance(thing, Cause):
        return f"[{thing.title[0].lower()}{thing.title[1:]}](#{thing.title.lower().replace(' ', '-')})"
    return f"[{thing.kind.name}](findings.md#{thing.kind.name})" + ("" if thing is thing.kind else f" (`{thing.name}`)")


def _sentence(text):
    return f"{text}." if text.startswith("etcd") else f"{text[0].upper()}{text[1:]}."


def _table(heads, rows):
    lines = [heads, ["---"] * len(heads), *rows]
    return "".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |\n" for line in lines)


PAGES = {"findings.md": findings, "errors.md": errors, "settings.md": settings}


def renewed(page):
    return "\n".join([(DOCS / page).read_text().partition(MARK)[0] + MARK, *PAGES[page]()])


if __name__ == "__main__":
    for name in PAGES:
        (DOCS / name).write_text(renewed(name))
