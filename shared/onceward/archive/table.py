"""The archive's table, which a deployment may lack."""

from onceward.errors import Refused
from onceward.storage.services import Table


def required(table: Table | None) -> Table:
    if table is None:
        raise Refused("the archive cannot be reached: set ONCEWARD_BIGQUERY_DATASET")
    return table
