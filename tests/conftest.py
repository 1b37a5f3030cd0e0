import pytest
from hypothesis import HealthCheck, settings

import headrace as hr

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="module")
def pool():
    """Warm workers, for tests that are not about starting them."""
    with hr.Pool(2) as pool:
        yield pool


@pytest.fixture(scope="session", autouse=True)
def cache_home(tmp_path_factory):
    """Indexes go here, and not among the user's own."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(folder := tmp_path_factory.mktemp("cache")))
        yield folder
