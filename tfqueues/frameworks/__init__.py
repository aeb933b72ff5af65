"""Adapters for training frameworks. Each module imports the framework that it is named after."""
