class ModelConstants:
    MODEL_RUN_FREQ = 20
    MODEL_CONTEXT_FREQ = 5
