"""OOD scores, metrics, post-hoc detectors and the exported model."""
