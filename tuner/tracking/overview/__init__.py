"""What MLflow's UI shows of a study as a whole. All of it is derived from the study's runs."""
