"""The `lower-model` command: the only code that prints. Private; installed as `lower_model_cli`."""
