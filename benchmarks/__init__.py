"""Side-by-side measurements. Run them with `python -m benchmarks`.

Each module here is one comparison. It defines `run(report: Report) -> None`, takes its sizes from
`report.small` and its device from `report.device`, and records what it measures in the report.
What comparisons share lives in `benchmarks.harness`.
"""
