"""Snapdragon NPU builds through Qualcomm AI Hub, and INT8 without it."""
