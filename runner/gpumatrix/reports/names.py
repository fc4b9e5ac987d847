"""The reports' file names. They stand apart from the writers, which a run need not import in order to start."""

from gpumatrix.events import report_file

JSON = report_file.FILE_NAME
PAGE = "report.html"
MARKDOWN = "report.md"
JUNIT = "junit.xml"
REPORT_FILES: tuple[str, ...] = (JSON, PAGE, MARKDOWN, JUNIT)
