import pytest
from rank_pool import RankPool


@pytest.fixture(scope="session")
def ranks(tmp_path_factory):
    pool = RankPool(tmp_path_factory.mktemp("stores"))
    yield pool
    pool.close()
