"""Plans, which decide the trial that runs next."""
