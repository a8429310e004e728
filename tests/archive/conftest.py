import pytest

from onceward.backends.sqlite.store import SqliteStore
from tests.archive.shop import Shop
from tests.support.bigquery import bigquery_dataset, bigquery_server  # noqa: F401


@pytest.fixture
def shop(tmp_path):
    """Embedded."""
    return Shop(SqliteStore(tmp_path / "store.db"))


@pytest.fixture(params=["embedded", "google"])
def either(request):
    """Embedded, and then on Spanner with BigQuery."""
    if request.param == "embedded":
        return request.getfixturevalue("shop")
    request.getfixturevalue("bigquery_dataset")
    return Shop(request.getfixturevalue("spanner_store"))
