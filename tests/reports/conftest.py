import pytest


@pytest.fixture(scope="session")
def report_directory(create_shared_directory, trained_study):
    """The report of `trained_study`."""
    return create_shared_directory(
        "report", lambda directory: trained_study.run("report", "patterns", "-o", directory)
    )
