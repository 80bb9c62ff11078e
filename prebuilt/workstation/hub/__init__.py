"""INT8 models and Qualcomm AI Hub."""
