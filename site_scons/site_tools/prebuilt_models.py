# Written by `prebuilt init`, which upgrades it unless it is edited: 88223559116e
"""The scons-prebuilt tool: Environment(tools=['default', 'prebuilt_models'])."""

from prebuilt import exists, generate

__all__ = ["exists", "generate"]
