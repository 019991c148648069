"""A sweep's report: one HTML file. Importing `page` loads matplotlib, so a driver leaves that to `process`."""

FILE = "report.html"
