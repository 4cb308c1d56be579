"""Merges the faults, the lost requests and every part's log into one file, in order of time."""

import datetime
import json
import sys


class Timeline:
    def __init__(self, folder):
        self.path = folder / "timeline.txt"
        self._notes = []

    def note(self, text):
        now = datetime.datetime.now(datetime.UTC).isoformat(timespec="microseconds")
        self._notes.append((now, "CHAOS", text))
        print(text, file=sys.stderr)

    def write(self):
        entries = list(self._notes)
        for log in self.path.parent.glob("*.log"):
            for line in log.read_text(errors="replace").splitlines():
                if line.startswith("{") and line.endswith("}"):
                    fields = json.loads(line)
                    moment, event = fields.pop("timestamp"), fields.pop("event")
                    details = [f"{k}={v}" for k, v in fields.items() if k != "level"]
                    entries.append((moment, log.stem, " ".join([event, *details])))
        lines = [f"{moment[11:23]} {who:8} {what}\n" for moment, who, what in sorted(entries)]
        self.path.write_text("".join(lines))
