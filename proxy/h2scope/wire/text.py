"""Text that a peer chose, made fit to keep and to show."""

MAX_TEXT = 512


def wire_text(raw: bytes, most: int = MAX_TEXT) -> str:
    text = raw[:most].decode("utf-8", "backslashreplace")
    return text + "…" if len(raw) > most else text


def printable(text: str) -> str:
    """Escapes whatever a terminal would act on or not show: controls, line breaks, direction overrides."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)
