"""What functions-framework loads for the stack, as functions/ is not in the wheel.

It is alone in its folder because the framework puts that folder on the import path.
"""

import os
from importlib import import_module

_target = os.environ["FUNCTION_TARGET"]
globals()[_target] = getattr(import_module(f"onceward.cloud_run.{_target}"), _target)
