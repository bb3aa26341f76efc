"""Public classes go by their public names, so that pickles outlast a move between modules."""

import sys


def publish(package: str) -> None:
    exported = vars(sys.modules[package])
    for item in map(exported.get, exported["__all__"]):
        if isinstance(item, type) and item.__module__ != package:
            item.__module__ = package
