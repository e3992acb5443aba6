"""The schema and loader of study files and exported configs."""
