import pytest


@pytest.fixture(scope="module")
def cluster(private_home):
    """One embedded Ray with two CPUs, which the searches of a module share."""
    from latebloom.backends.ray.connection import embedded

    with embedded(num_cpus=2):
        yield
