import pytest
from ranks.crew import Crew
from ranks.jobs import write_config


@pytest.fixture(scope="session")
def ranks():
    """`ranks(2)` is the session's crew of that size."""
    crews = {}

    def crew(size):
        if size not in crews or not crews[size].whole:
            crews[size] = Crew(size)
        return crews[size]

    yield crew
    for each in crews.values():
        each.close()


@pytest.fixture
def config(llama, tmp_path):
    """The toy run as a file, for the command line."""
    return write_config(llama, tmp_path)
