from tests.tools.conftest import rig, stored_rig

__all__ = ["rig", "stored_rig"]
