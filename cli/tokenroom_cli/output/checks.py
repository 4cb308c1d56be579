"""Prints the results of `tokenroom doctor`."""

from tokenroom_protocol.text import printable


class Report:
    """Collects the checks, and prints each one at once unless it is quiet."""

    def __init__(self, *, quiet: bool) -> None:
        self.checks: list[dict[str, str]] = []
        self._quiet = quiet
        self._section = ""

    def section(self, title: str) -> None:
        self._section = title.lower()
        if not self._quiet:
            print(title)

    def add(self, result: str, subject: str, text: str) -> None:
        check = {"section": self._section, "result": result.lower(), "subject": subject}
        self.checks.append(check | {"text": text})
        if not self._quiet:
            print(printable(f"  {result:<5}  {subject:<12}  {text}"), flush=True)

    def fault(self, subject: str, text: str) -> None:
        self.add("FAULT", subject, text)
