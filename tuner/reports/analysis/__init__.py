"""The statistics of a report: which runs are compared, and what they show."""
