"""One self-contained HTML page about one or more runs. It reads only their logs, and imports no torch."""

from greenroom.report.page import write_report

__all__ = ["write_report"]
