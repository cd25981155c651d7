"""Tables, figures and a web page from result files; docs/reports.md describes them."""
