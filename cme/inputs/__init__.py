"""Another name for `cme.data`, so that imports written against it keep working."""

import sys
from importlib import import_module

for _name in ("columns", "encoder", "log", "partitions", "suspects", "table"):
    sys.modules[f"{__name__}.{_name}"] = globals()[_name] = import_module(f"cme.data.{_name}")
