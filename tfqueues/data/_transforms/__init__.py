"""Dataset stages that transform their input."""
